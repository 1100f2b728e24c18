{{- if .Values.webhook.create }}
{{- if not .Values.webhook.enabled }}{{ fail "webhook.create needs webhook.enabled" }}{{ end }}
{{- $class := include "ingress-controller.webhookClass" . }}
apiVersion: v1
kind: Service
metadata:
  name: net-{{ $class }}-webhook
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "mc.labels" . | nindent 4 }}
spec:
  selector:
    app: net-{{ $class }}-webhook
  ports:
    - name: https-webhook
      port: 443
      targetPort: https-webhook
{{- $deployments := dict "matchExpressions" (list (dict "key" "serving.knative.dev/configuration" "operator" "Exists")) }}
{{- $components := list }}
{{- range include "ingress-controller.classes" . | splitList "," }}{{ $components = append $components (print "net-" .) }}{{ end }}
{{- $ofClasses := list (dict "key" "app.kubernetes.io/component" "operator" "In" "values" $components) }}
{{- $configs := dict "matchLabels" (dict "app.kubernetes.io/name" "knative-serving") "matchExpressions" $ofClasses }}
{{- $hooks := list (dict "kind" "Validating" "name" "config.webhook" "selector" $configs) }}
{{- if eq $class "istio" }}
{{- $hooks = prepend $hooks (dict "kind" "Mutating" "name" "webhook" "selector" $deployments) }}
{{- end }}
{{- range $hook := $hooks }}
---
# The operator adds the CA bundle, and the rules once a pod can answer. Until then it is inert.
apiVersion: admissionregistration.k8s.io/v1
kind: {{ .kind }}WebhookConfiguration
metadata:
  name: {{ .name }}.{{ $class }}.networking.internal.knative.dev
  labels:
    {{- include "mc.labels" $ | nindent 4 }}
webhooks:
  - name: {{ .name }}.{{ $class }}.networking.internal.knative.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      service:
        name: net-{{ $class }}-webhook
        namespace: {{ $.Release.Namespace | quote }}
    objectSelector:
      {{- toYaml .selector | nindent 6 }}
    {{- if eq .kind "Validating" }}
    # Helm 4 writes a ConfigMap at every upgrade, even while no pod can answer.
    matchConditions:
      - name: changes-the-data
        expression: >-
          request.operation != "UPDATE" ||
          (has(object.data) ? object.data : {}) != (has(oldObject.data) ? oldObject.data : {})
    {{- end }}
{{- end }}
{{- end }}
