{{- $hooks := dict "Validating" (list "clusterset" "memberclusterannounce" "resourceexport") "Mutating" (list "resourceexport") }}
{{- /* Only the validating webhooks keep members apart, so they must last as long as the tokens. */}}
{{ include "mc.antrea.webhooks" (dict "root" . "prefix" (printf "%s-" .Release.Namespace) "hooks" $hooks "kept" "Validating") }}
