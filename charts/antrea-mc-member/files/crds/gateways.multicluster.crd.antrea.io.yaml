# Made by `cargo xtask generate` from the Rust types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gateways.multicluster.crd.antrea.io
spec:
  group: multicluster.crd.antrea.io
  names:
    kind: Gateway
    plural: gateways
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .gatewayIP
      name: Gateway IP
      type: string
    - jsonPath: .internalIP
      name: Internal IP
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The Node at which a member's tunnels end. It has that Node's name.
        properties:
          gatewayIP:
            description: The address that other members reach it at.
            type: string
          internalIP:
            description: The one that its own cluster does.
            type: string
          serviceCIDR:
            description: The range of the cluster's ClusterIPs.
            type: string
          wireGuard:
            description: Set where the tunnels are encrypted.
            properties:
              publicKey:
                description: The Antrea agent writes it.
                type: string
            type: object
        type: object
    served: true
    storage: true
