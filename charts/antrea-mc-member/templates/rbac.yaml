{{- define "antrea-mc-member.rules" }}
- apiGroups: [""]
  resources: [namespaces, nodes, pods]
  verbs: [list, watch]
- apiGroups: [networking.k8s.io]
  resources: [servicecidrs]
  verbs: [list, watch]
# `get` serves --dry-run, which shows each patch against the live object.
- apiGroups: [""]
  resources: [services, endpoints]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [multicluster.x-k8s.io]
  resources: [serviceexports]
  verbs: [get, list, watch]
- apiGroups: [multicluster.x-k8s.io]
  resources: [serviceexports/status, serviceimports/status]
  verbs: [patch]
- apiGroups: [multicluster.x-k8s.io]
  resources: [serviceimports]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [multicluster.crd.antrea.io]
  resources: [labelidentities]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [crd.antrea.io]
  resources: [clusternetworkpolicies]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [crd.antrea.io]
  resources: [tiers]
  verbs: [list, watch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [antrea-mc-validating-webhook-configuration]
  verbs: [get, list, watch, patch]
# A ClusterSet that only goes with its CRD is no order to leave, and a ServiceImport gets only the
# fields that its CRD has.
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [clustersets.multicluster.crd.antrea.io, serviceimports.multicluster.x-k8s.io]
  verbs: [get, list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- end }}
{{- define "antrea-mc-member.localRules" }}
{{- include "mc.antrea.localRules" . }}
- apiGroups: [multicluster.crd.antrea.io]
  resources: [gateways, clusterinfoimports]
  verbs: [get, list, watch, create, patch, delete]
# It has the last heartbeat.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [antrea-mc-member-heartbeat]
  verbs: [get, list, watch, patch]
{{- /* A ClusterSet that the chart has not made may name another Secret. */}}
{{- $secrets := list .Values.leader.secret }}
{{- if include "mc.hasCRD" "clustersets.multicluster.crd.antrea.io" }}
{{- range (lookup "multicluster.crd.antrea.io/v1alpha2" "ClusterSet" .Release.Namespace "").items }}
{{- range (.spec).leaders }}{{ $secrets = append $secrets .secret }}{{ end }}
{{- end }}
{{- end }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: {{ $secrets | compact | uniq | toJson }}
  verbs: [get]
{{- end }}
{{- $local := include "antrea-mc-member.localRules" . }}
{{ include "mc.rbac" (dict "root" . "lease" .Chart.Name "rules" (include "antrea-mc-member.rules" .) "localRules" $local) }}
