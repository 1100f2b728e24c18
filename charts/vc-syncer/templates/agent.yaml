{{- if .Values.vnAgent.enabled }}
{{- $agent := .Values.vnAgent }}
{{- $secrets := dict }}
{{- with $agent.tlsSecret }}{{ $secrets = set $secrets "serving" . }}{{ end }}
{{- with $agent.kubeletClientSecret }}{{ $secrets = set $secrets "kubelet" . }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "vc-syncer.agentMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    matchLabels:
      {{- include "vc-syncer.agentSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "vc-syncer.agentSelector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "vc-syncer.agentName" . }}
      # Tenants' API servers call it at the node's address.
      hostNetwork: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      {{- range $field, $value := merge (pick $agent "tolerations" "nodeSelector" "priorityClassName") (pick .Values "imagePullSecrets") }}
      {{- with $value }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: vn-agent
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/vn-agent]
          args:
            - --log-format={{ .Values.logFormat }}
            - --port={{ $agent.port }}
            - --metrics-bind-address=:{{ $agent.metricsPort }}
            - --health-probe-bind-address=:{{ $agent.probePort }}
            {{- if $agent.tlsSecret }}
            - --tls-cert-file=/serving/tls.crt
            - --tls-private-key-file=/serving/tls.key
            {{- end }}
            {{- if $agent.kubeletClientSecret }}
            - --kubelet-client-certificate=/kubelet/tls.crt
            - --kubelet-client-key=/kubelet/tls.key
            {{- end }}
            {{- range $agent.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            {{- with .Values.logLevel }}
            - name: RUST_LOG
              value: {{ . | quote }}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ $agent.port }}}
            - {name: metrics, containerPort: {{ $agent.metricsPort }}}
            - {name: probes, containerPort: {{ $agent.probePort }}}
          livenessProbe:
            httpGet: {path: /healthz, port: probes}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml $agent.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      {{- if $secrets }}
          volumeMounts:
            {{- range $name, $_ := $secrets }}
            - {name: {{ $name }}, mountPath: /{{ $name }}, readOnly: true}
            {{- end }}
      volumes:
        {{- range $name, $secret := $secrets }}
        - {name: {{ $name }}, secret: {secretName: {{ $secret | quote }}}}
        {{- end }}
      {{- end }}
{{- if .Values.featureGates.VNodeProviderService }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "vc-syncer.agentMetadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  selector:
    {{- include "vc-syncer.agentSelector" . | nindent 4 }}
  ports:
    - {name: https, port: {{ $agent.port }}}
{{- end }}
{{- end }}
