{{- range $name, $value := dict "cluster.clusterset.k8s.io" .Values.clusterId "clusterset.k8s.io" .Values.clusterSetId }}
{{- if $value }}
---
apiVersion: about.k8s.io/v1alpha1
kind: ClusterProperty
metadata:
  name: {{ $name }}
  labels:
    {{- include "mc.labels" $ | nindent 4 }}
  annotations:
    # Other controllers read it too, and without it no export can be withdrawn.
    helm.sh/resource-policy: keep
spec:
  value: {{ $value | quote }}
{{- end }}
{{- end }}
