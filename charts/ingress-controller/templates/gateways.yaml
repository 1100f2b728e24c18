{{- if .Values.gateways.create }}
{{- $selector := .Values.gateways.selector | default (dict "istio" "ingressgateway") }}
{{- $common := dict "root" . "spec" (dict "selector" $selector) }}
{{- $gateway := dict "crd" "gateways.networking.istio.io" "apiVersion" "networking.istio.io/v1beta1" "kind" "Gateway" "namespace" .Release.Namespace }}
{{- $service := dict "crd" "services" "apiVersion" "v1" "kind" "Service" "namespace" .Values.gateways.namespace "name" "knative-local-gateway" }}
{{- $lost := list (include "mc.lostChange" (merge $service $common)) }}
{{- range $name, $port := dict "knative-ingress-gateway" 80 "knative-local-gateway" 8081 }}
{{- if include "mc.hasCRD" $gateway.crd }}
{{- $lost = append $lost (include "mc.lostChange" (merge (dict "name" $name) $gateway $common)) }}
{{- end }}
---
apiVersion: networking.istio.io/v1beta1
kind: Gateway
metadata:
  {{- include "ingress-controller.kept" (list $ $.Release.Namespace $name dict) | nindent 2 }}
spec:
  selector:
    {{- toYaml $selector | nindent 4 }}
  servers:
    - hosts: ["*"]
      port: {name: http, number: {{ $port }}, protocol: HTTP}
{{- end }}
{{- include "mc.refuseLostChanges" $lost }}
---
{{- /* Without the label, Istio would serve the public Gateway's port 80 on 8081 too. */}}
{{- $labels := dict "experimental.istio.io/disable-gateway-port-translation" "true" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "ingress-controller.kept" (list . .Values.gateways.namespace "knative-local-gateway" $labels) | nindent 2 }}
spec:
  selector:
    {{- toYaml $selector | nindent 4 }}
  ports:
    - {name: http2, port: 80, targetPort: 8081}
    - {name: https, port: 443, targetPort: 8444}
{{- end }}
