{{ include "mc.metrics" . }}
---
{{ include "mc.alerts" . }}
---
{{ include "mc.dashboard" . }}
