{{- $flags := dict
  "endpoint-ip-type" .Values.endpointIPType
  "gateway-ip-precedence" .Values.gatewayIPPrecedence
  "service-cidr" .Values.serviceCIDR
  "pod-cidrs" (join "," .Values.podCIDRs)
  "export-selector" .Values.exportSelector
-}}
{{ include "mc.antrea.deployment" (dict "root" . "flags" $flags) }}
