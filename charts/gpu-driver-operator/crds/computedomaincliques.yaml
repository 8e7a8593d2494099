# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    nvidia.com/gpu-driver.crd-revision: "2"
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
