{{- define "vc-syncer.rules" }}
- apiGroups: [tenancy.x-k8s.io]
  resources: [virtualclusters]
  verbs: [get, list, watch, patch]
- apiGroups: [tenancy.x-k8s.io]
  resources: [virtualclusters/status]
  verbs: [patch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [virtualclusters.tenancy.x-k8s.io]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [namespaces, pods, services, endpoints, configmaps, secrets, serviceaccounts, persistentvolumeclaims]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [pods/status, pods/ephemeralcontainers, pods/resize]
  verbs: [patch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [nodes, events]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [get, list, watch, patch]
- apiGroups: [storage.k8s.io]
  resources: [storageclasses, volumeattributesclasses]
  verbs: [get, list, watch]
- apiGroups: [scheduling.k8s.io]
  resources: [priorityclasses]
  verbs: [get, list, watch]
- apiGroups: [networking.k8s.io]
  resources: [servicecidrs, ipaddresses]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [get, list, watch, create, patch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- if has "ingress" .Values.extraSyncingResources }}
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [networking.k8s.io]
  resources: [ingressclasses]
  verbs: [get, list, watch]
{{- end }}
{{- $shared := include "vc-syncer.shared" . | fromYaml }}
{{- range $shared.crds }}
{{- $parts := splitn "." 2 . }}
- apiGroups: [{{ $parts._1 | quote }}]
  resources: [{{ $parts._0 | quote }}]
  verbs: [get, list, watch, create, patch, delete]
{{- end }}
{{- if join " " $shared.crds | contains "routes.gateway.networking.k8s.io" }}
# These own hosts too.
- apiGroups: [gateway.networking.k8s.io]
  resources: [gateways]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [ingresses]
  verbs: [list, watch]
{{- end }}
{{- if $shared.metrics }}
- apiGroups: [metrics.k8s.io]
  resources: [pods]
  verbs: [list]
{{- end }}
{{- if or $shared.crds (has "crd" .Values.extraSyncingResources) }}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  verbs: [get, list, watch]
{{- end }}
{{- end }}
{{- define "vc-syncer.localRules" }}
# The Lease shows that the last leader ran in this cluster, and so was no twin.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [list, watch]
{{- with .Values.replaces }}
- apiGroups: [apps]
  resources: [deployments]
  resourceNames: [{{ . | quote }}]
  verbs: [list, watch]
{{- end }}
{{- end }}
{{- /* The lease's name depends on the flags. */}}
{{ include "mc.rbac" (dict "root" . "rules" (include "vc-syncer.rules" .) "localRules" (include "vc-syncer.localRules" .)) }}
