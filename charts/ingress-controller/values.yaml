# Install into Knative Serving's namespace.
#
# The four `create` values make objects whose names Knative fixes. Leave them false where
# net-istio has made those objects, and set them where it never ran.

# The ingress classes to serve. The operator gets only the rights that these need.
istio:
  enabled: true
gatewayApi:
  enabled: false

# strict: an Ingress is Ready once every ready pod of each of its Gateways serves it.
# lax: net-istio's rule; see "Readiness" in docs/ingress-controller.md.
probing: strict

# Empty: whatever the pod's resolv.conf says.
clusterDomain: ""

webhook:
  # Serve net-istio's two webhooks, or without istio.enabled net-gateway-api's one. While their
  # configurations exist, something must.
  enabled: true
  # Make those configurations, and their Service.
  create: false

gateways:
  # Make knative-ingress-gateway, knative-local-gateway and the latter's Service. They outlive
  # the release.
  create: false
  # Where Istio's gateway pods are, and their labels. Empty labels: istio=ingressgateway.
  # Another namespace has to be named in config.data too.
  namespace: istio-system
  selector: {}

config:
  # Make config-istio with this data. It outlives the release.
  create: false
  data: {}

peerAuthentication:
  # Let the API server reach Knative's webhooks and ours in a mesh that demands mutual TLS.
  create: false

serviceAccount:
  # Set to false to use an account that exists.
  create: true
  # Empty: named after the release.
  name: ""
  annotations: {}

image:
  # Where you have pushed the image; see docs/operations.md.
  repository: localhost/ingress-controller
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# One replica works, and all serve the webhooks. Those fail closed, so a second one keeps Revisions
# deployable while the first is away. More than one adds a PodDisruptionBudget.
replicas: 2

# Write nothing, and log each change as a diff instead.
dryRun: false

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
