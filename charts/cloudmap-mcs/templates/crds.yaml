{{ include "mc.crds" . }}
