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
            description: The components that offer GPUs to pods through Dynamic Resource Allocation.
            properties:
              daemonsets:
                description: Settings of the components' pods.
                properties:
                  annotations:
                    additionalProperties:
                      type: string
                    description: Annotations for the DaemonSets and their pods.
                    type: object
                  labels:
                    additionalProperties:
                      type: string
                    description: Labels for the DaemonSets and their pods.
                    type: object
                  podSecurityContext:
                    description: Security context of the pods.
                    properties:
                      appArmorProfile:
                        properties:
                          localhostProfile:
                            type: string
                          type:
                            type: string
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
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
                        x-kubernetes-preserve-unknown-fields: true
                      seccompProfile:
                        properties:
                          localhostProfile:
                            type: string
                          type:
                            type: string
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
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
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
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
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  priorityClassName:
                    description: Priority class of the pods. `system-node-critical` when unset.
                    type: string
                  rollingUpdate:
                    description: The budget of a rolling update.
                    properties:
                      maxUnavailable:
                        description: "How many nodes may be unavailable: a number or a percentage. 1 when unset."
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  tolerations:
                    description: Tolerations, in place of the one for `nvidia.com/gpu`.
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
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  updateStrategy:
                    default: RollingUpdate
                    description: When pods of components and of the vGPU manager are replaced.
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              dcgm:
                description: DCGM as a service of its own. Without it, the exporter runs DCGM inside itself.
                properties:
                  args:
                    description: Arguments of its program.
                    items:
                      type: string
                    type: array
                  enabled:
                    description: Whether it runs. When unset, on in a ClusterPolicy and off in a GPUCluster.
                    type: boolean
                  env:
                    description: Environment of its program. A variable replaces a built-in one of the same name.
                    items:
                      properties:
                        name:
                          description: Its name.
                          type: string
                        value:
                          description: Its value.
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  hostNetwork:
                    description: Runs its pods in the host's network.
                    type: boolean
                  hostPort:
                    description: "Deprecated and not acted on: DCGM listens on port 5555 of its pod."
                    format: int32
                    type: integer
                  image:
                    description: Name of its image, or a whole reference.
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
                  resources:
                    description: Compute resources of its containers.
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
                    x-kubernetes-preserve-unknown-fields: true
                  version:
                    description: Tag or `sha256:` digest of its image.
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              dcgmExporter:
                description: The exporter of GPU metrics. Off without this section.
                properties:
                  annotations:
                    additionalProperties:
                      type: string
                    description: Annotations for its pods. Those in `daemonsets` win.
                    type: object
                  args:
                    description: Arguments of its program.
                    items:
                      type: string
                    type: array
                  config:
                    description: >-
                      A ConfigMap whose `dcgm-metrics.csv` lists the metrics. Pods are replaced when
                      its contents change.
                    properties:
                      name:
                        description: Its name. Empty means none.
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  enablePodLabels:
                    description: Adds the labels of the pod that uses a GPU to its metrics.
                    type: boolean
                  enablePodUID:
                    description: Adds the UID of the pod that uses a GPU to its metrics.
                    type: boolean
                  enabled:
                    description: Whether it runs. On when unset.
                    type: boolean
                  env:
                    description: Environment of its program. A variable replaces a built-in one of the same name.
                    items:
                      properties:
                        name:
                          description: Its name.
                          type: string
                        value:
                          description: Its value.
                          type: string
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                  hostNetwork:
                    description: Runs its pods in the host's network.
                    type: boolean
                  hostPID:
                    description: Lets it see the host's processes.
                    type: boolean
                  hpcJobMapping:
                    description: Adds the job of a workload manager, such as Slurm, to the metrics.
                    properties:
                      directory:
                        description: Their directory on the nodes. `/var/lib/dcgm-exporter/job-mapping` when unset.
                        type: string
                      enabled:
                        description: Whether the files are read. Off when unset.
                        type: boolean
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  image:
                    description: Name of its image, or a whole reference.
                    type: string
                  imagePullPolicy:
                    description: "`Always`, `Never` or `IfNotPresent` (the default)."
                    type: string
                  imagePullSecrets:
                    description: Names of pull secrets.
                    items:
                      type: string
                    type: array
                  podLabelAllowlistRegex:
                    description: Regular expressions for the pod labels to add. All are added when there is none.
                    items:
                      type: string
                    type: array
                  repository:
                    description: Registry and path of its image.
                    type: string
                  resources:
                    description: Compute resources of its containers.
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
                    x-kubernetes-preserve-unknown-fields: true
                  service:
                    description: Its Service.
                    properties:
                      internalTrafficPolicy:
                        description: "`Cluster` (the default), or `Local` to reach only the exporter on the caller's node."
                        type: string
                      type:
                        description: "`ClusterIP` (the default), `NodePort` or `LoadBalancer`."
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  serviceMonitor:
                    description: Its ServiceMonitor, for the Prometheus operator.
                    properties:
                      additionalLabels:
                        additionalProperties:
                          type: string
                        description: Labels for the ServiceMonitor.
                        type: object
                      enabled:
                        description: Creates the ServiceMonitor, if the cluster has that kind. Off when unset.
                        type: boolean
                      honorLabels:
                        description: Lets the exporter's labels win over Prometheus' own.
                        type: boolean
                      interval:
                        description: The time between scrapes, such as `15s`.
                        type: string
                      relabelings:
                        description: Rules that rewrite the labels of each target.
                        items:
                          properties:
                            action:
                              default: replace
                              description: What it does, such as `replace`, `keep` or `drop`.
                              type: string
                            modulus:
                              description: The divisor for `hashmod`.
                              format: int64
                              type: integer
                            regex:
                              description: What the joined value must match.
                              type: string
                            replacement:
                              description: The value that it writes.
                              type: string
                            separator:
                              description: What those values are joined with.
                              type: string
                            sourceLabels:
                              description: The labels whose values it reads.
                              items:
                                type: string
                              type: array
                            targetLabel:
                              description: The label that it writes.
                              type: string
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      scrapeTimeout:
                        description: The time that a scrape may take.
                        type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  version:
                    description: Tag or `sha256:` digest of its image.
                    type: string
                type: object
                x-kubernetes-preserve-unknown-fields: true
              draDriver:
                description: The DRA driver, which offers GPUs as ResourceSlices.
                properties:
                  computeDomains:
                    description: The part that joins GPUs of several nodes over NVLink.
                    properties:
                      controller:
                        description: Its controller.
                        properties:
                          env:
                            description: Its environment. A variable replaces a built-in one of the same name.
                            items:
                              properties:
                                name:
                                  description: Its name.
                                  type: string
                                value:
                                  description: Its value.
                                  type: string
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          resources:
                            description: Its compute resources.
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
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      enabled:
                        default: true
                        description: Whether it runs.
                        type: boolean
                      kubeletPlugin:
                        description: Its container on each node.
                        properties:
                          env:
                            description: Its environment. A variable replaces a built-in one of the same name.
                            items:
                              properties:
                                name:
                                  description: Its name.
                                  type: string
                                value:
                                  description: Its value.
                                  type: string
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          healthcheck:
                            description: The service through which the kubelet probes it.
                            properties:
                              enabled:
                                default: true
                                description: Whether it is served and probed.
                                type: boolean
                              port:
                                description: Its port. When unset, 51516 for GPUs and 51515 for compute domains.
                                format: int32
                                type: integer
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          resources:
                            description: Its compute resources.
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
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  enabled:
                    default: true
                    description: >-
                      Whether it runs. With it and all else off, the GPUCluster only turns
                      NVIDIADriver resources on.
                    type: boolean
                  featureGates:
                    additionalProperties:
                      type: boolean
                    description: Its feature gates, such as `MPSSupport`.
                    type: object
                  gpus:
                    description: The part that offers GPUs.
                    properties:
                      kubeletPlugin:
                        description: Its container on each node.
                        properties:
                          env:
                            description: Its environment. A variable replaces a built-in one of the same name.
                            items:
                              properties:
                                name:
                                  description: Its name.
                                  type: string
                                value:
                                  description: Its value.
                                  type: string
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                          healthcheck:
                            description: The service through which the kubelet probes it.
                            properties:
                              enabled:
                                default: true
                                description: Whether it is served and probed.
                                type: boolean
                              port:
                                description: Its port. When unset, 51516 for GPUs and 51515 for compute domains.
                                format: int32
                                type: integer
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          resources:
                            description: Its compute resources.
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
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  image:
                    description: Name of its image, or a whole reference.
                    type: string
                  imagePullPolicy:
                    description: "`Always`, `Never` or `IfNotPresent` (the default). It holds for the validator too."
                    type: string
                  imagePullSecrets:
                    description: Names of pull secrets. They hold for the validator too.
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
                x-kubernetes-preserve-unknown-fields: true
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
        title: GpuCluster
        type: object
        x-kubernetes-validations:
        - message: GPUCluster is a singleton, metadata.name must be 'gpu-cluster'
          rule: self.metadata.name == 'gpu-cluster'
    served: true
    storage: true
    subresources:
      status: {}
