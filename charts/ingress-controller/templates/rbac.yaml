{{- define "ingress-controller.rules" }}
{{- $classes := include "ingress-controller.classes" . | splitList "," }}
- apiGroups: [networking.internal.knative.dev]
  resources: [ingresses]
  verbs: [get, list, watch, patch]
- apiGroups: [networking.internal.knative.dev]
  resources: [ingresses/status]
  verbs: [patch]
# Certificates may be in any namespace.
- apiGroups: [""]
  resources: [secrets, services]
  verbs: [list, watch]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
# Clusters that enforce owner references ask for `finalizers` before one may block a deletion.
- apiGroups: [networking.internal.knative.dev]
  resources: [ingresses/finalizers]
  verbs: [update]
{{- if has "istio" $classes }}
- apiGroups: [networking.internal.knative.dev]
  resources: [clusteringresses]
  verbs: [get, list, watch, patch]
- apiGroups: [networking.internal.knative.dev]
  resources: [clusteringresses/status]
  verbs: [patch]
- apiGroups: [networking.internal.knative.dev]
  resources: [serverlessservices]
  verbs: [get, list, watch]
- apiGroups: [networking.internal.knative.dev]
  resources: [clusteringresses/finalizers, serverlessservices/finalizers]
  verbs: [update]
- apiGroups: [networking.istio.io]
  resources: [virtualservices, gateways, destinationrules]
  verbs: [get, list, watch, create, patch, delete]
# The gateway pods, which need copies of certificates, may be in any namespace too.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, create, patch, delete]
{{- end }}
{{- if has "gateway-api" $classes }}
- apiGroups: [gateway.networking.k8s.io]
  resources: [httproutes, referencegrants, listenersets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [gateway.networking.k8s.io]
  resources: [gateways]
  verbs: [get, list, watch, patch]
{{- end }}
# Such a Lease shows a second install in another namespace.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames:
    {{- range $classes }}
    - net-{{ . }}-controller.knative.dev.net-{{ . }}.pkg.reconciler.ingress.reconciler.00-of-01
    {{- end }}
  verbs: [list, watch]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- if .Values.webhook.enabled }}
{{- if has "istio" $classes }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations]
  resourceNames: [webhook.istio.networking.internal.knative.dev]
  verbs: [get, list, watch, patch]
{{- end }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [config.webhook.{{ first $classes }}.networking.internal.knative.dev]
  verbs: [get, list, watch, patch]
{{- end }}
{{- end }}
{{- define "ingress-controller.localRules" }}
{{- if and .Values.webhook.enabled (ne (include "ingress-controller.webhookClass" .) "istio") }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [net-gateway-api-webhook-certs]
  verbs: [get, patch]
{{- end }}
- apiGroups: [""]
  resources: [configmaps]
  verbs: [list, watch]
{{- end }}
{{- /* config-leader-election decides what the Leases are called. */ -}}
{{- $local := include "ingress-controller.localRules" . }}
{{ include "mc.rbac" (dict "root" . "rules" (include "ingress-controller.rules" .) "localRules" $local) }}
