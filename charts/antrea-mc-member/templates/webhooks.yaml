{{ include "mc.antrea.webhooks" (dict "root" . "prefix" "" "hooks" (dict "Validating" (list "clusterset" "gateway"))) }}
