{{- with .Values.clusterSet.name }}
{{- $id := required "clusterSet.name needs clusterSet.clusterID" $.Values.clusterSet.clusterID }}
apiVersion: multicluster.crd.antrea.io/v1alpha2
kind: ClusterSet
metadata:
  {{- $annotations := include "mc.afterCRD" (list $ "clustersets.multicluster.crd.antrea.io") | fromYaml }}
  {{- include "mc.antrea.kept" (list $ . $annotations) | nindent 2 }}
spec:
  clusterID: {{ $id | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  leaders:
    - clusterID: {{ $id | quote }}
{{- end }}
