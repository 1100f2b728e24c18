{{- define "ingress-controller.rules" }}
- apiGroups: [networking.internal.knative.dev]
  resources: [ingresses, clusteringresses]
  verbs: [get, list, watch, patch]
- apiGroups: [networking.internal.knative.dev]
  resources: [ingresses/status, clusteringresses/status]
  verbs: [patch]
- apiGroups: [networking.internal.knative.dev]
  resources: [serverlessservices]
  verbs: [get, list, watch]
- apiGroups: [networking.istio.io]
  resources: [virtualservices, gateways, destinationrules]
  verbs: [get, list, watch, create, patch, delete]
# Certificates may be in any namespace, and so may the gateway pods that need copies.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [services]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
# Clusters that enforce owner references ask for these before one may block a deletion.
- apiGroups: [networking.internal.knative.dev]
  resources: [ingresses/finalizers, clusteringresses/finalizers, serverlessservices/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [secrets/finalizers]
  verbs: [update]
# This Lease shows a second install in another namespace.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames:
    - net-istio-controller.knative.dev.net-istio.pkg.reconciler.ingress.reconciler.00-of-01
  verbs: [list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- if .Values.webhook.enabled }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [webhook.istio.networking.internal.knative.dev]
  verbs: [get, list, watch, patch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [config.webhook.istio.networking.internal.knative.dev]
  verbs: [get, list, watch, patch]
{{- end }}
{{- end }}
{{- define "ingress-controller.localRules" }}
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch]
{{- end }}
{{- /* config-leader-election decides what the Leases are called. */ -}}
{{- $local := include "ingress-controller.localRules" . }}
{{ include "mc.rbac" (dict "root" . "rules" (include "ingress-controller.rules" .) "localRules" $local) }}
