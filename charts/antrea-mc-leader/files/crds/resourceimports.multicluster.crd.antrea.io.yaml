# Made by `cargo xtask generate` from the Rust types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: resourceimports.multicluster.crd.antrea.io
spec:
  group: multicluster.crd.antrea.io
  names:
    kind: ResourceImport
    plural: resourceimports
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.kind
      name: Kind
      type: string
    - jsonPath: .spec.namespace
      name: Namespace
      type: string
    - jsonPath: .spec.name
      name: Name
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            description: What the leader has made of the exports of one thing.
            properties:
              clusterID:
                items:
                  type: string
                type: array
              clusterinfo:
                description: How to reach a member's Services and Pods.
                properties:
                  clusterID:
                    description: Its ID.
                    type: string
                  gatewayInfos:
                    description: Antrea uses the first.
                    items:
                      description: A tunnel's end.
                      properties:
                        gatewayIP:
                          description: The address that other members reach it at.
                          type: string
                      type: object
                    type: array
                  podCIDRs:
                    description: The ranges of its Pods.
                    items:
                      type: string
                    type: array
                  serviceCIDR:
                    description: The range of its ClusterIPs.
                    type: string
                  wireGuard:
                    description: Set where the tunnels are encrypted.
                    properties:
                      publicKey:
                        description: The Antrea agent writes it.
                        type: string
                    type: object
                type: object
              clusternetworkpolicy:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              endpoints:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              externalEntity:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              kind:
                description: Says which of the payloads it has.
                type: string
              labelIdentity:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              name:
                type: string
              namespace:
                type: string
              raw:
                type: object
                x-kubernetes-preserve-unknown-fields: true
              serviceImport:
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
          status:
            properties:
              clusterStatuses:
                items:
                  description: The conditions of one cluster.
                  properties:
                    clusterID:
                      description: Its ID.
                      type: string
                    conditions:
                      description: What holds of it.
                      items:
                        description: One thing that holds of an object, or does not.
                        properties:
                          lastTransitionTime:
                            description: When the status last changed.
                            type: string
                          message:
                            description: Why, for people.
                            type: string
                          reason:
                            description: Why, in one word.
                            type: string
                          status:
                            description: True, False or Unknown.
                            type: string
                          type:
                            description: What it is about.
                            type: string
                        type: object
                      type: array
                  type: object
                type: array
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
