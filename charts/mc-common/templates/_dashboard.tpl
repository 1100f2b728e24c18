{{/* The dashboard's panels, two to a row. SERIES stands for the release's selector. */}}
{{- define "mc.panels" -}}
panels:
  - {title: Leader, unit: none, by: pod, expr: 'max by (pod) (mc_leader{SERIES})'}
  - {title: Caches in sync, unit: none, by: cache, expr: 'min by (cache) (mc_cache_synced{SERIES})'}
  - {title: Runs, unit: ops, by: queue, expr: 'sum by (queue) (rate(mc_reconciles_total{SERIES}[5m]))'}
  - {title: Failed runs, unit: ops, by: queue, expr: 'sum by (queue) (rate(mc_reconcile_errors_total{SERIES}[5m]))'}
  - title: Time to run, p99
    unit: s
    by: queue
    expr: 'histogram_quantile(0.99, sum by (queue, le) (rate(mc_reconcile_duration_seconds_bucket{SERIES}[5m])))'
  - title: Wait in the queue, p99
    unit: s
    by: queue
    expr: 'histogram_quantile(0.99, sum by (queue, le) (rate(mc_queue_wait_seconds_bucket{SERIES}[5m])))'
  - {title: Keys due, unit: none, by: queue, expr: 'max by (queue) (mc_queue_depth{SERIES})'}
  - {title: Writes, unit: ops, by: kind, expr: 'sum by (kind) (rate(mc_writes_total{SERIES}[5m]))'}
  - {title: Refused writes, unit: ops, by: kind, expr: 'sum by (kind) (rate(mc_writes_total{SERIES,result="error"}[5m]))'}
  - {title: Cached objects, unit: none, by: cache, expr: 'max by (cache) (mc_cache_objects{SERIES})'}
  - {title: Memory, unit: bytes, by: pod, expr: 'max by (pod) (process_resident_memory_bytes{SERIES})'}
  - {title: CPU, unit: percentunit, by: pod, expr: 'sum by (pod) (rate(process_cpu_seconds_total{SERIES}[5m]))'}
{{- end -}}

{{/* A ConfigMap with a Grafana dashboard, for Grafana's sidecar to find, if asked for. */}}
{{- define "mc.dashboard" -}}
{{- if .Values.dashboard.enabled -}}
{{- $who := printf "%s/%s" .Release.Namespace (include "mc.fullname" .) -}}
{{- $source := dict "type" "prometheus" "uid" "${source}" -}}
{{- $panels := list -}}
{{- range $at, $panel := (include "mc.panels" . | replace "SERIES" (include "mc.series" .) | fromYaml).panels -}}
{{- $panels = append $panels (dict
  "id" (add1 $at)
  "type" "timeseries"
  "title" $panel.title
  "datasource" $source
  "gridPos" (dict "x" (mul (mod $at 2) 12) "y" (mul (div $at 2) 8) "w" 12 "h" 8)
  "fieldConfig" (dict "defaults" (dict "unit" $panel.unit "min" 0) "overrides" list)
  "targets" (list (dict "refId" "A" "expr" $panel.expr "legendFormat" (printf "{{%s}}" $panel.by)))
) -}}
{{- end -}}
{{- $dashboard := dict
  "uid" (printf "mc-%s" (sha256sum $who | trunc 16))
  "title" (printf "mc-operators: %s" $who)
  "tags" (list "mc-operators")
  "schemaVersion" 39
  "refresh" "1m"
  "time" (dict "from" "now-3h" "to" "now")
  "templating" (dict "list" (list (dict "name" "source" "label" "Data source" "type" "datasource" "query" "prometheus")))
  "panels" $panels
-}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mc.metadataWithLabels" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  {{ .Release.Namespace }}-{{ include "mc.fullname" . }}.json: |
    {{- toPrettyJson $dashboard | nindent 4 }}
{{- end -}}
{{- end -}}
