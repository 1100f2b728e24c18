{{/* What selects this release's series, as its ServiceMonitor labels them. */}}
{{- define "mc.series" -}}
namespace="{{ .Release.Namespace }}",job="{{ include "mc.fullname" . }}"
{{- end -}}

{{/* A PrometheusRule over the operator's metrics, if asked for. */}}
{{- define "mc.alerts" -}}
{{- if .Values.alerts.enabled -}}
{{- $series := include "mc.series" . -}}
{{- $who := printf "%s/%s" .Release.Namespace (include "mc.fullname" .) -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "mc.metadataWithLabels" (list . .Values.alerts.labels) | nindent 2 }}
spec:
  groups:
    - name: {{ include "mc.fullname" . }}
      rules:
        {{- /* A dry run takes no lease. */}}
        {{- if not .Values.dryRun }}
        - alert: McOperatorNoLeader
          expr: absent(mc_leader{ {{- $series -}} } == 1)
          for: 5m
          labels:
            severity: critical
            # The query has none of its own.
            namespace: {{ .Release.Namespace | quote }}
            job: {{ include "mc.fullname" . | quote }}
          annotations:
            summary: No replica of {{ $who }} is working. See its pods and their logs.
        {{- end }}
        - alert: McOperatorErrors
          expr: sum by (namespace, job, queue) (increase(mc_reconcile_errors_total{ {{- $series -}} }[5m])) > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: Reconciles in the queue {{ "{{ $labels.queue }}" }} of {{ $who }} keep failing. Its log names the cause.
        - alert: McOperatorSlowQueue
          expr: >-
            sum by (namespace, job, queue) (rate(mc_queue_wait_seconds_sum{ {{- $series -}} }[5m]))
            / sum by (namespace, job, queue) (rate(mc_queue_wait_seconds_count{ {{- $series -}} }[5m])) > 30
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: Work waits over 30 s in the queue {{ "{{ $labels.queue }}" }} of {{ $who }}. Look for throttling.
        - alert: McOperatorStuckQueue
          expr: >-
            max by (namespace, job, queue) (mc_queue_depth{ {{- $series -}} } > 0 and ignoring (queue) mc_leader{ {{- $series -}} } == 1)
            unless sum by (namespace, job, queue) (rate(mc_queue_wait_seconds_count{ {{- $series -}} }[5m])) > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: The queue {{ "{{ $labels.queue }}" }} of {{ $who }} has work and starts none. Its reconciles hang.
        - alert: McOperatorStaleCache
          expr: min by (namespace, job, cache) (mc_cache_synced{ {{- $series -}} }) == 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: The cache {{ "{{ $labels.cache }}" }} of {{ $who }} is not following its API server. Its log says why.
        - alert: McOperatorHeldObjects
          expr: max by (namespace, job, kind) (mc_held_objects{ {{- $series -}} }) > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: {{ $who }} keeps a {{ "{{ $labels.kind }}" }} whose source has vanished. Its status command says how to release it.
        {{- if has .Chart.Name (list "cloudmap-mcs" "antrea-mc-member") }}
        - alert: McUnreadyExports
          expr: max by (namespace, job) (mc_unready_exports{ {{- $series -}} }) > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: Some ServiceExports of {{ $who }} are not Ready. Its status command names them and says why.
        - alert: McEmptyImports
          expr: max by (namespace, job) (mc_empty_imports{ {{- $series -}} }) > 0
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: Some imports of {{ $who }} have no ready endpoint. Its status command names them and says why.
        {{- end }}
        {{- if has .Chart.Name (list "cloudmap-mcs" "antrea-mc-leader") }}
        - alert: McSilentPeers
          expr: max by (namespace, job) (mc_silent_peers{ {{- $series -}} }) > 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: The heartbeat of a peer of {{ $who }} has stopped. Its status command names the cluster.
        {{- end }}
{{- end -}}
{{- end -}}
