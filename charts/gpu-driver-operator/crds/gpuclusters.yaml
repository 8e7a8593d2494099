# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuclusters.nvidia.com
spec:
  group: nvidia.com
  names:
    kind: GPUCluster
    plural: gpuclusters
    shortNames:
    - gc
    singular: gpucluster
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: Status
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          Configuration of a cluster that offers GPUs through DRA. It turns NVIDIADriver
          resources on.
        properties:
          spec:
            description: >-
              The parts of a GPUCluster that bear on drivers. All others are kept and not
              acted on.
            properties:
              hostPaths:
                description: Where things are on the nodes.
                properties:
                  driverInstallDir:
                    description: >-
                      Where other components look for the driver. Driver pods always use
                      `/run/nvidia/driver`.
                    type: string
                  kubeletRootDir:
                    default: /var/lib/kubelet
                    description: The kubelet's directory, for other components.
                    type: string
                  rootFS:
                    description: The host's root directory. Empty means `/`.
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
            type: object
            x-kubernetes-preserve-unknown-fields: true
          status:
            description: What the operator last saw and decided.
            properties:
              blockers:
                description: Up to 20 of the nodes that hold things up, the most pressing first.
                items:
                  properties:
                    message:
                      default: ""
                      description: The details.
                      type: string
                    node:
                      default: ""
                      description: Its name.
                      type: string
                    reason:
                      default: ""
                      description: What it waits for, in one word.
                      type: string
                    since:
                      description: Since when.
                      format: date-time
                      type: string
                  type: object
                type: array
              conditions:
                description: "`Ready`, `Error` and `Progressing`."
                items:
                  properties:
                    lastTransitionTime:
                      format: date-time
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              namespace:
                description: The operator's namespace.
                type: string
              nodes:
                description: How many nodes are where.
                properties:
                  desired:
                    default: 0
                    description: Nodes that should run this driver.
                    format: int32
                    type: integer
                  failed:
                    default: 0
                    description: Nodes whose upgrade has failed.
                    format: int32
                    type: integer
                  ready:
                    default: 0
                    description: Those of them with a ready pod of this driver, of any version.
                    format: int32
                    type: integer
                  updated:
                    default: 0
                    description: Those of them whose pod matches the spec.
                    format: int32
                    type: integer
                  upgrading:
                    default: 0
                    description: Nodes that have been admitted to an upgrade and have not failed.
                    format: int32
                    type: integer
                  waiting:
                    default: 0
                    description: Nodes that need an upgrade and have not started it.
                    format: int32
                    type: integer
                type: object
              notActedOn:
                description: What the spec asks for that this operator does not do.
                items:
                  type: string
                type: array
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                type: integer
              pools:
                description: The DaemonSets, one for each pool of nodes.
                items:
                  properties:
                    image:
                      default: ""
                      description: The driver image.
                      type: string
                    name:
                      default: ""
                      description: The name of its DaemonSet.
                      type: string
                    nodes:
                      default: 0
                      description: How many nodes should run it.
                      format: int32
                      type: integer
                  type: object
                type: array
              rollout:
                description: The current rollout.
                properties:
                  canaries:
                    description: The nodes that go first.
                    items:
                      type: string
                    type: array
                  canariesPassed:
                    description: The rest of the fleet may follow the canaries.
                    type: boolean
                  id:
                    description: Identifies this attempt.
                    type: string
                  lastReady:
                    description: |-
                      The driver to roll back to: the one that most healthy nodes ran when the rollout began, and this
                      one once it is complete.
                    properties:
                      image:
                        description: Its image, without the pool's suffix.
                        type: string
                      pod:
                        description: What its pods are made from, as JSON.
                        type: string
                      revision:
                        description: Its fingerprint.
                        type: string
                    type: object
                  message:
                    description: Why it has halted or rolled back.
                    type: string
                  nextWindow:
                    description: When the next maintenance window opens, while none is open.
                    format: date-time
                    type: string
                  phase:
                    description: How far a rollout has come.
                    enum:
                    - Canary
                    - Soaking
                    - AwaitingPromotion
                    - Progressing
                    - Halted
                    - RolledBack
                    - Complete
                    type: string
                  platform:
                    additionalProperties:
                      type: string
                    description: >-
                      Fingerprints of what the pods take from OpenShift. A change to one starts a new
                      rollout.
                    type: object
                  retried:
                    description: The last value of the retry annotation that was acted on.
                    type: string
                  revision:
                    description: The fingerprint of the driver pod that the spec asks for.
                    type: string
                  soakingSince:
                    description: Since when all canaries have been healthy.
                    format: date-time
                    type: string
                type: object
              state:
                description: The summary.
                enum:
                - ignored
                - ready
                - notReady
                - disabled
                type: string
            required:
            - state
            type: object
        title: GpuCluster
        type: object
        x-kubernetes-validations:
        - message: GPUCluster is a singleton, metadata.name must be 'gpu-cluster'
          rule: self.metadata.name == 'gpu-cluster'
    served: true
    storage: true
    subresources:
      status: {}
