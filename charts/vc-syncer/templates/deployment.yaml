{{- $args := include "vc-syncer.args" . | fromYamlArray -}}
{{- /* A release with that very name would stand by for itself. */ -}}
{{- if and .Values.replaces (ne .Values.replaces (include "mc.fullname" .)) }}
{{- $args = append $args (printf "--replaces=%s" .Values.replaces) }}
{{- end }}
{{- $ports := dict }}
{{- if (.Values.webhook).enabled }}
{{- $ports = dict "webhook" 8443 }}
{{- end }}
{{- if (include "vc-syncer.shared" . | fromYaml).metrics }}
{{- if not $ports }}{{ $args = append $args "--webhook-bind-address=0" }}{{ end }}
{{- $_ := set $ports "tenant-metrics" 8444 }}
{{- end }}
{{ include "mc.deployment" (dict "root" . "args" $args "env" dict "ports" $ports "podIP" (not (empty $ports))) }}
