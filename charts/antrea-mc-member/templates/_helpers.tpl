{{/* The ConfigMap, as YAML, that the last revision with a ClusterSet has made anew. */}}
{{- define "antrea-mc-member.record" -}}
{{- lookup "v1" "ConfigMap" .Release.Namespace (printf "%s-joined" (include "mc.fullname" .)) | toYaml -}}
{{- end -}}

{{/* Whether this release has made its ClusterSet, and somebody has deleted that since. */}}
{{- define "antrea-mc-member.hasLeft" -}}
{{- $set := .Values.clusterSet -}}
{{- if and .Release.IsUpgrade
  (eq (printf "%s/%s" $set.name $set.clusterID) (include "antrea-mc-member.record" . | fromYaml | dig "data" "v1.joined" ""))
  (include "mc.hasCRD" "clustersets.multicluster.crd.antrea.io") -}}
{{- if not (lookup "multicluster.crd.antrea.io/v1alpha2" "ClusterSet" .Release.Namespace $set.name) }}true{{ end -}}
{{- end -}}
{{- end -}}

{{/*
Why the ClusterSet is not Ready, if Helm 4 is upgrading and has nothing to change in it. Helm 4 would wait
for that condition, and so for the leader. Left out of this revision, the ClusterSet is kept as it is.
Only server-side apply can take it back and change it in one upgrade.
*/}}
{{- define "antrea-mc-member.outage" -}}
{{- if and .Release.IsUpgrade .Values.clusterSet.name (include "mc.hasCRD" "clustersets.multicluster.crd.antrea.io") -}}
{{- $live := lookup "multicluster.crd.antrea.io/v1alpha2" "ClusterSet" .Release.Namespace .Values.clusterSet.name -}}
{{- if and (not (include "mc.isClientSide" (list . (include "antrea-mc-member.record" . | fromYaml))))
  (deepEqual (pick ($live.spec | default dict) "clusterID" "namespace" "leaders") (include "antrea-mc-member.spec" . | fromYaml)) -}}
{{- range dig "status" "conditions" list $live -}}
{{- if and (eq .type "Ready") (ne .status "True") }}{{ .message | default "it is not Ready" }}{{ end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The ClusterSet's spec. */}}
{{- define "antrea-mc-member.spec" -}}
{{- $leader := .Values.leader -}}
clusterID: {{ required "clusterSet.name needs clusterSet.clusterID" .Values.clusterSet.clusterID | quote }}
namespace: {{ $leader.namespace | quote }}
leaders:
  - clusterID: {{ required "clusterSet.name needs leader.clusterID" $leader.clusterID | quote }}
    server: {{ required "clusterSet.name needs leader.server" $leader.server | quote }}
    secret: {{ $leader.secret | quote }}
{{- end -}}
