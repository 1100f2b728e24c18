# Made by `cargo xtask generate` from the Rust types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustersets.multicluster.crd.antrea.io
spec:
  group: multicluster.crd.antrea.io
  names:
    kind: ClusterSet
    plural: clustersets
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterID
      name: Cluster ID
      type: string
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A leader cluster, and the members that exchange resources through one Namespace
          of it.
        properties:
          spec:
            description: Who this cluster is, and who leads.
            properties:
              clusterID:
                description: This cluster's ID.
                type: string
              leaders:
                description: The one leader.
                items:
                  description: The leader, and how a member reaches it.
                  properties:
                    clusterID:
                      description: Its ID.
                      type: string
                    secret:
                      description: A Secret beside the ClusterSet, with ca.crt and token.
                      type: string
                    server:
                      description: The URL of its API server.
                      type: string
                  type: object
                maxItems: 1
                minItems: 1
                type: array
              namespace:
                description: The leader's Namespace.
                type: string
            type: object
          status:
            description: >-
              On the leader, how the members are. On a member, how its connection to the
              leader is.
            properties:
              clusterStatuses:
                description: Each of those clusters.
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
              conditions:
                description: Whether all are Ready.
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
              observedGeneration:
                description: The generation that this speaks of.
                type: integer
              readyClusters:
                description: How many of them are Ready.
                minimum: 0.0
                type: integer
              totalClusters:
                description: How many clusters there are in clusterStatuses.
                minimum: 0.0
                type: integer
            type: object
        type: object
    served: true
    storage: false
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .spec.clusterID
      name: Cluster ID
      type: string
    - jsonPath: .status.conditions[0].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha2
    schema:
      openAPIV3Schema:
        description: >-
          A leader cluster, and the members that exchange resources through one Namespace
          of it.
        properties:
          spec:
            description: Who this cluster is, and who leads.
            properties:
              clusterID:
                description: This cluster's ID.
                type: string
              leaders:
                description: The one leader.
                items:
                  description: The leader, and how a member reaches it.
                  properties:
                    clusterID:
                      description: Its ID.
                      type: string
                    secret:
                      description: A Secret beside the ClusterSet, with ca.crt and token.
                      type: string
                    server:
                      description: The URL of its API server.
                      type: string
                  type: object
                maxItems: 1
                minItems: 1
                type: array
              namespace:
                description: The leader's Namespace.
                type: string
            type: object
          status:
            description: >-
              On the leader, how the members are. On a member, how its connection to the
              leader is.
            properties:
              clusterStatuses:
                description: Each of those clusters.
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
              conditions:
                description: Whether all are Ready.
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
              observedGeneration:
                description: The generation that this speaks of.
                type: integer
              readyClusters:
                description: How many of them are Ready.
                minimum: 0.0
                type: integer
              totalClusters:
                description: How many clusters there are in clusterStatuses.
                minimum: 0.0
                type: integer
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
