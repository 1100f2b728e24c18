{{/*
The service account, its cluster-wide role, and a role in its own namespace.
Takes: root, rules (the ClusterRole's, as YAML), and optionally lease (the Lease's name, if it is
fixed) and localRules (more for the Role).
*/}}
{{- define "mc.rbac" -}}
{{- $root := .root -}}
{{- if $root.Values.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "mc.serviceAccountName" $root }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "mc.labels" $root | nindent 4 }}
  {{- with $root.Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "mc.fullname" $root }}
  labels:
    {{- include "mc.labels" $root | nindent 4 }}
rules:
  {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "mc.fullname" $root }}
  labels:
    {{- include "mc.labels" $root | nindent 4 }}
{{ include "mc.binding" (dict "root" $root "kind" "ClusterRole") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "mc.metadata" $root | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    {{- with .lease }}
    resourceNames: [{{ . }}]
    {{- end }}
    verbs: [get, patch]
  # RBAC cannot limit `create` to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  {{- with .localRules }}
  {{- . | trim | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "mc.metadata" $root | nindent 2 }}
{{ include "mc.binding" (dict "root" $root "kind" "Role") }}
{{- end -}}

{{- define "mc.binding" -}}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ .name | default (include "mc.fullname" .root) }}
subjects:
  - kind: ServiceAccount
    name: {{ include "mc.serviceAccountName" .root }}
    namespace: {{ .root.Release.Namespace | quote }}
{{- end -}}
