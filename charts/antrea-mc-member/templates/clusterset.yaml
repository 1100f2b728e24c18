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
{{- $outage := include "antrea-mc-member.outage" . }}
{{- if not $outage }}
{{- $record := include "antrea-mc-member.record" . | fromYaml }}
{{- $leftOutBy := ternary $record dict (hasKey ($record.data | default dict) "v1.left-out") }}
---
{{ include "mc.antrea.clusterSet" (dict "root" . "spec" (include "antrea-mc-member.spec" . | fromYaml) "leftOutBy" $leftOutBy) }}
{{- end }}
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
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-weight: "1"
data:
  v1.joined: {{ printf "%s/%s" .Values.clusterSet.name .Values.clusterSet.clusterID | quote }}
  {{- if $outage }}
  v1.left-out: "true"
  {{- end }}
{{- end }}
{{- end }}
