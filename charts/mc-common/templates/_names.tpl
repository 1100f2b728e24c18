{{/* Names follow the release, so they never clash with the controller being replaced. */}}
{{- define "mc.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "mc.serviceAccountName" -}}
{{- if .Values.serviceAccount.create -}}
{{- .Values.serviceAccount.name | default (include "mc.fullname" .) -}}
{{- else -}}
{{- required "serviceAccount.name is needed when serviceAccount.create is false" .Values.serviceAccount.name -}}
{{- end -}}
{{- end -}}

{{- define "mc.selectorLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "mc.labels" -}}
{{ include "mc.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/part-of: mc-operators
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* The metadata of a namespaced object that is named after the release. */}}
{{- define "mc.metadata" -}}
{{ include "mc.metadataWithLabels" (list . dict) }}
{{- end -}}

{{/* The same with more labels. Takes a list: the root, and those labels. */}}
{{- define "mc.metadataWithLabels" -}}
{{- $root := first . -}}
name: {{ include "mc.fullname" $root }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "mc.labels" $root | fromYaml) (last . | default dict) | toYaml | nindent 2 }}
{{- end -}}
