{{/* A ServiceMonitor and the Service that it needs, if asked for. */}}
{{- define "mc.metrics" -}}
{{- if .Values.serviceMonitor.enabled -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "mc.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # An unready replica is the one whose metrics are wanted.
  publishNotReadyAddresses: true
  selector:
    {{- include "mc.selectorLabels" . | nindent 4 }}
  ports:
    - name: metrics
      port: 8080
      targetPort: metrics
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "mc.metadataWithLabels" (list . .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mc.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end -}}
{{- end -}}
