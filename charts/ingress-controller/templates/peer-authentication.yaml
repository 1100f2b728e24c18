{{- if .Values.peerAuthentication.create }}
{{- range $app := list "webhook" "net-istio-webhook" }}
---
apiVersion: security.istio.io/v1beta1
kind: PeerAuthentication
metadata:
  name: {{ $app }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "mc.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels:
      app: {{ $app }}
  portLevelMtls:
    "8443": {mode: PERMISSIVE}
{{- end }}
{{- end }}
