# This cluster's id, unique in the clusterset and without dots, and the clusterset's id. Each becomes
# a ClusterProperty, which outlives the release. Leave one empty if its ClusterProperty exists.
clusterId: ""
clusterSetId: ""

aws:
  # This cluster's Region. Empty: whatever EKS or the instance metadata says.
  region: ""
  # The Region of the Cloud Map that all clusters share. Empty: the same.
  registryRegion: ""
  # A role to assume for Cloud Map, such as one in the account that has it, and the external id
  # that its trust policy asks for. Empty: the pod's own credentials are used as they are.
  roleArn: ""
  roleExternalId: ""
  # The account whose namespaces to use, if it shares them with this one through AWS RAM: its 12
  # digits, in quotes. Empty: only this account's own namespaces are used.
  namespaceOwner: ""
  # For the emulator or a VPC endpoint. Empty: AWS's own.
  endpointUrl: ""
  # The same for discovery calls, which have a VPC endpoint of their own. Empty: data- before the
  # host of endpointUrl.
  discoveryEndpointUrl: ""

# single-ip: one Service for all exporting clusters. per-cluster: one for each, as AWS's
# controller has it. auto: single-ip, unless the cluster has that controller's CRDs.
importLayout: auto

# Export only the ServiceExports with these labels, such as via=cloudmap. Empty: all.
exportSelector: ""

# Keep endpoints that are not ready out of Cloud Map.
publishReadyOnly: false

# Keep a heartbeat, and drop the endpoints of a cluster whose own has stopped for this long;
# or off.
heartbeatTimeout: 1m

# Delete the Cloud Map services and namespaces that this clusterset made, once they have been
# empty for this long; or off.
removeEmptyAfter: 1h

# AWS bills each of these reads; see "Cost" in docs/cloudmap-mcs.md.
# How often each namespace is asked whether any export has changed.
pollInterval: 1s
# How often a service is read if a cluster with AWS's controller exports it.
servicePollInterval: 6s
# How often every service is read.
resyncInterval: 2m

# Calls a second, and optionally a burst, for any Cloud Map call: RegisterInstance: 100/200
rateLimits: {}

serviceAccount:
  # Set to false to use an account that exists, such as one that eksctl made.
  create: true
  # Empty: named after the release. An EKS Pod Identity association names this account.
  name: ""
  # For IRSA: eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/cloudmap-mcs
  annotations: {}

image:
  # Where you have pushed the image; see docs/operations.md.
  repository: localhost/cloudmap-mcs
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One replica works and the others stand by. More than one adds a PodDisruptionBudget.
replicas: 1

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
    memory: 40Mi
  limits:
    memory: 128Mi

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
