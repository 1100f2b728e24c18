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
{{- if and .Values.clusterSet.name (not (include "antrea-mc-member.hasLeft" .)) }}
{{- $id := required "clusterSet.name needs clusterSet.clusterID" .Values.clusterSet.clusterID }}
{{- $entry := dict
  "clusterID" (required "clusterSet.name needs leader.clusterID" $leader.clusterID)
  "server" (required "clusterSet.name needs leader.server" $leader.server)
  "secret" $leader.secret
}}
---
{{ include "mc.antrea.clusterSet" (list . (dict "clusterID" $id "namespace" $leader.namespace "leaders" (list $entry))) }}
{{- if include "mc.isLive" . }}
---
# Tells a later upgrade that a missing ClusterSet was deleted. As the last hook, it follows only a success.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "mc.fullname" . }}-joined
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "mc.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-weight: "1"
data:
  v1.joined: {{ printf "%s/%s" .Values.clusterSet.name $id | quote }}
{{- end }}
{{- end }}
