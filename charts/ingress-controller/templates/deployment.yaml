{{- $args := list (printf "--probing=%s" .Values.probing) -}}
{{- /* A sidecar would route the probes by their Host, and not to the pod that they are for. */ -}}
{{- $labels := dict "sidecar.istio.io/inject" "false" -}}
{{- $ports := dict -}}
{{- if not .Values.webhook.enabled }}
{{- $args = append $args "--webhook-bind-address=0" }}
{{- else if not .Values.dryRun }}
{{- /* These put the pods behind the Service net-istio-webhook. */ -}}
{{- $labels = set $labels "app" "net-istio-webhook" }}
{{- $ports = dict "https-webhook" 8443 }}
{{- end }}
{{- $env := dict "CLUSTER_DOMAIN" .Values.clusterDomain -}}
{{ include "mc.deployment" (dict "root" . "args" $args "env" $env "labels" $labels "ports" $ports) }}
