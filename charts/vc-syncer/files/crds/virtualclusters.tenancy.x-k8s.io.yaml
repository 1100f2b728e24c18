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
    - jsonPath: .status.version
      name: Version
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
              controlPlane:
                description: >-
                  Has the syncer run its control plane, in the namespace that has this object's
                  name.
                nullable: true
                properties:
                  apiServerArgs:
                    description: More flags for kube-apiserver.
                    items:
                      type: string
                    nullable: true
                    type: array
                  etcdVersion:
                    description: The tag of etcd's image, likewise.
                    nullable: true
                    type: string
                  expose:
                    description: How its API server is reached from outside the super cluster.
                    enum:
                    - PortForward
                    - NodePort
                    - LoadBalancer
                    - null
                    nullable: true
                    type: string
                  paused:
                    description: Stops the control plane and all of the tenant's pods, and keeps their data.
                    nullable: true
                    type: boolean
                  serviceAnnotations:
                    additionalProperties:
                      type: string
                    description: >-
                      For the Service of its API server, such as those that make a load balancer
                      internal.
                    nullable: true
                    type: object
                  storage:
                    description: The size of etcd's claim, such as 4Gi.
                    nullable: true
                    type: string
                  storageClassName:
                    description: The class of etcd's claim.
                    nullable: true
                    type: string
                  version:
                    description: >-
                      The version of Kubernetes, such as v1.34.3. Without one it stays on the version
                      that it has.
                    nullable: true
                    type: string
                type: object
              opaqueMetaPrefixes:
                description: Labels and annotations that begin so are never copied.
                items:
                  type: string
                nullable: true
                type: array
              pkiExpireDays:
                description: For how many days the certificates of its control plane are issued.
                format: int64
                nullable: true
                type: integer
              serviceCidr:
                description: >-
                  The range of its Service IPs. With controlPlane, the default is the super
                  cluster's.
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
              version:
                description: With spec.controlPlane, the version of Kubernetes that it has last run.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: VirtualCluster
        type: object
    served: true
    storage: true
