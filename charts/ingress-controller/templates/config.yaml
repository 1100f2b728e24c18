{{- if and .Values.config.data (not .Values.config.create) }}{{ fail "config.data needs config.create" }}{{ end }}
{{- if and (ne (include "ingress-controller.webhookClass" .) "istio") (or .Values.config.create .Values.gateways.create .Values.peerAuthentication.create) }}
{{- fail "config.create, gateways.create and peerAuthentication.create need istio.enabled" }}
{{- end }}
{{- if .Values.config.create }}
{{- include "mc.refuseLostChanges" (list (include "ingress-controller.lostRemovals" .)) }}
{{- $labels := include "ingress-controller.configLabels" . | fromYaml }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ingress-controller.kept" (list . .Release.Namespace "config-istio" $labels) | nindent 2 }}
{{- with .Values.config.data }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
