# Generated from crates/api by `cargo xtask generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nvidiadrivers.nvidia.com
spec:
  group: nvidia.com
  names:
    kind: NVIDIADriver
    plural: nvidiadrivers
    shortNames:
    - nvd
    - nvdriver
    - nvdrivers
    singular: nvidiadriver
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.state
      name: Status
      type: string
    - jsonPath: .spec.default
      name: Default
      type: boolean
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: string
    - jsonPath: .status.nodes.desired
      name: Desired
      type: integer
    - jsonPath: .status.nodes.ready
      name: Ready
      type: integer
    - jsonPath: .status.nodes.updated
      name: Updated
      type: integer
    - jsonPath: .status.nodes.upgrading
      name: Upgrading
      type: integer
    - jsonPath: .status.nodes.waiting
      name: Waiting
      type: integer
    - jsonPath: .status.nodes.failed
      name: Failed
      type: integer
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: An NVIDIA driver, and the nodes that get it.
        properties:
          spec:
            description: A driver, and the nodes that get it.
            properties:
              annotations:
                additionalProperties:
                  type: string
                description: Annotations for the DaemonSets and their pods.
                type: object
              args:
                description: Arguments of the driver container, after `init`.
                items:
                  type: string
                type: array
              buildCache:
                description: Keeps the compiled modules, so that a node is out of service for less time.
                properties:
                  enabled:
                    description: >-
                      Builds the modules before a node is drained, and keeps them on it for reboots.
                      Off by default.
                    type: boolean
                  share:
                    description: >-
                      Has one node build for all of its pool that have its kernel, which then trust
                      it. Off by default.
                    type: boolean
                type: object
              certConfig:
                description: Certificates to trust.
                properties:
                  name:
                    description: Its name. Empty means none.
                    type: string
                type: object
              default:
                default: false
                description: Takes the GPU nodes that no other driver selects.
                type: boolean
              driverType:
                default: gpu
                description: The kind of driver.
                enum:
                - gpu
                - vgpu
                - vgpu-host-manager
                type: string
                x-kubernetes-validations:
                - message: >-
                    driverType is an immutable field. To change it, create another NVIDIADriver and
                    move the nodes to it.
                  rule: self == oldSelf
              env:
                description: Environment of the driver container.
                items:
                  properties:
                    name:
                      description: Its name.
                      type: string
                    value:
                      description: Its value.
                      type: string
                  required:
                  - name
                  type: object
                type: array
              gdrcopy:
                description: GDRCopy.
                properties:
                  args:
                    description: Arguments after `install`.
                    items:
                      type: string
                    type: array
                  enabled:
                    description: Whether it runs. Off by default.
                    type: boolean
                  env:
                    description: Its environment.
                    items:
                      properties:
                        name:
                          description: Its name.
                          type: string
                        value:
                          description: Its value.
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  image:
                    description: Name of its image.
                    pattern: "[a-zA-Z0-9\\-]+"
                    type: string
                  imagePullPolicy:
                    description: "`Always`, `Never` or `IfNotPresent` (the default)."
                    type: string
                  imagePullSecrets:
                    description: Names of pull secrets.
                    items:
                      type: string
                    type: array
                  repository:
                    description: Registry and path of its image.
                    type: string
                  version:
                    description: Tag or `sha256:` digest of its image.
                    type: string
                type: object
              gds:
                description: GPUDirect Storage.
                properties:
                  args:
                    description: Arguments after `install`.
                    items:
                      type: string
                    type: array
                  enabled:
                    description: Whether it runs. Off by default.
                    type: boolean
                  env:
                    description: Its environment.
                    items:
                      properties:
                        name:
                          description: Its name.
                          type: string
                        value:
                          description: Its value.
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  image:
                    description: Name of its image.
                    pattern: "[a-zA-Z0-9\\-]+"
                    type: string
                  imagePullPolicy:
                    description: "`Always`, `Never` or `IfNotPresent` (the default)."
                    type: string
                  imagePullSecrets:
                    description: Names of pull secrets.
                    items:
                      type: string
                    type: array
                  repository:
                    description: Registry and path of its image.
                    type: string
                  version:
                    description: Tag or `sha256:` digest of its image.
                    type: string
                type: object
              hostNetwork:
                description: Runs the pods in the host's network.
                type: boolean
              image:
                default: nvcr.io/nvidia/driver
                description: Name of the driver image, or its whole path when `repository` is unset.
                type: string
              imagePullPolicy:
                description: "`Always`, `Never` or `IfNotPresent` (the default)."
                type: string
              imagePullSecrets:
                description: Names of pull secrets.
                items:
                  type: string
                type: array
              kernelModuleConfig:
                description: Kernel module parameters.
                properties:
                  name:
                    description: Its name. Empty means none.
                    type: string
                type: object
              kernelModuleType:
                default: auto
                description: Which kernel modules to install.
                enum:
                - auto
                - open
                - proprietary
                type: string
              labels:
                additionalProperties:
                  type: string
                description: Labels for the DaemonSets and their pods.
                type: object
              licensingConfig:
                description: vGPU licensing.
                properties:
                  name:
                    description: "Deprecated: a ConfigMap with the same keys. `secretName` wins."
                    type: string
                  nlsEnabled:
                    description: Uses the NVIDIA License System. On when unset.
                    type: boolean
                  secretName:
                    description: A Secret with `gridd.conf` and, for NLS, `client_configuration_token.tok`.
                    type: string
                type: object
              livenessProbe:
                description: When set, the driver container restarts if `nvidia-smi` keeps failing.
                properties:
                  failureThreshold:
                    description: Failures in a row that count as failure.
                    format: int32
                    minimum: 1.0
                    type: integer
                  initialDelaySeconds:
                    description: Seconds before the first check.
                    format: int32
                    type: integer
                  periodSeconds:
                    description: Seconds between checks.
                    format: int32
                    minimum: 1.0
                    type: integer
                  successThreshold:
                    description: Passes in a row that count as success.
                    format: int32
                    minimum: 1.0
                    type: integer
                  timeoutSeconds:
                    description: Seconds that one check may take.
                    format: int32
                    minimum: 1.0
                    type: integer
                type: object
              manager:
                description: The init container.
                properties:
                  env:
                    description: Its environment.
                    items:
                      properties:
                        name:
                          description: Its name.
                          type: string
                        value:
                          description: Its value.
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  image:
                    description: >-
                      Name of its image. With no image, repository or version, the operator's
                      `DRIVER_MANAGER_IMAGE` is used.
                    pattern: "[a-zA-Z0-9\\-]+"
                    type: string
                  imagePullPolicy:
                    description: "`Always`, `Never` or `IfNotPresent` (the default)."
                    type: string
                  imagePullSecrets:
                    description: Names of pull secrets.
                    items:
                      type: string
                    type: array
                  repository:
                    description: Registry and path of its image.
                    type: string
                  version:
                    description: Tag or `sha256:` digest of its image.
                    type: string
                type: object
              nodeAffinity:
                description: Its required terms narrow the selection further.
                properties:
                  preferredDuringSchedulingIgnoredDuringExecution:
                    items:
                      properties:
                        preference:
                          properties:
                            matchExpressions:
                              items:
                                properties:
                                  key:
                                    type: string
                                  operator:
                                    type: string
                                  values:
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                              type: array
                            matchFields:
                              items:
                                properties:
                                  key:
                                    type: string
                                  operator:
                                    type: string
                                  values:
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                              type: array
                          type: object
                        weight:
                          format: int32
                          type: integer
                      required:
                      - preference
                      - weight
                      type: object
                    type: array
                  requiredDuringSchedulingIgnoredDuringExecution:
                    properties:
                      nodeSelectorTerms:
                        items:
                          properties:
                            matchExpressions:
                              items:
                                properties:
                                  key:
                                    type: string
                                  operator:
                                    type: string
                                  values:
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                              type: array
                            matchFields:
                              items:
                                properties:
                                  key:
                                    type: string
                                  operator:
                                    type: string
                                  values:
                                    items:
                                      type: string
                                    type: array
                                required:
                                - key
                                - operator
                                type: object
                              type: array
                          type: object
                        type: array
                    required:
                    - nodeSelectorTerms
                    type: object
                type: object
              nodeSelector:
                additionalProperties:
                  type: string
                description: Labels that a GPU node must have. Empty selects every GPU node.
                type: object
              osTag:
                description: >-
                  Replaces the image suffix that is derived from each node's OS, such as
                  `ubuntu24.04`.
                type: string
              podSecurityContext:
                description: Security context of the pods.
                properties:
                  appArmorProfile:
                    properties:
                      localhostProfile:
                        type: string
                      type:
                        type: string
                    required:
                    - type
                    type: object
                  fsGroup:
                    format: int64
                    type: integer
                  fsGroupChangePolicy:
                    type: string
                  runAsGroup:
                    format: int64
                    type: integer
                  runAsNonRoot:
                    type: boolean
                  runAsUser:
                    format: int64
                    type: integer
                  seLinuxChangePolicy:
                    type: string
                  seLinuxOptions:
                    properties:
                      level:
                        type: string
                      role:
                        type: string
                      type:
                        type: string
                      user:
                        type: string
                    type: object
                  seccompProfile:
                    properties:
                      localhostProfile:
                        type: string
                      type:
                        type: string
                    required:
                    - type
                    type: object
                  supplementalGroups:
                    items:
                      format: int64
                      type: integer
                    type: array
                  supplementalGroupsPolicy:
                    type: string
                  sysctls:
                    items:
                      properties:
                        name:
                          type: string
                        value:
                          type: string
                      required:
                      - name
                      - value
                      type: object
                    type: array
                  windowsOptions:
                    properties:
                      gmsaCredentialSpec:
                        type: string
                      gmsaCredentialSpecName:
                        type: string
                      hostProcess:
                        type: boolean
                      runAsUserName:
                        type: string
                    type: object
                type: object
              priorityClassName:
                description: Priority class of the pods. `system-node-critical` when unset.
                type: string
              rdma:
                description: GPUDirect RDMA.
                properties:
                  enabled:
                    description: Loads `nvidia-peermem`. Off by default.
                    type: boolean
                  useHostMofed:
                    description: The host, not a container, provides the MOFED drivers.
                    type: boolean
                type: object
              readinessProbe:
                description: When set, the driver pod is not ready while `nvidia-smi` fails.
                properties:
                  failureThreshold:
                    description: Failures in a row that count as failure.
                    format: int32
                    minimum: 1.0
                    type: integer
                  initialDelaySeconds:
                    description: Seconds before the first check.
                    format: int32
                    type: integer
                  periodSeconds:
                    description: Seconds between checks.
                    format: int32
                    minimum: 1.0
                    type: integer
                  successThreshold:
                    description: Passes in a row that count as success.
                    format: int32
                    minimum: 1.0
                    type: integer
                  timeoutSeconds:
                    description: Seconds that one check may take.
                    format: int32
                    minimum: 1.0
                    type: integer
                type: object
              repoConfig:
                description: Package repository files.
                properties:
                  name:
                    description: Its name. Empty means none.
                    type: string
                type: object
              repository:
                description: Registry and path of the driver image.
                type: string
              resources:
                description: Compute resources of every container.
                properties:
                  limits:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    description: The most that it may use.
                    type: object
                  requests:
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                    description: What is reserved for it.
                    type: object
                type: object
              secretEnv:
                description: A Secret whose keys become environment variables.
                type: string
              startupProbe:
                description: Timing of the check that the driver has loaded.
                properties:
                  failureThreshold:
                    description: Failures in a row that count as failure.
                    format: int32
                    minimum: 1.0
                    type: integer
                  initialDelaySeconds:
                    description: Seconds before the first check.
                    format: int32
                    type: integer
                  periodSeconds:
                    description: Seconds between checks.
                    format: int32
                    minimum: 1.0
                    type: integer
                  successThreshold:
                    description: Passes in a row that count as success.
                    format: int32
                    minimum: 1.0
                    type: integer
                  timeoutSeconds:
                    description: Seconds that one check may take.
                    format: int32
                    minimum: 1.0
                    type: integer
                type: object
              startupTaint:
                description: >-
                  The key of a taint that the operator removes from a node once its driver is
                  ready.
                type: string
              tolerations:
                description: Tolerations, besides the one for `nvidia.com/gpu`.
                items:
                  properties:
                    effect:
                      type: string
                    key:
                      type: string
                    operator:
                      type: string
                    tolerationSeconds:
                      format: int64
                      type: integer
                    value:
                      type: string
                  type: object
                type: array
              upgradePolicy:
                description: |-
                  How driver pods are replaced. When unset, a delegating ClusterPolicy's applies; without that, automatic
                  upgrades are on.
                properties:
                  autoUpgrade:
                    default: true
                    description: Whether the operator drains nodes and replaces outdated driver pods.
                    type: boolean
                  canary:
                    description: Nodes that go first.
                    properties:
                      manual:
                        description: After the soak, waits for `kubectl gpu-driver promote`.
                        type: boolean
                      nodeSelector:
                        additionalProperties:
                          type: string
                        description: Labels that they must have. A pool in which no node has them gets no canary.
                        type: object
                      nodes:
                        description: "How many: a number or a percentage, rounded up. At least one from each pool. 1 when unset."
                        x-kubernetes-int-or-string: true
                      soakSeconds:
                        description: Seconds for which they must stay healthy.
                        format: int64
                        minimum: 0.0
                        type: integer
                    type: object
                  drain:
                    description: A full drain, for when evicting the GPU pods fails.
                    properties:
                      deleteEmptyDir:
                        default: false
                        description: Also evicts pods with an emptyDir on disk, whose data is lost.
                        type: boolean
                      enable:
                        default: false
                        description: Whether to drain when evicting the GPU pods fails.
                        type: boolean
                      force:
                        default: false
                        description: Also evicts pods that would not come back, or that ask not to be disrupted.
                        type: boolean
                      podSelector:
                        description: A label selector that limits the drain. Empty means all pods.
                        type: string
                      timeoutSeconds:
                        default: 300
                        description: Seconds for all of them to go. 0 is unlimited.
                        format: int64
                        minimum: 0.0
                        type: integer
                    type: object
                  drainOnRestart:
                    description: |-
                      Whether a change that only restarts the pod evicts GPU pods first. On when unset, and always on for
                      a precompiled driver.
                    type: boolean
                  jobs:
                    description: >-
                      How the pods of one job are recognised, besides by the labels of well-known
                      controllers.
                    properties:
                      labels:
                        description: >-
                          More keys of pod labels. Pods of one namespace with the same value of one are a
                          job.
                        items:
                          type: string
                        type: array
                    type: object
                  maxFailedNodes:
                    description: >-
                      When set, failed nodes give up their parallel slot, and the rollout halts once
                      more than this many have failed.
                    format: int64
                    minimum: 0.0
                    type: integer
                  maxParallelUpgrades:
                    description: >-
                      How many nodes upgrade at once. 0 is unlimited. When unset, one node, job or
                      group goes at a time.
                    format: int64
                    minimum: 0.0
                    type: integer
                  maxUnavailable:
                    default: 25%
                    description: "How many nodes may be cordoned or not ready, for any cause: a number or a percentage, rounded up."
                    x-kubernetes-int-or-string: true
                  onFailure:
                    description: What a rollout does when the new driver fails.
                    enum:
                    - Halt
                    - Rollback
                    type: string
                  order:
                    description: The order in which queued nodes start.
                    enum:
                    - Name
                    - IdleFirst
                    - ByJob
                    type: string
                  paused:
                    description: >-
                      No new node starts. Nodes that have lost a pod finish, and the others are given
                      back.
                    type: boolean
                  podDeletion:
                    description: How GPU pods are evicted.
                    properties:
                      daemonSets:
                        description: >-
                          DaemonSets, as `namespace/name`, whose pods hold the driver and cannot be
                          paused. They are restarted for the unload.
                        items:
                          type: string
                        type: array
                      deleteEmptyDir:
                        default: false
                        description: Also evicts pods with an emptyDir on disk, whose data is lost.
                        type: boolean
                      force:
                        default: false
                        description: Also evicts pods that would not come back, or that ask not to be disrupted.
                        type: boolean
                      podSelector:
                        description: A label selector for pods that use a GPU without requesting one.
                        type: string
                      resources:
                        description: >-
                          More extended resources that make a pod a GPU pod, such as `example.com/vgpu`.
                          A final `*` matches any ending.
                        items:
                          type: string
                        type: array
                      timeoutSeconds:
                        default: 300
                        description: Seconds for all of them to go. 0 is unlimited.
                        format: int64
                        minimum: 0.0
                        type: integer
                      virtualMachines:
                        description: >-
                          Also evicts virtual machines that have a GPU. Otherwise their node waits until
                          they have ended.
                        type: boolean
                    type: object
                  prePull:
                    description: Pulls the new images on a node before cordoning it. On when unset.
                    type: boolean
                  repair:
                    description: When set, nodes with a sick GPU are repaired. Otherwise they are only reported.
                    properties:
                      enabled:
                        description: Whether it starts without being asked. On when unset.
                        type: boolean
                      maxAttempts:
                        description: >-
                          How many steps a node gets in a day, before it is left cordoned for a person. 3
                          when unset.
                        format: int64
                        minimum: 1.0
                        type: integer
                      maxUnhealthyNodes:
                        description: "No repair starts while more nodes than this are sick: a number or a percentage, rounded up. 20% when unset."
                        x-kubernetes-int-or-string: true
                    type: object
                  restartTimeoutSeconds:
                    description: >-
                      Seconds for the new driver pod to become ready, or for a reboot, reset or MIG
                      layout, before the node fails. 1800 when unset; 0 is unlimited.
                    format: int64
                    minimum: 0.0
                    type: integer
                  shareBudget:
                    description: Other tools that take nodes out of service, and take turns with this one.
                    properties:
                      kured:
                        description: >-
                          Whether to hold kured's lock while nodes are out, and to wait while kured holds
                          it. On when unset.
                        type: boolean
                      nodeMaintenance:
                        description: >-
                          Whether each node waits for a `NodeMaintenance` of NVIDIA's
                          maintenance-operator.
                        type: boolean
                      nodeMaintenanceNamespace:
                        description: Where those are made. `default` when unset, as for the Network Operator.
                        type: string
                    type: object
                  together:
                    description: Nodes that must run one driver version, such as those of an NVLink rack.
                    properties:
                      key:
                        description: >-
                          The node label whose value names the group. `nvidia.com/gpu.clique` when unset;
                          `""` turns groups off.
                        type: string
                    type: object
                  topology:
                    description: A budget for each rack, zone or other domain, besides the overall one.
                    properties:
                      key:
                        description: The node label that names the domain. Nodes without it form one domain.
                        type: string
                      maxUnavailable:
                        description: "How many nodes of a domain may be unavailable: a number or a percentage, rounded up. 1 when unset."
                        x-kubernetes-int-or-string: true
                    type: object
                  validation:
                    description: What must pass before a node is released.
                    properties:
                      gpuCount:
                        description: Whether the node must offer as many GPUs as before its upgrade. On when unset.
                        type: boolean
                      podSelector:
                        description: >-
                          A label selector for the pods that must become ready on the new driver.
                          `app=nvidia-operator-validator` when unset.
                        type: string
                      tests:
                        description: >-
                          Pods that run in turn on the cordoned node, with all its GPUs. Each must
                          succeed.
                        items:
                          properties:
                            args:
                              description: Its arguments.
                              items:
                                type: string
                              type: array
                            command:
                              description: Replaces the image's entry point.
                              items:
                                type: string
                              type: array
                            env:
                              description: Its environment.
                              items:
                                properties:
                                  name:
                                    description: Its name.
                                    type: string
                                  value:
                                    description: Its value.
                                    type: string
                                required:
                                - name
                                type: object
                              type: array
                            image:
                              description: >-
                                Its image, as a whole reference. It is pulled with the driver's pull secrets.
                                Required.
                              type: string
                            name:
                              description: "Its name: at most 30 lower-case letters, digits and dashes. Required."
                              type: string
                            resources:
                              description: Its compute resources. All the node's GPUs are added, unless these name some.
                              properties:
                                limits:
                                  additionalProperties:
                                    x-kubernetes-int-or-string: true
                                  description: The most that it may use.
                                  type: object
                                requests:
                                  additionalProperties:
                                    x-kubernetes-int-or-string: true
                                  description: What is reserved for it.
                                  type: object
                              type: object
                            timeoutSeconds:
                              description: >-
                                Seconds for it to start and end, before the node fails. 600 when unset; 0 is
                                unlimited.
                              format: int64
                              minimum: 0.0
                              type: integer
                          type: object
                        type: array
                      timeoutSeconds:
                        description: >-
                          Seconds for those pods to become ready and the GPUs to return, before the node
                          fails. 600 when unset; 0 is unlimited.
                        format: int64
                        minimum: 0.0
                        type: integer
                      unhealthyConditions:
                        description: "Node conditions that fail a node on the new driver: `TYPE=True`, `TYPE=False`, or a type alone, which means `False` if it ends in `Ready` or `Healthy`."
                        items:
                          type: string
                        type: array
                    type: object
                  waitForCompletion:
                    description: Jobs to wait for before anything is evicted.
                    properties:
                      podSelector:
                        description: A label selector for their pods. Empty means none.
                        type: string
                      timeoutSeconds:
                        default: 0
                        description: Seconds to wait for them. 0 is unlimited.
                        format: int64
                        minimum: 0.0
                        type: integer
                    type: object
                  waitForIdleSeconds:
                    description: "Unless `order` is `Name`: seconds for which a busy node is only tainted `PreferNoSchedule`, in the hope that it empties."
                    format: int64
                    minimum: 0.0
                    type: integer
                  whileUpgrading:
                    description: Labels and annotations that a node has from its cordon to its release.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Node annotations.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: Node labels.
                        type: object
                    type: object
                  windows:
                    description: When set, nodes start only inside one of these.
                    items:
                      properties:
                        days:
                          description: The days on which it opens, such as `Sat` or `Saturday`. Every day when unset.
                          items:
                            type: string
                          type: array
                        end:
                          description: When it closes, as `HH:MM`. A time that is not after `start` is on the next day.
                          type: string
                        start:
                          description: When it opens, as `HH:MM`.
                          type: string
                        timeZone:
                          description: An IANA time zone, such as `Europe/Berlin`. UTC when unset.
                          type: string
                      type: object
                    type: array
                type: object
              useOpenKernelModules:
                description: "Deprecated and not acted on: use `kernelModuleType`."
                type: boolean
              usePrecompiled:
                description: Uses images with modules built for each kernel. It cannot be changed.
                type: boolean
              version:
                description: The driver version, or a `sha256:` digest.
                type: string
              virtualTopologyConfig:
                description: The file `nvidia-topologyd.conf`.
                properties:
                  name:
                    description: Its name. Empty means none.
                    type: string
                type: object
            required:
            - default
            - driverType
            - image
            type: object
            x-kubernetes-validations:
            - message: default NVIDIADriver must not use nodeSelector
              rule: "!(has(self.default) && self.default) || !has(self.nodeSelector) || size(self.nodeSelector) == 0"
            - fieldPath: .usePrecompiled
              message: >-
                usePrecompiled is an immutable field. To change it, create another NVIDIADriver
                and move the nodes to it.
              rule: >-
                (has(self.usePrecompiled) && self.usePrecompiled) ==
                (has(oldSelf.usePrecompiled) && oldSelf.usePrecompiled)
          status:
            description: What the operator last saw and decided.
            properties:
              blockers:
                description: Up to 20 of the nodes that hold things up, the most pressing first.
                items:
                  properties:
                    component:
                      description: The component that is held up on it. Absent for the driver.
                      type: string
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
              components:
                description: >-
                  The components of a ClusterPolicy or a GPUCluster, in the order in which they
                  start on a node.
                items:
                  properties:
                    desired:
                      default: 0
                      description: Nodes that should run it.
                      format: int32
                      type: integer
                    message:
                      description: What is wrong with it, and which of its objects are left to someone else.
                      type: string
                    name:
                      default: ""
                      description: Its name, which for most is its key in the spec.
                      type: string
                    ready:
                      default: 0
                      description: Those of them with a ready pod.
                      format: int32
                      type: integer
                    state:
                      default: notReady
                      description: "`ready` or `notReady`."
                      enum:
                      - ignored
                      - ready
                      - notReady
                      - disabled
                      type: string
                    updated:
                      default: 0
                      description: Those of them whose pod has the settings of the spec.
                      format: int32
                      type: integer
                  type: object
                type: array
              conditions:
                description: "`Ready`, `Error`, `Progressing`, `ComponentsManaged` and `FieldsKept`; and, while true, `Reconciling` or `Stalled`."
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
              estimatedSecondsLeft:
                description: >-
                  How long the nodes that are left will take at the pace so far, besides any wait
                  for a window. Absent while one waits for a person.
                format: int64
                type: integer
              history:
                description: The last 10 rollouts, the present one first.
                items:
                  properties:
                    departed:
                      description: The part of the cost that is from nodes which have since left.
                      properties:
                        evictions:
                          default: 0
                          description: Pods that were evicted from them.
                          format: int64
                          type: integer
                        nodeSecondsEmptying:
                          description: The part of that until the nodes were empty.
                          format: int64
                          type: integer
                        nodeSecondsOutOfService:
                          default: 0
                          description: The time from cordon to release, summed over the nodes.
                          format: int64
                          type: integer
                        nodeSecondsStartingDriver:
                          description: The part from then until their new drivers were ready.
                          format: int64
                          type: integer
                        nodeSecondsValidating:
                          description: >-
                            The part from then until their components had started and their checks had
                            passed.
                          format: int64
                          type: integer
                        nodes:
                          default: 0
                          description: Nodes that have been through an upgrade.
                          format: int64
                          type: integer
                      type: object
                    evictions:
                      default: 0
                      description: Pods that were evicted from them.
                      format: int64
                      type: integer
                    finished:
                      description: >-
                        When it ended. For one that is rolled back or aborted, when the last node was
                        back.
                      format: date-time
                      type: string
                    from:
                      description: The version that it replaces on most nodes. Absent for a first install.
                      type: string
                    id:
                      default: ""
                      description: Its `status.rollout.id`.
                      type: string
                    nodeSecondsEmptying:
                      description: The part of that until the nodes were empty.
                      format: int64
                      type: integer
                    nodeSecondsOutOfService:
                      default: 0
                      description: The time from cordon to release, summed over the nodes.
                      format: int64
                      type: integer
                    nodeSecondsStartingDriver:
                      description: The part from then until their new drivers were ready.
                      format: int64
                      type: integer
                    nodeSecondsValidating:
                      description: >-
                        The part from then until their components had started and their checks had
                        passed.
                      format: int64
                      type: integer
                    nodes:
                      default: 0
                      description: Nodes that have been through an upgrade.
                      format: int64
                      type: integer
                    outcome:
                      default: UnderWay
                      description: What has become of it.
                      enum:
                      - UnderWay
                      - Halted
                      - Complete
                      - RolledBack
                      - Aborted
                      - Superseded
                      type: string
                    started:
                      description: When it began.
                      format: date-time
                      type: string
                    to:
                      default: ""
                      description: The version that the spec asked for.
                      type: string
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
                  abort:
                    description: The abort annotation, as it was understood.
                    properties:
                      rollout:
                        description: The one rollout that it applies to. A pause applies to all.
                        type: string
                      until:
                        description: When it ends.
                        format: date-time
                        type: string
                      value:
                        description: The annotation's value.
                        type: string
                    type: object
                  aborted:
                    description: A person has ended it.
                    type: boolean
                  canaries:
                    description: The nodes that go first.
                    items:
                      type: string
                    type: array
                  canariesPassed:
                    description: The rest of the fleet may follow the canaries.
                    type: boolean
                  defaults:
                    description: Which defaults apply to it. Absent on one that an earlier release began.
                    format: int64
                    type: integer
                  driver:
                    description: >-
                      The same, less the contents of its ConfigMaps and Secrets. New contents go on
                      with this rollout.
                    type: string
                  expedite:
                    description: The expedite annotation, as it was understood.
                    properties:
                      rollout:
                        description: The one rollout that it applies to. A pause applies to all.
                        type: string
                      until:
                        description: When it ends.
                        format: date-time
                        type: string
                      value:
                        description: The annotation's value.
                        type: string
                    type: object
                  id:
                    description: Identifies this attempt.
                    type: string
                  install:
                    description: The same, less the settings of the pod. An abort lasts until this changes.
                    type: string
                  lastReady:
                    description: |-
                      The driver to roll back to: the one that most healthy nodes ran when the rollout began, and this
                      one once it is complete.
                    properties:
                      image:
                        description: Its image, without the pool's suffix.
                        type: string
                      parameters:
                        description: The fingerprint of its module parameters.
                        type: string
                      pod:
                        description: What its pods are made from, as JSON.
                        type: string
                      revision:
                        description: Its fingerprint.
                        type: string
                    type: object
                  lost:
                    description: The nodes that were so lost.
                    items:
                      type: string
                    type: array
                  message:
                    description: Why it has halted or rolled back.
                    type: string
                  nextWindow:
                    description: When the next maintenance window opens, while none is open.
                    format: date-time
                    type: string
                  onTrial:
                    description: "Up to 10 nodes whose loss would count against the new driver: it has failed on them, or is not proven."
                    items:
                      properties:
                        name:
                          description: Its name.
                          type: string
                        uid:
                          description: Its UID.
                          type: string
                      type: object
                    type: array
                  pause:
                    description: The pause annotation, as it was understood.
                    properties:
                      rollout:
                        description: The one rollout that it applies to. A pause applies to all.
                        type: string
                      until:
                        description: When it ends.
                        format: date-time
                        type: string
                      value:
                        description: The annotation's value.
                        type: string
                    type: object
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
                  removal:
                    description: How far such an edit has come.
                    properties:
                      awaits:
                        description: The value of the promote annotation that it waits for, if it does.
                        type: string
                      canaries:
                        description: The nodes that go first.
                        items:
                          type: string
                        type: array
                      canariesPassed:
                        description: The rest may follow the canaries.
                        type: boolean
                      confirmed:
                        description: A person has agreed to leave the driver with no node.
                        type: boolean
                      id:
                        description: Identifies the edit.
                        type: string
                      soakingSince:
                        description: Since when they have all been without the driver.
                        format: date-time
                        type: string
                    type: object
                  retried:
                    description: The last value of the retry annotation that was acted on.
                    type: string
                  reverts:
                    description: The spec has returned to `lastReady`, so nodes go back at once.
                    type: boolean
                  revision:
                    description: The fingerprint of the driver pod that the spec asks for.
                    type: string
                  selector:
                    description: >-
                      The fingerprint of the node selector, as it was before any edit that is still
                      taking the driver off nodes.
                    type: string
                  soakingSince:
                    description: Since when all canaries have been healthy.
                    format: date-time
                    type: string
                  version:
                    description: The version that the spec asks for.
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
              unhealthyNodes:
                description: >-
                  Up to 20 of the nodes that have a sick GPU, each with the GPU, the cause and
                  the remedy.
                items:
                  properties:
                    component:
                      description: The component that is held up on it. Absent for the driver.
                      type: string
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
            required:
            - state
            type: object
        title: NvidiaDriver
        type: object
    served: true
    storage: true
    subresources:
      status: {}
