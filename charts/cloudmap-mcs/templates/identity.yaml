{{- if and .Release.IsInstall (contains "." .Values.clusterId) }}
{{- fail "clusterId has a dot, but is one DNS label in the names of a headless Service's pods, which would not resolve: use a dash. A cluster that has this id already keeps it if clusterId is left empty" }}
{{- end }}
{{- range $name, $value := dict "cluster.clusterset.k8s.io" .Values.clusterId "clusterset.k8s.io" .Values.clusterSetId }}
{{- if $value }}
---
# Other controllers read it too, and without it no export can be withdrawn.
{{ include "mc.customResource" (dict "root" $ "crd" "clusterproperties.about.k8s.io" "apiVersion" "about.k8s.io/v1alpha1" "kind" "ClusterProperty" "name" $name "spec" (dict "value" (toString $value))) }}
{{- end }}
{{- end }}
