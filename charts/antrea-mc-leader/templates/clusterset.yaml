{{- if .Values.clusterSet.name }}
{{- $id := required "clusterSet.name needs clusterSet.clusterID" .Values.clusterSet.clusterID }}
{{- $spec := dict "clusterID" $id "namespace" .Release.Namespace "leaders" (list (dict "clusterID" $id)) }}
{{ include "mc.antrea.clusterSet" (dict "root" . "spec" $spec) }}
{{- end }}
