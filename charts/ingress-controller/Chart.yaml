apiVersion: v2
name: ingress-controller
description: Knative Ingress and ClusterIngress to Istio or the Gateway API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
dependencies:
  # Linked into charts/, so that the chart installs straight from a checkout.
  - name: mc-common
    version: 0.1.0
