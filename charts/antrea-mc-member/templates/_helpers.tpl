{{/* Whether this release has made its ClusterSet, and somebody has deleted that since. */}}
{{- define "antrea-mc-member.hasLeft" -}}
{{- $set := .Values.clusterSet -}}
{{- $record := lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-joined" (include "mc.fullname" .)) -}}
{{- if and .Release.IsUpgrade
  (eq (printf "%s/%s" $set.name $set.clusterID) (dig "data" "v1.joined" "" $record))
  (include "mc.hasCRD" "clustersets.multicluster.crd.antrea.io") -}}
{{- if not (lookup "multicluster.crd.antrea.io/v1alpha2" "ClusterSet" .Release.Namespace $set.name) }}true{{ end -}}
{{- end -}}
{{- end -}}
