# The CRDs of compute domains from the last release in which they had no revision.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: computedomains.resource.nvidia.com
spec:
  group: resource.nvidia.com
  names:
    kind: ComputeDomain
    plural: computedomains
    singular: computedomain
  scope: Namespaced
  versions:
  - name: v1beta1
    schema:
      openAPIV3Schema:
        description: A set of nodes whose GPUs share memory over NVLink for one workload.
        properties:
          spec:
            description: What is asked for. It cannot be changed.
            properties:
              channel:
                description: How pods claim an IMEX channel of the domain.
                properties:
                  allocationMode:
                    default: Single
                    description: Whether a claim gets one channel or all of them.
                    enum:
                    - All
                    - Single
                    type: string
                  resourceClaimTemplate:
                    description: The ResourceClaimTemplate that the controller creates for the workload's pods.
                    properties:
                      name:
                        description: Its name.
                        type: string
                    required:
                    - name
                    type: object
                required:
                - resourceClaimTemplate
                type: object
              numNodes:
                description: How many nodes are expected to join.
                type: integer
            required:
            - channel
            - numNodes
            type: object
            x-kubernetes-validations:
            - message: the spec of a ComputeDomain cannot be changed; create another
              rule: self == oldSelf
          status:
            description: What the DRA driver reports.
            properties:
              nodes:
                description: The nodes that have joined.
                items:
                  description: One node.
                  properties:
                    cliqueID:
                      description: Its NVLink partition.
                      type: string
                    index:
                      description: Its number in that partition, which gives it a stable DNS name.
                      type: integer
                    ipAddress:
                      description: The address of its IMEX daemon.
                      type: string
                    name:
                      description: The node's name.
                      type: string
                    status:
                      default: NotReady
                      description: Whether that daemon is ready.
                      enum:
                      - Ready
                      - NotReady
                      type: string
                  required:
                  - cliqueID
                  - ipAddress
                  - name
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              status:
                default: NotReady
                description: Whether the domain can be used.
                enum:
                - Ready
                - NotReady
                type: string
            required:
            - status
            type: object
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: computedomaincliques.resource.nvidia.com
spec:
  group: resource.nvidia.com
  names:
    kind: ComputeDomainClique
    plural: computedomaincliques
    singular: computedomainclique
  scope: Namespaced
  versions:
  - name: v1beta1
    schema:
      openAPIV3Schema:
        description: The nodes of a compute domain that are in one NVLink partition.
        properties:
          daemons:
            description: The nodes that have joined.
            items:
              description: One node.
              properties:
                cliqueID:
                  description: Its NVLink partition.
                  type: string
                index:
                  description: Its number in that partition, which gives it a stable DNS name.
                  type: integer
                ipAddress:
                  description: The address of its IMEX daemon.
                  type: string
                nodeName:
                  description: The node's name.
                  type: string
                status:
                  default: NotReady
                  description: Whether that daemon is ready.
                  enum:
                  - Ready
                  - NotReady
                  type: string
              required:
              - cliqueID
              - ipAddress
              - nodeName
              type: object
            type: array
            x-kubernetes-list-map-keys:
            - nodeName
            x-kubernetes-list-type: map
        type: object
    served: true
    storage: true
