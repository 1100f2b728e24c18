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
A custom resource that outlives the release. Takes: root, crd (its name), apiVersion, kind, name, spec,
and optionally namespace. If the last revision left it out, leftOutBy is an object made by that revision.

Helm cannot plan an object whose CRD is missing, so that one is a hook, which the next upgrade adopts.
It comes last, since Helm does not wait for a hook's CRD to be served.
*/}}
{{- define "mc.customResource" -}}
{{- $release := .root.Release -}}
apiVersion: {{ .apiVersion }}
kind: {{ .kind }}
metadata:
  name: {{ .name | quote }}
  {{- with .namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "mc.labels" .root | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
    {{- if include "mc.hasCRD" .crd }}
    {{- include "mc.refuseLostChanges" (list (include "mc.lostChange" .)) }}
    {{- else if include "mc.isLive" . }}
    helm.sh/hook: post-install,post-upgrade
    meta.helm.sh/release-name: {{ $release.Name | quote }}
    meta.helm.sh/release-namespace: {{ $release.Namespace | quote }}
    v1.mc-operators/revision: {{ $release.Revision | quote }}
    {{- end }}
spec:
  {{- toYaml .spec | nindent 2 }}
{{- end -}}

{{/* Fails unless a list of results of mc.lostChange is all empty. */}}
{{- define "mc.refuseLostChanges" -}}
{{- with compact . -}}
{{- fail (print "With client-side apply, Helm cannot change an object while it adopts it. Run this, and then Helm again: " (join " && " .)) -}}
{{- end -}}
{{- end -}}

{{/*
The kubectl command for a change that client-side apply would lose in silence. When that adopts an object it
removes nothing, and in a custom resource it changes nothing. Takes what mc.customResource does.
*/}}
{{- define "mc.lostChange" -}}
{{- $release := .root.Release -}}
{{- $live := lookup .apiVersion .kind (.namespace | default "") .name -}}
{{- if and (include "mc.isOwn" (list .root $live)) (include "mc.isClientSide" (list .root (.leftOutBy | default $live))) -}}
{{- $revision := dig "metadata" "annotations" "v1.mc-operators/revision" "0" $live -}}
{{- $stored := lookup "v1" "Secret" $release.Namespace (printf "sh.helm.release.v1.%s.v%s" $release.Name $revision) -}}
{{- /* A reinstall counts its revisions afresh, so the one that made the object is older than it. */ -}}
{{- $isLast := and (eq "deployed" (dig "metadata" "labels" "status" "" $stored)) (le $stored.metadata.creationTimestamp $live.metadata.creationTimestamp) -}}
{{- $adopts := or $release.IsInstall $isLast .leftOutBy -}}
{{- $patch := list -}}
{{- range $field, $value := .spec -}}
{{- if not (deepEqual (get ($live.spec | default dict) $field) $value) -}}
{{- $patch = append $patch (dict "op" "add" "path" (print "/spec/" $field) "value" $value) -}}
{{- end -}}
{{- end -}}
{{- if and $adopts $patch -}}
kubectl -n {{ .namespace | default $release.Namespace }} patch {{ .crd }} {{ .name }} --type=json --patch='{{ toJson $patch }}'
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Whether a live object is this release's. Helm refuses any other. Takes a list: root, the object. */}}
{{- define "mc.isOwn" -}}
{{- $release := (first .).Release -}}
{{- $marks := dig "metadata" "annotations" dict (last .) -}}
{{- if and (eq (get $marks "meta.helm.sh/release-name") $release.Name)
  (eq (get $marks "meta.helm.sh/release-namespace") $release.Namespace) }}true{{ end -}}
{{- end -}}

{{/*
Helm 3 applies client-side, and an upgrade by Helm 4 does as the last revision did. Takes a list: root, and an
object that the last revision has made.
*/}}
{{- define "mc.isClientSide" -}}
{{- $wasApplied := false -}}
{{- range dig "metadata" "managedFields" list (last .) -}}
{{- $wasApplied = or $wasApplied (and (eq .operation "Apply") (not .subresource)) -}}
{{- end -}}
{{- if or (hasPrefix "v3." (first .).Capabilities.HelmVersion.Version)
  (and (first .).Release.IsUpgrade (not $wasApplied)) }}true{{ end -}}
{{- end -}}

{{- define "mc.hasCRD" -}}
{{- if lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" . }}true{{ end -}}
{{- end -}}

{{/* Empty under `helm template`, whose users, such as Argo CD, would delete and recreate a hook. */}}
{{- define "mc.isLive" -}}
{{- if lookup "v1" "Namespace" "" "kube-system" }}true{{ end -}}
{{- end -}}
