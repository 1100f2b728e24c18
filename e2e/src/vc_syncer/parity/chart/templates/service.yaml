apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  type: NodePort
  selector:
    app: web
  ports:
    - port: {{ .Values.port }}
      targetPort: http
