# Made by `cargo xtask generate` from the Rust types.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: serviceimports.multicluster.x-k8s.io
spec:
  group: multicluster.x-k8s.io
  names:
    kind: ServiceImport
    plural: serviceimports
    shortNames:
    - svcim
    - svcimport
    singular: serviceimport
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .spec.ips
      name: IPs
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A service that one or more clusters of the clusterset export.
        properties:
          spec:
            description: How the imported service is reached.
            properties:
              internalTrafficPolicy:
                description: Cluster or Local, as on a Service.
                nullable: true
                type: string
              ipFamilies:
                description: IPv4, IPv6 or both.
                items:
                  type: string
                maxItems: 2
                type: array
              ips:
                description: The virtual IPs, one for each of ipFamilies. A headless service has none.
                items:
                  type: string
                maxItems: 2
                type: array
              ports:
                description: The ports that clients connect to.
                items:
                  description: One port of an imported service.
                  properties:
                    appProtocol:
                      description: The protocol spoken over the port, as on a Service.
                      nullable: true
                      type: string
                    name:
                      description: Matches the port of that name in the EndpointSlices. A sole port needs none.
                      type: string
                    port:
                      description: The port number.
                      format: int32
                      type: integer
                    protocol:
                      default: TCP
                      description: TCP, UDP or SCTP.
                      type: string
                  required:
                  - port
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              sessionAffinity:
                description: ClientIP or None, as on a Service.
                nullable: true
                type: string
              sessionAffinityConfig:
                description: The settings of ClientIP affinity.
                nullable: true
                properties:
                  clientIP:
                    description: clientIP contains the configurations of Client IP based session affinity.
                    properties:
                      timeoutSeconds:
                        description: >-
                          timeoutSeconds specifies the seconds of ClientIP type session sticky time. The
                          value must be >0 && <=86400(for 1 day) if ServiceAffinity == "ClientIP". Default
                          value is 10800(for 3 hours).
                        format: int32
                        type: integer
                    type: object
                type: object
              trafficDistribution:
                description: Which endpoints to prefer, as on a Service.
                nullable: true
                type: string
              type:
                description: Whether the service has virtual IPs or is headless.
                enum:
                - ClusterSetIP
                - Headless
                type: string
            required:
            - ports
            - type
            type: object
          status:
            description: Where the service comes from, and whether it works.
            nullable: true
            properties:
              clusters:
                description: The clusters that export the service.
                items:
                  description: One exporting cluster.
                  properties:
                    cluster:
                      description: The cluster's id.
                      type: string
                  required:
                  - cluster
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - cluster
                x-kubernetes-list-type: map
              conditions:
                description: Ready says whether the service can be used in this cluster.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              endpointSliceObjects:
                description: >-
                  Present if the import's endpoints are in EndpointSlices of this cluster, or
                  else Absent.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: ServiceImport
        type: object
    served: true
    storage: false
    subresources:
      status: {}
  - additionalPrinterColumns:
    - jsonPath: .spec.type
      name: Type
      type: string
    - jsonPath: .spec.ips
      name: IPs
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta1
    schema:
      openAPIV3Schema:
        description: A service that one or more clusters of the clusterset export.
        properties:
          spec:
            description: How the imported service is reached.
            properties:
              internalTrafficPolicy:
                description: Cluster or Local, as on a Service.
                nullable: true
                type: string
              ipFamilies:
                description: IPv4, IPv6 or both.
                items:
                  type: string
                maxItems: 2
                type: array
              ips:
                description: The virtual IPs, one for each of ipFamilies. A headless service has none.
                items:
                  type: string
                maxItems: 2
                type: array
              ports:
                description: The ports that clients connect to.
                items:
                  description: One port of an imported service.
                  properties:
                    appProtocol:
                      description: The protocol spoken over the port, as on a Service.
                      nullable: true
                      type: string
                    name:
                      description: Matches the port of that name in the EndpointSlices. A sole port needs none.
                      type: string
                    port:
                      description: The port number.
                      format: int32
                      type: integer
                    protocol:
                      default: TCP
                      description: TCP, UDP or SCTP.
                      type: string
                  required:
                  - port
                  type: object
                type: array
                x-kubernetes-list-type: atomic
              sessionAffinity:
                description: ClientIP or None, as on a Service.
                nullable: true
                type: string
              sessionAffinityConfig:
                description: The settings of ClientIP affinity.
                nullable: true
                properties:
                  clientIP:
                    description: clientIP contains the configurations of Client IP based session affinity.
                    properties:
                      timeoutSeconds:
                        description: >-
                          timeoutSeconds specifies the seconds of ClientIP type session sticky time. The
                          value must be >0 && <=86400(for 1 day) if ServiceAffinity == "ClientIP". Default
                          value is 10800(for 3 hours).
                        format: int32
                        type: integer
                    type: object
                type: object
              trafficDistribution:
                description: Which endpoints to prefer, as on a Service.
                nullable: true
                type: string
              type:
                description: Whether the service has virtual IPs or is headless.
                enum:
                - ClusterSetIP
                - Headless
                type: string
            required:
            - ports
            - type
            type: object
          status:
            description: Where the service comes from, and whether it works.
            nullable: true
            properties:
              clusters:
                description: The clusters that export the service.
                items:
                  description: One exporting cluster.
                  properties:
                    cluster:
                      description: The cluster's id.
                      type: string
                  required:
                  - cluster
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - cluster
                x-kubernetes-list-type: map
              conditions:
                description: Ready says whether the service can be used in this cluster.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              endpointSliceObjects:
                description: >-
                  Present if the import's endpoints are in EndpointSlices of this cluster, or
                  else Absent.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: ServiceImport
        type: object
    served: true
    storage: true
    subresources:
      status: {}
