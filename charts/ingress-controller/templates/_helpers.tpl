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

{{/* The kubectl command that removes the keys which Helm 3 would keep from an uninstalled release. */}}
{{- define "ingress-controller.lostRemovals" -}}
{{- $live := lookup "v1" "ConfigMap" .Release.Namespace "config-istio" -}}
{{- if and .Release.IsInstall (include "mc.isOwn" (list . $live)) (include "mc.isClientSide" (list . $live)) -}}
{{- $patch := list -}}
{{- range dig "metadata" "managedFields" list $live -}}
{{- range $field, $_ := ternary (dig "fieldsV1" "f:data" dict .) dict (eq .manager "helm") -}}
{{- $key := trimPrefix "f:" $field -}}
{{- if not (or (eq $field ".") (hasKey $.Values.config.data $key)) -}}
{{- $patch = append $patch (dict "op" "remove" "path" (print "/data/" $key)) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- with $patch }}kubectl -n {{ $.Release.Namespace }} patch configmap config-istio --type=json --patch='{{ toJson . }}'{{ end -}}
{{- end -}}
{{- end -}}
