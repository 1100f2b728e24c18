{{- define "antrea-mc-leader.rules" }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  resourceNames:
    - {{ .Release.Namespace }}-antrea-mc-mutating-webhook-configuration
    - {{ .Release.Namespace }}-antrea-mc-validating-webhook-configuration
  verbs: [get, list, watch, patch]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [resourceexports.multicluster.crd.antrea.io]
  verbs: [get]
- apiGroups: [""]
  resources: [namespaces]
  resourceNames: [{{ .Release.Namespace | quote }}]
  verbs: [get]
{{- end }}
{{- define "antrea-mc-leader.localRules" }}
{{- include "mc.antrea.localRules" . }}
- apiGroups: [multicluster.crd.antrea.io]
  resources: [memberclusterannounces, resourceexports]
  verbs: [get, list, watch, patch, delete]
- apiGroups: [multicluster.crd.antrea.io]
  resources: [resourceimports]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [multicluster.crd.antrea.io]
  resources: [resourceexports/status, resourceimports/status]
  verbs: [patch]
- apiGroups: [""]
  resources: [serviceaccounts]
  verbs: [list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- end }}
{{- $local := include "antrea-mc-leader.localRules" . }}
{{ include "mc.rbac" (dict "root" . "lease" .Chart.Name "rules" (include "antrea-mc-leader.rules" .) "localRules" $local) }}
