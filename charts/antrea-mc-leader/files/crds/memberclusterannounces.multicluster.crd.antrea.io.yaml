# Made by `cargo xtask generate` from the Rust types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: memberclusterannounces.multicluster.crd.antrea.io
spec:
  group: multicluster.crd.antrea.io
  names:
    kind: MemberClusterAnnounce
    plural: memberclusterannounces
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .clusterID
      name: Cluster ID
      type: string
    - jsonPath: .clusterSetID
      name: ClusterSet ID
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A member's sign of life.
        properties:
          clusterID:
            description: The member's ID.
            type: string
          clusterSetID:
            description: The ClusterSet's name.
            type: string
          leaderClusterID:
            description: The leader's ID.
            type: string
        type: object
    served: true
    storage: true
