{{- if and .Values.aws.roleExternalId (not .Values.aws.roleArn) }}
{{- fail "aws.roleExternalId needs aws.roleArn" }}
{{- end }}
{{- if and (contains ".vpce." .Values.aws.endpointUrl) (not .Values.aws.discoveryEndpointUrl) }}
{{- fail "aws.endpointUrl is a VPC endpoint, and discovery has one of its own: set aws.discoveryEndpointUrl to that of data-servicediscovery" }}
{{- end }}
{{- /* YAML reads a bare off as false. */}}
{{- $flags := dict
  "import-layout" .Values.importLayout
  "export-selector" .Values.exportSelector
  "poll-interval" .Values.pollInterval
  "service-poll-interval" .Values.servicePollInterval
  "resync-interval" .Values.resyncInterval
  "heartbeat-timeout" (toString .Values.heartbeatTimeout)
  "remove-empty-after" (toString .Values.removeEmptyAfter)
  "discovery-endpoint-url" .Values.aws.discoveryEndpointUrl
  "registry-region" .Values.aws.registryRegion
  "namespace-owner" .Values.aws.namespaceOwner
  "role-arn" .Values.aws.roleArn
  "role-external-id" .Values.aws.roleExternalId
-}}
{{- $args := list -}}
{{- range $flag, $value := $flags }}
{{- if and $value (ne $value "<nil>") }}{{ $args = append $args (printf "--%s=%s" $flag $value) }}{{ end }}
{{- end }}
{{- if .Values.publishReadyOnly }}{{ $args = append $args "--publish-ready-only" }}{{ end }}
{{- range $call, $rate := .Values.rateLimits }}
{{- $args = append $args (printf "--rate-limit=%s=%v" $call $rate) }}
{{- end }}
{{- $env := dict "AWS_REGION" .Values.aws.region "AWS_ENDPOINT_URL_SERVICEDISCOVERY" .Values.aws.endpointUrl -}}
{{ include "mc.deployment" (dict "root" . "args" $args "env" $env) }}
