apiVersion: v2
name: vc-syncer
description: VirtualCluster tenants on a shared cluster
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
dependencies:
  # Linked into charts/, so that the chart installs straight from a checkout.
  - name: mc-common
    version: 0.1.0
