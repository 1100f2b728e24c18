apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  type: NodePort
  {{- with .Values.ip }}
  clusterIP: {{ . }}
  {{- end }}
  selector:
    app: web
  ports:
    - port: {{ .Values.port }}
      targetPort: http
