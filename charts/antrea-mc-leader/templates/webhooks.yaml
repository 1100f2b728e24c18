{{- $hooks := dict "Validating" (list "clusterset" "memberclusterannounce" "resourceexport") "Mutating" (list "resourceexport") }}
{{ include "mc.antrea.webhooks" (dict "root" . "prefix" (printf "%s-" .Release.Namespace) "hooks" $hooks) }}
