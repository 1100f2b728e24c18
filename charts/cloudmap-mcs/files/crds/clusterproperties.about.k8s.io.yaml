# Made by `cargo xtask generate` from the Rust types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    api-approved.kubernetes.io: https://github.com/kubernetes/enhancements/pull/3084
  name: clusterproperties.about.k8s.io
spec:
  group: about.k8s.io
  names:
    kind: ClusterProperty
    plural: clusterproperties
    singular: clusterproperty
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.value
      name: Value
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A named fact about this cluster, such as its id.
        properties:
          spec:
            description: The fact itself.
            properties:
              value:
                description: The property's value.
                minLength: 1
                type: string
            required:
            - value
            type: object
        required:
        - spec
        title: ClusterProperty
        type: object
    served: true
    storage: false
  - additionalPrinterColumns:
    - jsonPath: .spec.value
      name: Value
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A named fact about this cluster, such as its id.
        properties:
          spec:
            description: The fact itself.
            properties:
              value:
                description: The property's value.
                minLength: 1
                type: string
            required:
            - value
            type: object
        required:
        - spec
        title: ClusterProperty
        type: object
    served: true
    storage: true
