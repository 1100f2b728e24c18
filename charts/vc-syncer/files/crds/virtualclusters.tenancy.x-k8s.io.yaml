# Made by `cargo xtask generate` from the Rust types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: virtualclusters.tenancy.x-k8s.io
spec:
  group: tenancy.x-k8s.io
  names:
    kind: VirtualCluster
    plural: virtualclusters
    shortNames:
    - vc
    singular: virtualcluster
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.clusterNamespace
      name: ClusterNamespace
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A tenant's control plane.
        properties:
          spec:
            description: A tenant's control plane.
            properties:
              clusterDomain:
                description: The DNS domain of its Services, such as cluster.local.
                nullable: true
                type: string
              clusterVersionName:
                description: "For vc-manager: the ClusterVersion to build it from."
                nullable: true
                type: string
              opaqueMetaPrefixes:
                description: Labels and annotations that begin so are never copied.
                items:
                  type: string
                nullable: true
                type: array
              pkiExpireDays:
                description: "For vc-manager: how long its certificates last."
                format: int64
                nullable: true
                type: integer
              serviceCidr:
                description: "For vc-manager: the range of its Service IPs."
                nullable: true
                type: string
              transparentMetaPrefixes:
                description: Those that begin so are copied up from the super cluster.
                items:
                  type: string
                nullable: true
                type: array
            type: object
          status:
            nullable: true
            properties:
              clusterNamespace:
                description: |-
                  Its cluster key, and the namespace of its kubeconfig Secret. By default that is made of
                  its namespace, uid and name.
                nullable: true
                type: string
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      description: >-
                        Time is a wrapper around time.Time which supports correct marshaling to YAML
                        and JSON.  Wrappers are provided for many of the factory methods that the time
                        package offers.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      nullable: true
                      type: string
                    reason:
                      nullable: true
                      type: string
                    status:
                      type: string
                    type:
                      description: Set on the syncer's conditions, such as Ready. Those of vc-manager have none.
                      nullable: true
                      type: string
                  required:
                  - status
                  type: object
                nullable: true
                type: array
              message:
                nullable: true
                type: string
              phase:
                description: Running starts the syncing, and Error stops it.
                nullable: true
                type: string
              reason:
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: VirtualCluster
        type: object
    served: true
    storage: true
