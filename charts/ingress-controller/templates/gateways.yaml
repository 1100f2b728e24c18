{{- if .Values.gateways.create }}
{{- $selector := .Values.gateways.selector | default (dict "istio" "ingressgateway") }}
{{- range $name, $port := dict "knative-ingress-gateway" 80 "knative-local-gateway" 8081 }}
{{- if include "mc.hasCRD" "gateways.networking.istio.io" }}
{{- include "mc.refuseLostChange" (dict "root" $ "crd" "gateways.networking.istio.io" "apiVersion" "networking.istio.io/v1beta1" "kind" "Gateway" "namespace" $.Release.Namespace "name" $name "spec" (dict "selector" $selector)) }}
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
