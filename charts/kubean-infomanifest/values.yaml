# Where Kubean's ConfigMaps are. Empty: the release's namespace.
kubeanNamespace: ""

# shared: kubean-operator v0.24.2 or later writes to the manifests too.
# exclusive: it is absent, or may only read them. See "Modes" in docs/kubean-infomanifest.md.
mode: shared

# Keep manifest-global, a copy of the latest Manifest. Consoles will list it.
globalManifest: true

# Leave the registries' passwords out of the manifests. It needs exclusive mode.
omitPasswords: false

# Let the operator read kubean-localservice in `default`, for when Kubean's namespace has none.
defaultFallback: true

serviceAccount:
  # Set to false to use an account that exists.
  create: true
  # Empty: named after the release.
  name: ""
  annotations: {}

image:
  # Where you have pushed the image; see docs/operations.md.
  repository: localhost/kubean-infomanifest
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One replica works and the others stand by. More than one adds a PodDisruptionBudget.
replicas: 1

# Write nothing, and log each change as a diff instead.
dryRun: false

# text or json.
logFormat: text
# The value of RUST_LOG, such as debug. Empty: info.
logLevel: ""

# See "Sizing" in docs/performance.md.
resources:
  requests:
    cpu: 5m
    memory: 16Mi
  limits:
    memory: 64Mi

serviceMonitor:
  # Needs the Prometheus Operator's CRDs.
  enabled: false
  interval: 30s
  labels: {}

# Both go by the labels that the ServiceMonitor gives the metrics.
alerts:
  # A PrometheusRule. It needs the Prometheus Operator's CRDs.
  enabled: false
  labels: {}
dashboard:
  # A ConfigMap with a Grafana dashboard, labelled for Grafana's sidecar.
  enabled: false
  labels:
    grafana_dashboard: "1"

# More flags, and more environment variables in a container's `env` form.
extraArgs: []
extraEnv: []

# These go into the pod as they are.
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
