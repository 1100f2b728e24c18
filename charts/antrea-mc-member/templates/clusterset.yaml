{{- $leader := .Values.leader }}
{{- if or $leader.token $leader.ca }}
{{- if and $leader.ca (not (contains "BEGIN CERTIFICATE" $leader.ca)) }}
{{- fail "leader.ca is no PEM certificate; the leader's token Secret may not have been filled yet" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "mc.antrea.kept" (list . $leader.secret dict) | nindent 2 }}
data:
  token: {{ required "leader.ca needs leader.token" $leader.token | b64enc }}
  ca.crt: {{ required "leader.token needs leader.ca" $leader.ca | b64enc }}
{{- end }}
{{- with .Values.clusterSet.name }}
{{- $joined := printf "%s/%s" . $.Values.clusterSet.clusterID }}
{{- $annotations := include "mc.afterCRD" (list $ "clustersets.multicluster.crd.antrea.io") | fromYaml }}
{{- $record := printf "%s-joined" (include "mc.fullname" $) }}
---
# Tells a later upgrade that a missing ClusterSet was deleted, and the member has left.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $record }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "mc.labels" $ | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- merge (dict "helm.sh/hook-weight" "1") . | toYaml | nindent 4 }}
  {{- end }}
data:
  v1.joined: {{ $joined | quote }}
{{- $hasJoined := eq $joined (dig "data" "v1.joined" "" (lookup "v1" "ConfigMap" $.Release.Namespace $record)) }}
{{- if or $.Release.IsInstall (not $hasJoined) (not (include "mc.hasCRD" "clustersets.multicluster.crd.antrea.io")) (lookup "multicluster.crd.antrea.io/v1alpha2" "ClusterSet" $.Release.Namespace .) }}
---
apiVersion: multicluster.crd.antrea.io/v1alpha2
kind: ClusterSet
metadata:
  {{- include "mc.antrea.kept" (list $ . $annotations) | nindent 2 }}
spec:
  clusterID: {{ required "clusterSet.name needs clusterSet.clusterID" $.Values.clusterSet.clusterID | quote }}
  namespace: {{ $leader.namespace | quote }}
  leaders:
    - clusterID: {{ required "clusterSet.name needs leader.clusterID" $leader.clusterID | quote }}
      server: {{ required "clusterSet.name needs leader.server" $leader.server | quote }}
      secret: {{ $leader.secret | quote }}
{{- end }}
{{- end }}
