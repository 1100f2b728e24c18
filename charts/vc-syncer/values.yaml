# What the control planes of `vc-syncer tenant create` are made of. See docs/vc-syncer-tenants.md.
controlPlanes:
  # It has kube-apiserver, kube-controller-manager, etcd and coredns/coredns.
  registry: registry.k8s.io
  # These four are for new tenants that name none of their own.
  version: v1.34.3
  etcdVersion: 3.6.5-0
  # Empty: the default class.
  storageClassName: ""
  storage: 4Gi
  # A change below restarts every tenant's CoreDNS or control plane.
  coreDNSVersion: v1.12.1
  apiServerArgs: []
  resources:
    etcd:
      requests: {cpu: 20m, memory: 64Mi}
      limits: {memory: 1Gi}
    kube-apiserver:
      requests: {cpu: 50m, memory: 256Mi}
      limits: {memory: 2Gi}
    kube-controller-manager:
      requests: {cpu: 20m, memory: 64Mi}
      limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

# What tenants get of the super cluster. See docs/vc-syncer-sharing.md.
sharing:
  # By the names of their CRDs. `secrets` has the fields that name a Secret which the controller writes.
  # For example: [{name: certificates.cert-manager.io, secrets: [spec.secretName]}].
  customResources: []
  # The Gateways that tenants' routes may have as parents, such as [edge/public].
  gateways: []
  # For `kubectl top` and HorizontalPodAutoscalers. The super cluster needs a metrics-server.
  metrics: false
  # For example: [{from: databases/postgres, to: default/postgres}].
  services: []
  # These are forced on each new pod.
  nodePool:
    nodeSelector: {}
    tolerations: []

# Other values of `sharing` for single tenants, by the namespace and name of the VirtualCluster.
# For example: {default/blue: {nodePool: {nodeSelector: {pool: blue}}}}.
tenantSharing: {}

# Serve only the VirtualClusters with these labels, such as shard=a. Empty: all.
tenantSelector: ""

# Stand by while this Deployment, in the release's namespace, has pods. It is upstream's syncer,
# which shares no lease with this one.
replaces: vc-syncer

# Give each tenant Service the IP of its copy, so that a stock CoreDNS works.
mirrorServiceIPs: true

webhook:
  # Give a tenant's Service that IP when it is created, and not a moment later. Turn this off if the
  # tenants' API servers cannot reach the syncer's pod on port 8443.
  enabled: true

# Give a pod with a subdomain, such as a StatefulSet's, its full name in /etc/hosts. That takes an
# init container with this chart's image.
fullHostnames: true

# Any of ingress (with public IngressClasses), priorityclass and crd.
extraSyncingResources: []

# Upstream's gates, such as {SuperClusterServiceNetwork: true}.
featureGates: {}

# More labels, and the taints, to show on virtual nodes.
extraNodeLabels: []
shownTaintKeys: []

# What tenants may have. See "Isolation" in docs/vc-syncer.md. In a list, "*" stands for any ending.
isolation:
  # The Pod Security level of their namespaces: restricted, baseline, privileged or none.
  podSecurity: baseline
  # Whose pods accept no traffic from other tenants' pods: new (not adopted tenants), all or none.
  networkIsolation: new
  # The CIDRs from which those pods accept traffic all the same, such as that of control planes.
  allowTrafficFrom: []
  # The most that one tenant may have in all, such as {pods: 100, requests.memory: 64Gi}.
  quota: {}
  # How long disruption budgets and grace periods can keep a tenant's pods on a cordoned node.
  drainTimeout: 1h
  allowTolerations: []
  allowRuntimeClasses: []
  # Besides the public ones.
  allowPriorityClasses: []
  # Labels and annotations that grant something, such as k8s.v1.cni.cncf.io/networks.
  allowMetadata: []
  allowNamespaceMetadata: []
  allowServiceAccountAnnotations: []
  allowExternalIPs: false
  allowSharedIngressHosts: false
  # Inline volumes: their types, such as nfs, and the drivers of the type csi.
  allowVolumeTypes: []
  allowCSIDrivers: []
  allowVolumeSelection: false
  # Besides the public ones.
  allowStorageClasses: []
  allowAnyEndpoints: false
  # Name the pod range here if your Nodes have no podCIDRs, and before 1.33 the Service range.
  protectedCIDRs: []
  trustKubeconfigs: false

# Other values of `isolation` for single tenants, by the namespace and name of the VirtualCluster.
# For example: {tenants/blue: {allowTolerations: [gpu], quota: {pods: 500}}}.
tenantIsolation: {}

# Serves logs, exec, attach and port-forward on every node. Of releases that split the tenants,
# in one namespace, only one needs it.
vnAgent:
  enabled: true
  # These are ports of the node. Upstream's agent holds 10550, 9100 and 8080 until it is removed.
  port: 10550
  metricsPort: 10551
  probePort: 10552
  # A kubernetes.io/tls Secret to serve with. Empty: a self-signed certificate.
  tlsSecret: ""
  # The same with a client certificate for the kubelets, which are then called directly.
  kubeletClientSecret: ""
  resources:
    requests:
      cpu: 5m
      memory: 16Mi
    limits:
      memory: 128Mi
  # It is needed on every node that runs tenants' pods.
  tolerations:
    - operator: Exists
  nodeSelector: {}
  priorityClassName: ""
  extraArgs: []

serviceAccount:
  # Set to false to use an account that exists.
  create: true
  # Empty: named after the release.
  name: ""
  annotations: {}

image:
  # Where you have pushed the image; see docs/operations.md.
  repository: localhost/vc-syncer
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
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi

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
