# Made by `cargo xtask generate` from the Rust types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: labelidentities.multicluster.crd.antrea.io
spec:
  group: multicluster.crd.antrea.io
  names:
    kind: LabelIdentity
    plural: labelidentities
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.label
      name: Label
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            description: The number that a set of labels has across the ClusterSet.
            properties:
              id:
                type: integer
              label:
                type: string
            type: object
        type: object
    served: true
    storage: true
