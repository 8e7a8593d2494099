# The names are those of NVIDIA's gpu-operator chart, whose values files install unchanged.
# The notes printed after an install list the values that this chart does not read.

operator:
  # No image is published: build one, push it and name it here. It holds the driver manager too.
  repository: ""
  image: gpu-driver-operator
  # A tag or a sha256: digest. Empty is the chart's appVersion.
  version: ""
  imagePullPolicy: IfNotPresent
  # Names of Secrets. Driver pods get them too, for the driver manager.
  imagePullSecrets: []
  # More than one adds standbys and a PodDisruptionBudget.
  replicas: 1
  env: []
  labels: {}
  annotations: {}
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - key: node-role.kubernetes.io/control-plane
      operator: Exists
      effect: NoSchedule
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 1
          preference:
            matchExpressions:
              - key: node-role.kubernetes.io/control-plane
                operator: Exists
  # The request holds 1,000 nodes with 30,000 other pods, and the limit 5,000 with 150,000: see docs/performance.md.
  resources:
    requests:
      cpu: 50m
      memory: 48Mi
    limits:
      memory: 256Mi
  logging:
    # debug, info, error or a positive number.
    level: info
    timeEncoding: epoch
    # Plain text at debug level, in place of the two settings above.
    develMode: false
  # On OpenShift, build the ClusterPolicy's own driver with the Driver Toolkit.
  use_ocp_driver_toolkit: false
  # Apply the CRDs before each install and upgrade, since `helm upgrade` never does. Where other versions of
  # them exist, such as NVIDIA's, install with --skip-crds: Helm 4 stops at the conflict, and this does not.
  upgradeCRD: true
  # Delete the CRDs on uninstall, and so every resource of their kinds and every driver pod.
  cleanupCRD: false
  # On uninstall, leave the node labels that NVIDIA's operator uses too.
  keepSharedLabels: false
  metrics:
    # This and prometheusRule need the Prometheus Operator's CRDs.
    serviceMonitor:
      enabled: false
      interval: 30s
      honorLabels: false
      additionalLabels: {}
      relabelings: []
    prometheusRule:
      enabled: false
      additionalLabels: {}
    # A ConfigMap for Grafana's dashboard sidecar.
    dashboard:
      enabled: false
      labels:
        grafana_dashboard: "1"

# The operator acts once a ClusterPolicy or a GPUCluster exists. They may coexist.
clusterPolicy:
  deployCR: true
gpuCluster:
  deployCR: false
# Leave the ClusterPolicy, GPUCluster and NVIDIADriver, and so the drivers, in place on uninstall.
keepResources: false

driver:
  enabled: true
  nvidiaDriverCRD:
    # True: NVIDIADriver resources describe the drivers. False: the ClusterPolicy does.
    enabled: true
    # Create the NVIDIADriver "default" from these values.
    deployDefaultCR: true
    driverType: gpu
    # Empty takes every GPU node that no other NVIDIADriver selects.
    nodeSelector: {}
  repository: nvcr.io/nvidia
  image: driver
  # A version, a branch such as 580, or a sha256: digest.
  version: "595.91.07"
  # Replaces the image suffix that is derived from each node's OS, such as ubuntu24.04.
  osTag: ""
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  kernelModuleType: auto
  usePrecompiled: false
  # The key of a taint that is removed from a node once its driver is ready.
  startupTaint: ""
  startupProbe:
    initialDelaySeconds: 60
    periodSeconds: 10
    timeoutSeconds: 60
    failureThreshold: 120
  livenessProbe: {}
  readinessProbe: {}
  rdma:
    enabled: false
    useHostMofed: false
  args: []
  env: []
  resources: {}
  hostNetwork: false
  # Names of Secrets and ConfigMaps in the release's namespace.
  secretEnv: ""
  repoConfig:
    configMapName: ""
  certConfig:
    name: ""
  kernelModuleConfig:
    name: ""
  virtualTopology:
    config: ""
  licensingConfig:
    secretName: ""
    configMapName: ""
    nlsEnabled: true
  manager:
    # Empty is the operator's image. Changing it restarts no driver.
    repository: ""
    image: ""
    version: ""
    imagePullPolicy: IfNotPresent
    imagePullSecrets: []
    env: []
  # A timeout of 0 is unlimited.
  upgradePolicy:
    autoUpgrade: true
    # 0 is unlimited.
    maxParallelUpgrades: 1
    maxUnavailable: 25%
    waitForCompletion:
      timeoutSeconds: 0
      podSelector: ""
    # The resources call this podDeletion. It also takes:
    #   podSelector: app=notebook                 # GPU pods that request no GPU
    #   resources: [example.com/vgpu]             # more resources that stand for a GPU
    #   daemonSets: [kube-system/device-plugin]   # they hold the driver, and are restarted for an unload
    gpuPodDeletion:
      force: false
      timeoutSeconds: 300
      deleteEmptyDir: false
    drain:
      enable: false
      force: false
      podSelector: ""
      timeoutSeconds: 300
      deleteEmptyDir: false
    # NVIDIA's CRDs lack the fields below, so they are written only when set.
    # restartTimeoutSeconds: 1800
    # validation: {podSelector: app=nvidia-operator-validator, timeoutSeconds: 600}
    # paused: true
    # windows: [{days: [Sat, Sun], start: "22:00", end: "06:00", timeZone: Europe/Berlin}]
    # canary: {nodes: 1, soakSeconds: 600, manual: false}
    # maxFailedNodes: 2
    # onFailure: Rollback
    # prePull: true
    # order: IdleFirst
    # waitForIdleSeconds: 3600
    # topology: {key: topology.kubernetes.io/zone, maxUnavailable: 1}
    # drainOnRestart: false

# Metadata and scheduling of the driver pods.
daemonsets:
  labels: {}
  annotations: {}
  priorityClassName: system-node-critical
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
  podSecurityContext: {}

gds:
  enabled: false
  repository: nvcr.io/nvidia/cloud-native
  image: nvidia-fs
  version: "2.29.4"
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []

gdrcopy:
  enabled: false
  repository: nvcr.io/nvidia/cloud-native
  image: gdrdrv
  version: v2.6
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []

# The rest goes to the ClusterPolicy; hostPaths also to the GPUCluster.
sandboxWorkloads:
  enabled: false
  defaultWorkload: container
  mode: kubevirt

vgpuManager:
  enabled: false
  repository: ""
  image: vgpu-manager
  version: ""
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []
  resources: {}
  hostNetwork: false
  kernelModuleConfig:
    name: ""
  # Its image is driver.manager's.
  driverManager:
    imagePullPolicy: IfNotPresent
    env: []

hostPaths:
  rootFS: /

# Label the namespace so that Pod Security Admission allows the privileged driver pods. Needs a ClusterPolicy.
psa:
  enabled: false

# GKE refuses system-node-critical pods in a namespace without a quota for them. This one limits nothing.
resourceQuota:
  enabled: true

platform:
  # Adds SecurityContextConstraints for the operator, and lets OpenShift choose its user id.
  openshift: false

# More manifests, as objects or strings. They are templated.
extraObjects: []
