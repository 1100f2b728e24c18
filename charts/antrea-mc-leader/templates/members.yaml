{{- $role := printf "%s-members" (include "mc.fullname" .) }}
{{- $roles := ternary (list) (list $role) (empty .Values.members) }}
{{- /* antctl binds its tokens to this Role. After a takeover, Antrea's manifest has made it. */}}
{{- $ofAntctl := "antrea-mc-member-cluster-role" }}
{{- $found := lookup "rbac.authorization.k8s.io/v1" "Role" .Release.Namespace $ofAntctl }}
{{- if or (not $found) (eq .Release.Name (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found)) }}
{{- $roles = append $roles $ofAntctl }}
{{- end }}
{{- range $roles }}
---
# Part of what Antrea's member role allows; its controller needs `update` too.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "mc.antrea.kept" (list $ . dict) | nindent 2 }}
rules:
  - apiGroups: [multicluster.crd.antrea.io]
    resources: [memberclusterannounces, resourceexports]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [multicluster.crd.antrea.io]
    resources: [resourceimports]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
{{- end }}
{{- range $id := .Values.members }}
{{- range $.Values.members }}
{{- if hasPrefix (printf "%s-" $id) . }}{{ fail (printf "the exports of the members %s and %s could have the same names" $id .) }}{{ end }}
{{- end }}
{{- $name := printf "antrea-mc-member-%s" $id }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "mc.antrea.kept" (list $ $name (dict "multicluster.antrea.io/cluster-id" $id)) | nindent 2 }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  {{- include "mc.antrea.kept" (list $ $name (dict "kubernetes.io/service-account.name" $name)) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "mc.antrea.kept" (list $ $name dict) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }} }
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }} }
{{- end }}
