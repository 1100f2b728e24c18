{{/* What the validating webhook selects config-istio by. */}}
{{- define "ingress-controller.configLabels" -}}
app.kubernetes.io/name: knative-serving
app.kubernetes.io/component: net-istio
{{- end -}}

{{/* The metadata of what traffic depends on. Takes a list: root, namespace, name, more labels. */}}
{{- define "ingress-controller.kept" -}}
name: {{ index . 2 }}
namespace: {{ index . 1 | quote }}
labels:
  {{- merge (dict) (last .) (include "mc.labels" (first .) | fromYaml) | toYaml | nindent 2 }}
annotations:
  helm.sh/resource-policy: keep
{{- end -}}
