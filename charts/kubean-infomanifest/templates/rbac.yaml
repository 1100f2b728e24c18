{{- define "kubean-infomanifest.rules" }}
# `get` serves --dry-run, which shows each patch against the live object.
- apiGroups: [kubean.io]
  resources: [manifests, kubeaninfomanifests]
  verbs: [get, list, watch, create, patch]
- apiGroups: [kubean.io]
  resources: [manifests, kubeaninfomanifests]
  resourceNames: [manifest-global, infomanifest-global]
  verbs: [delete]
- apiGroups: [kubean.io]
  resources: [manifests/status, kubeaninfomanifests/status]
  verbs: [patch]
- apiGroups: [kubean.io]
  resources: [localartifactsets]
  verbs: [get, list, watch, patch]
- apiGroups: [kubean.io]
  resources: [kubeanofflineversions]
  verbs: [list, watch]
# Which fields of the mirrors these keep differs between Kubean's releases.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [manifests.kubean.io, kubeaninfomanifests.kubean.io]
  verbs: [list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- end }}
{{ include "mc.rbac" (dict "root" . "lease" .Chart.Name "rules" (include "kubean-infomanifest.rules" .)) }}

{{- $maps := dict -}}
{{- if .Values.defaultFallback }}{{ $maps = dict "default" (list "kubean-localservice") }}{{ end }}
{{- $maps = set $maps (.Values.kubeanNamespace | default .Release.Namespace) (list "kubean-localservice" "kubean-config") }}
{{- $name := printf "%s-configmaps" (include "mc.fullname" .) }}
{{- range $namespace, $names := $maps }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "mc.labels" $ | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: {{ toJson $names }}
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- include "mc.labels" $ | nindent 4 }}
{{ include "mc.binding" (dict "root" $ "kind" "Role" "name" $name) }}
{{- end }}
