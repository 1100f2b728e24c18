{{/* The classes that are on, joined by commas. An upgrade with --reuse-values may lack their values. */}}
{{- define "ingress-controller.classes" -}}
{{- $classes := list -}}
{{- if dig "istio" "enabled" true .Values.AsMap }}{{ $classes = append $classes "istio" }}{{ end -}}
{{- if dig "gatewayApi" "enabled" false .Values.AsMap }}{{ $classes = append $classes "gateway-api" }}{{ end -}}
{{- join "," $classes | required "set istio.enabled or gatewayApi.enabled" -}}
{{- end -}}

{{/* The class whose webhooks are served. */}}
{{- define "ingress-controller.webhookClass" -}}
{{- include "ingress-controller.classes" . | splitList "," | first -}}
{{- end -}}

{{/* What the validating webhook selects its ConfigMap by. */}}
{{- define "ingress-controller.configLabels" -}}
app.kubernetes.io/name: knative-serving
app.kubernetes.io/component: net-{{ include "ingress-controller.webhookClass" . }}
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
