{{/*
The CRDs in files/crds that the cluster lacks. They are not in crds/, since Helm 4 applies those over
existing ones. As hooks they are no part of the release, so Helm never changes or deletes them.
*/}}
{{- define "mc.crds" -}}
{{- $isLive := include "mc.isLive" . -}}
{{- range $path, $_ := .Files.Glob "files/crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- if and (ne (toString $.Values.createCRDs) "false") (not (include "mc.hasCRD" $crd.metadata.name)) }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" }}
{{- $annotations := ternary $hook (dict "helm.sh/resource-policy" "keep") (not (empty $isLive)) }}
---
{{ merge $crd (dict "metadata" (dict "annotations" $annotations)) | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/*
The annotations of a custom resource. Takes a list: the root, and the name of its CRD. Helm cannot plan
an object whose CRD is missing, so that one is a hook, which the next upgrade adopts. It comes last,
since Helm does not wait for a hook's CRD to be served.
*/}}
{{- define "mc.afterCRD" -}}
{{- $root := first . -}}
{{- if and (include "mc.isLive" $root) (not (include "mc.hasCRD" (last .))) -}}
helm.sh/hook: post-install,post-upgrade
meta.helm.sh/release-name: {{ $root.Release.Name | quote }}
meta.helm.sh/release-namespace: {{ $root.Release.Namespace | quote }}
{{- end -}}
{{- end -}}

{{- define "mc.hasCRD" -}}
{{- if lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" . }}true{{ end -}}
{{- end -}}

{{/* Empty under `helm template`, whose users, such as Argo CD, would delete and recreate a hook. */}}
{{- define "mc.isLive" -}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}true{{ end -}}
{{- end -}}
