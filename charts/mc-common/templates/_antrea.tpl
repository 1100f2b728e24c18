{{/* What the charts of Antrea Multi-cluster's two halves share. */}}

{{/* Takes: root, flags (a map; empty values are left out). */}}
{{- define "mc.antrea.deployment" -}}
{{- $values := .root.Values -}}
{{- $args := list -}}
{{- range $flag, $value := merge .flags (dict "enable-stretched-network-policy" $values.enableStretchedNetworkPolicy) }}
{{- if $value }}{{ $args = append $args (printf "--%s=%v" $flag $value) }}{{ end }}
{{- end }}
{{- if $values.configMap }}
{{- /* The pod's ports outrank those in the file. */ -}}
{{- $args = concat $args (list "--config=/config/controller_manager_config.yaml" "--metrics-bind-address=:8080" "--health-probe-bind-address=:8081" "--webhook-bind-address=:9443") }}
{{- end }}
{{- /* These put the pods behind Antrea's webhook Service. A dry run serves nothing. */ -}}
{{- $labels := ternary dict (dict "app" "antrea" "component" "antrea-mc-controller") $values.dryRun -}}
{{- $ports := ternary dict (dict "webhook-server" 9443) $values.dryRun -}}
{{ include "mc.deployment" (dict "root" .root "args" $args "env" dict "labels" $labels "ports" $ports "configMap" $values.configMap) }}
{{- end -}}

{{/*
The webhooks' Service and configurations. The operator adds the CA bundles, and the rules once a
pod can answer. Takes: root, prefix (of the names), hooks (for Validating and Mutating, the kinds),
and optionally kept (which of the two outlives the release, and then refuses all that it guards).
*/}}
{{- define "mc.antrea.webhooks" -}}
{{- $root := .root -}}
{{- $prefix := .prefix -}}
{{- $kept := .kept | default "" -}}
{{- if $root.Values.webhook.create }}
apiVersion: v1
kind: Service
metadata:
  name: antrea-mc-webhook-service
  namespace: {{ $root.Release.Namespace | quote }}
  labels:
    {{- include "mc.labels" $root | nindent 4 }}
spec:
  selector: {app: antrea, component: antrea-mc-controller}
  ports:
    - {port: 443, targetPort: 9443}
{{- range $sort, $kinds := .hooks }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $sort }}WebhookConfiguration
metadata:
  name: {{ $prefix }}antrea-mc-{{ lower $sort }}-webhook-configuration
  labels:
    {{- include "mc.labels" $root | nindent 4 }}
  {{- if eq $sort $kept }}
  annotations:
    helm.sh/resource-policy: keep
  {{- end }}
webhooks:
  {{- range $kinds }}
  - name: {{ lower $sort | trunc 1 }}{{ . }}.kb.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ $root.Release.Namespace | quote }}
    {{- if eq . "clusterset" }}
    # Helm makes these two writes even while no pod can answer.
    matchConditions:
      - name: changes-the-spec
        expression: request.operation != "UPDATE" || !has(object.spec) || !has(oldObject.spec) || object.spec != oldObject.spec
      - name: does-not-come-with-its-crd
        expression: request.operation != "CREATE" || !has(object.metadata.annotations) || !("helm.sh/hook" in object.metadata.annotations)
    {{- end }}
    clientConfig:
      service:
        name: antrea-mc-webhook-service
        namespace: {{ $root.Release.Namespace | quote }}
  {{- end }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The rules that both need in their namespace. Takes the root. */}}
{{- define "mc.antrea.localRules" }}
- apiGroups: [multicluster.crd.antrea.io]
  resources: [clustersets]
  verbs: [get, list, watch, patch]
- apiGroups: [multicluster.crd.antrea.io]
  resources: [clustersets/status]
  verbs: [patch]
- apiGroups: [multicluster.crd.antrea.io]
  resources: [clusterclaims]
  verbs: [list, watch]
# It works only while Antrea's controller does not.
- apiGroups: [apps]
  resources: [deployments]
  resourceNames: [antrea-mc-controller]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ .Chart.Name }}-webhook-certs]
  verbs: [get, list, watch, patch]
- apiGroups: [""]
  resources: [secrets]
  verbs: [create]
- apiGroups: [discovery.k8s.io]
  resources: [endpointslices]
  verbs: [list, watch]
{{- end -}}

{{/* Takes: root, spec, and optionally leftOutBy. */}}
{{- define "mc.antrea.clusterSet" -}}
{{ include "mc.customResource" (dict "crd" "clustersets.multicluster.crd.antrea.io" "apiVersion" "multicluster.crd.antrea.io/v1alpha2" "kind" "ClusterSet" "name" .root.Values.clusterSet.name "namespace" .root.Release.Namespace "root" .root "spec" .spec "leftOutBy" .leftOutBy) }}
{{- end -}}

{{/* The metadata of what a ClusterSet depends on. Takes a list: root, name, more annotations. */}}
{{- define "mc.antrea.kept" -}}
name: {{ index . 1 | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "mc.labels" (first .) | nindent 2 }}
annotations:
  {{- merge (dict "helm.sh/resource-policy" "keep") (last .) | toYaml | nindent 2 }}
{{- end -}}
