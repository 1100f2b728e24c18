clusterSet:
  # The ClusterSet to make, which outlives the release. Empty: it exists already.
  name: ""
  # This cluster's ID in it.
  clusterID: ""

# The members' IDs. Each gets a ServiceAccount, antrea-mc-member-<ID>, and a Secret of that name
# with its token. Those outlive the release, and their removal from this list.
members: []

# Number each set of Pod labels across the ClusterSet. The leader and the members need it alike.
enableStretchedNetworkPolicy: false

# A ConfigMap of Antrea's, such as antrea-mc-controller-config, to read settings from. Those set
# here outrank it.
configMap: ""

webhook:
  # Make the Service antrea-mc-webhook-service and the webhook configurations. Set it to false
  # where Antrea's manifest has made them. The validating one outlives the release, as the
  # members' tokens do.
  create: true

serviceAccount:
  # Likewise.
  create: true
  # The webhooks know the operator by this name.
  name: antrea-mc-controller
  annotations: {}

image:
  # Where you have pushed the image; see docs/operations.md.
  repository: localhost/antrea-mc-leader
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One replica works, and all serve the webhooks, which fail closed. More than one adds a
# PodDisruptionBudget.
replicas: 2

# Write nothing, and log each change as a diff instead.
dryRun: false

# Make the CRDs that the cluster lacks. `helm template` cannot tell which, and prints them all.
createCRDs: true

# text or json.
logFormat: text
# The value of RUST_LOG, such as debug. Empty: info.
logLevel: ""

# See "Sizing" in docs/performance.md.
resources:
  requests:
    cpu: 20m
    memory: 32Mi
  limits:
    memory: 256Mi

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
