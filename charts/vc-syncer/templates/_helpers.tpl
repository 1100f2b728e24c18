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

{{/* The flags for the values under `isolation`, as a YAML list. */}}
{{- define "vc-syncer.isolationArgs" -}}
{{- $quota := list }}
{{- range $resource, $amount := .quota }}{{ $quota = append $quota (printf "%s=%v" $resource $amount) }}{{ end }}
{{- range $flag, $value := dict
  "pod-security" .podSecurity
  "network-isolation" .networkIsolation
  "allow-traffic-from" .allowTrafficFrom
  "quota" $quota
  "drain-timeout" .drainTimeout
  "allow-tolerations" .allowTolerations
  "allow-runtime-classes" .allowRuntimeClasses
  "allow-priority-classes" .allowPriorityClasses
  "allow-metadata" .allowMetadata
  "allow-namespace-metadata" .allowNamespaceMetadata
  "allow-service-account-annotations" .allowServiceAccountAnnotations
  "allow-external-ips" .allowExternalIPs
  "allow-shared-ingress-hosts" .allowSharedIngressHosts
  "allow-volume-types" .allowVolumeTypes
  "allow-csi-drivers" .allowCSIDrivers
  "allow-volume-selection" .allowVolumeSelection
  "allow-storage-classes" .allowStorageClasses
  "allow-any-endpoints" .allowAnyEndpoints
  "protected-cidrs" .protectedCIDRs
  "trust-kubeconfigs" .trustKubeconfigs }}
{{- if $value }}
- {{ printf "--%s=%s" $flag (join "," $value) | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{/* What any tenant gets, as YAML: the names of the `crds`, and whether that has `metrics`. */}}
{{- define "vc-syncer.shared" -}}
{{- $all := dict "crds" list "metrics" false }}
{{- range append (values (.Values.tenantSharing | default dict)) (.Values.sharing | default dict) }}
{{- if .metrics }}{{ $_ := set $all "metrics" true }}{{ end }}
{{- range .customResources }}
{{- /* The group of a CRD has a dot, so a mistake grants nothing on Secrets or Deployments. */}}
{{- if regexMatch "^[a-z0-9-]+(\\.[a-z0-9-]+){2,}$" .name }}{{ $_ := set $all "crds" (append $all.crds .name | uniq | sortAlpha) }}{{ end }}
{{- end }}
{{- end }}
{{- toYaml $all }}
{{- end -}}

{{/* The flags that say what is synced, as a YAML list. */}}
{{- define "vc-syncer.args" -}}
- --vn-agent-port={{ .Values.vnAgent.port }}
- --vn-agent-namespace-name={{ .Release.Namespace }}/{{ include "vc-syncer.agentName" . }}
- --vn-agent-label-selector=app.kubernetes.io/name=vn-agent
- --mirror-service-ips={{ .Values.mirrorServiceIPs }}
{{- if .Values.fullHostnames }}
- --hosts-image={{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}
{{- $gates := list }}
{{- range $gate, $on := .Values.featureGates }}{{ $gates = append $gates (printf "%s=%t" $gate $on) }}{{ end }}
{{- range $flag, $value := dict
  "tenant-selector" .Values.tenantSelector
  "extra-syncing-resources" .Values.extraSyncingResources
  "feature-gates" $gates
  "extra-node-labels" .Values.extraNodeLabels
  "opaque-taint-keys" .Values.shownTaintKeys }}
{{- if $value }}
- {{ printf "--%s=%s" $flag (join "," $value) | quote }}
{{- end }}
{{- end }}
{{- include "vc-syncer.isolationArgs" .Values.isolation }}
{{- range $tenant, $own := .Values.tenantIsolation }}
{{- $values := deepCopy $.Values.isolation }}
{{- range $name, $value := $own }}{{ $_ := set $values $name $value }}{{ end }}
- {{ printf "--tenant-isolation=%s %s" $tenant (include "vc-syncer.isolationArgs" $values | fromYamlArray | join " ") | quote }}
{{- end }}
{{- /* Otherwise the kubelet would expand a $(VARIABLE) in the syncer's own pod. */}}
- {{ printf "--control-planes=%s" (.Values.controlPlanes | default dict | toJson) | replace "$(" "$$(" | quote }}
{{- $sharing := .Values.sharing | default dict }}
- {{ printf "--sharing=%s" (toJson $sharing) | quote }}
{{- range $tenant, $own := .Values.tenantSharing }}
{{- $values := deepCopy $sharing }}
{{- range $name, $value := $own }}{{ $_ := set $values $name $value }}{{ end }}
- {{ printf "--tenant-sharing=%s %s" $tenant (toJson $values) | quote }}
{{- end }}
{{- end -}}
