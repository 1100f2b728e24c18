clusterSet:
  # The ClusterSet to join, which outlives the release. Empty: its object exists already.
  name: ""
  # This cluster's ID in it.
  clusterID: ""

leader:
  # The leader's ID, the URL of its API server, and its namespace there.
  clusterID: ""
  server: ""
  namespace: antrea-multicluster
  # The Secret with this member's token and the leader's CA. It is made if those two are given.
  # The operator may read only this one, and any that a ClusterSet names when Helm runs.
  secret: antrea-mc-leader-token
  token: ""
  ca: ""

# ClusterIP or PodIP: which addresses stand for an exported Service. Empty: ClusterIP.
endpointIPType: ""
# private or public: which of the gateway Node's addresses other members use. Empty: private.
gatewayIPPrecedence: ""
# The range of this cluster's ClusterIPs. Empty: found out.
serviceCIDR: ""
# Those of its Pods, for other members to route to.
podCIDRs: []
# Export only the ServiceExports with these labels, such as via=antrea. Empty: all.
exportSelector: ""

# Number each set of Pod labels across the ClusterSet. The leader and the members need it alike.
enableStretchedNetworkPolicy: false

# A ConfigMap of Antrea's, such as antrea-mc-controller-config, to read settings from. Those set
# here outrank it.
configMap: ""

webhook:
  # Make the Service antrea-mc-webhook-service and the webhook configurations. Set it to false
  # where Antrea's manifest has made them.
  create: true

serviceAccount:
  # Likewise.
  create: true
  # The webhooks know the operator by this name.
  name: antrea-mc-controller
  annotations: {}

image:
  # Where you have pushed the image; see docs/operations.md.
  repository: localhost/antrea-mc-member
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
