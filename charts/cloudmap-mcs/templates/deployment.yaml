{{- if and .Values.aws.roleExternalId (not .Values.aws.roleArn) }}
{{- fail "aws.roleExternalId needs aws.roleArn" }}
{{- end }}
{{- $flags := dict
  "import-layout" .Values.importLayout
  "export-selector" .Values.exportSelector
  "poll-interval" .Values.pollInterval
  "service-poll-interval" .Values.servicePollInterval
  "resync-interval" .Values.resyncInterval
  "heartbeat-timeout" .Values.heartbeatTimeout
  "remove-empty-after" .Values.removeEmptyAfter
  "registry-region" .Values.aws.registryRegion
  "namespace-owner" .Values.aws.namespaceOwner
  "role-arn" .Values.aws.roleArn
  "role-external-id" .Values.aws.roleExternalId
-}}
{{- $args := list -}}
{{- range $flag, $value := $flags }}
{{- if $value }}{{ $args = append $args (printf "--%s=%s" $flag $value) }}{{ end }}
{{- end }}
{{- if .Values.publishReadyOnly }}{{ $args = append $args "--publish-ready-only" }}{{ end }}
{{- range $call, $rate := .Values.rateLimits }}
{{- $args = append $args (printf "--rate-limit=%s=%v" $call $rate) }}
{{- end }}
{{- $env := dict "AWS_REGION" .Values.aws.region "AWS_ENDPOINT_URL_SERVICEDISCOVERY" .Values.aws.endpointUrl -}}
{{ include "mc.deployment" (dict "root" . "args" $args "env" $env) }}
