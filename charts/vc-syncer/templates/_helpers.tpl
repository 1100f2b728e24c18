{{- define "vc-syncer.agentName" -}}
{{ include "mc.fullname" . | trunc 54 | trimSuffix "-" }}-vn-agent
{{- end -}}

{{- define "vc-syncer.agentSelector" -}}
app.kubernetes.io/name: vn-agent
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "vc-syncer.agentMetadata" -}}
name: {{ include "vc-syncer.agentName" . }}
labels:
  {{- merge (include "vc-syncer.agentSelector" . | fromYaml) (include "mc.labels" . | fromYaml) | toYaml | nindent 2 }}
{{- end -}}

{{/* The flags that say what is synced, as a YAML list. `diff` and `status` need the same. */}}
{{- define "vc-syncer.args" -}}
- --vn-agent-port={{ .Values.vnAgent.port }}
- --vn-agent-namespace-name={{ .Release.Namespace }}/{{ include "vc-syncer.agentName" . }}
- --vn-agent-label-selector=app.kubernetes.io/name=vn-agent
- --pod-security={{ .Values.isolation.podSecurity }}
{{- $gates := list }}
{{- range $gate, $on := .Values.featureGates }}{{ $gates = append $gates (printf "%s=%t" $gate $on) }}{{ end }}
{{- $isolation := .Values.isolation }}
{{- range $flag, $value := dict
  "tenant-selector" .Values.tenantSelector
  "mirror-service-ips" .Values.mirrorServiceIPs
  "extra-syncing-resources" .Values.extraSyncingResources
  "feature-gates" $gates
  "extra-node-labels" .Values.extraNodeLabels
  "opaque-taint-keys" .Values.shownTaintKeys
  "allow-tolerations" $isolation.allowTolerations
  "allow-runtime-classes" $isolation.allowRuntimeClasses
  "allow-priority-classes" $isolation.allowPriorityClasses
  "allow-service-account-annotations" $isolation.allowServiceAccountAnnotations
  "allow-external-ips" $isolation.allowExternalIPs
  "allow-shared-ingress-hosts" $isolation.allowSharedIngressHosts
  "allow-volume-selection" $isolation.allowVolumeSelection
  "allow-storage-classes" $isolation.allowStorageClasses
  "allow-any-endpoints" $isolation.allowAnyEndpoints
  "protected-cidrs" $isolation.protectedCIDRs
  "trust-kubeconfigs" $isolation.trustKubeconfigs }}
{{- if $value }}
- {{ printf "--%s=%s" $flag (join "," $value) | quote }}
{{- end }}
{{- end }}
{{- end -}}
