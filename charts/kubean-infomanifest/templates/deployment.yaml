{{- $args := list (printf "--mode=%s" .Values.mode) (printf "--global=%t" .Values.globalManifest) -}}
{{- with .Values.kubeanNamespace }}{{ $args = append $args (printf "--kubean-namespace=%s" .) }}{{ end }}
{{- if .Values.omitPasswords }}
{{- if ne .Values.mode "exclusive" }}{{ fail "omitPasswords needs mode=exclusive" }}{{ end }}
{{- $args = append $args "--omit-passwords" }}
{{- end }}
{{ include "mc.deployment" (dict "root" . "args" $args "env" dict) }}
