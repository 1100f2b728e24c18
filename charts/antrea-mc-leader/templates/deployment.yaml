{{ include "mc.antrea.deployment" (dict "root" . "flags" dict) }}
