{{- $args := list (printf "--probing=%s" .Values.probing) -}}
{{- /* A sidecar would route the probes by their Host, and not to the pod that they are for. */ -}}
{{- $labels := dict "sidecar.istio.io/inject" "false" -}}
{{- $ports := dict -}}
{{- if not .Values.webhook.enabled }}
{{- $args = append $args "--webhook-bind-address=0" }}
{{- else if not .Values.dryRun }}
{{- /* These put the pods behind the webhooks' Service. */ -}}
{{- $labels = set $labels "app" (printf "net-%s-webhook" (include "ingress-controller.webhookClass" .)) }}
{{- $ports = dict "https-webhook" 8443 }}
{{- end }}
{{- $env := dict "CLUSTER_DOMAIN" .Values.clusterDomain "INGRESS_CLASSES" (include "ingress-controller.classes" .) -}}
{{ include "mc.deployment" (dict "root" . "args" $args "env" $env "labels" $labels "ports" $ports) }}
