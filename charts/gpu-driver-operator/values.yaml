# The names are those of NVIDIA's gpu-operator chart, whose values files install unchanged.
# The notes printed after an install list the values that this chart does not read.

operator:
  # No image is published: build one, push it and name it here. It holds the driver manager and the validator too.
  repository: ""
  image: gpu-driver-operator
  # A tag or a sha256: digest. Empty is the chart's appVersion.
  version: ""
  imagePullPolicy: IfNotPresent
  # Names of Secrets. Driver and component pods get them too, since they also run this image.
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
  # The RuntimeClass through which the components get the GPUs.
  runtimeClass: nvidia
  # On OpenShift, build the ClusterPolicy's own driver with the Driver Toolkit.
  use_ocp_driver_toolkit: false
  # Apply the CRDs before each install and upgrade, since `helm upgrade` never does. Where other versions of
  # them exist, such as NVIDIA's, install with --skip-crds: Helm 4 stops at the conflict, and this does not.
  upgradeCRD: true
  # Delete the CRDs on uninstall, and so every resource of their kinds and every driver pod.
  cleanupCRD: false
  # On uninstall, leave the node labels that NVIDIA's operator and the components use. keepResources does too.
  keepSharedLabels: false
  # Only log what taking over from NVIDIA's operator would do: no lease, no right to write, no hook. See docs/migrating.md.
  observe: false
  # The names that kured's DaemonSet may have. The operator may patch DaemonSets of these names, to hold kured's lock.
  kuredDaemonSets: [kured]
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

# The operator acts once one of these exists. A ClusterPolicy offers GPUs through the device plugin, a GPUCluster
# through DRA. With both, the nodes of NVIDIADrivers get DRA, and those of the ClusterPolicy's own driver the plugin.
clusterPolicy:
  deployCR: true
gpuCluster:
  deployCR: false
# Unset, a new ClusterPolicy or GPUCluster gets its components, and one that has had only drivers goes on without.
# true deploys them in either case. false creates, changes and removes none.
# deployComponents: true
# Leave the ClusterPolicy, GPUCluster and NVIDIADriver, and so the drivers and components, in place on uninstall.
keepResources: false
uninstall:
  # While GPU pods run on a driver that would be removed. Refuse changes nothing. Drain empties the nodes first, under
  # the driver's upgradePolicy. Ignore takes the drivers from under them.
  gpuPods: Refuse
  # Unset, the pre-delete hook is left out of `helm template`, whose output would run it at once if it were applied.
  # true renders it there too, for a tool that runs it only on removal. false never renders it.
  # hook: true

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
    # Takes the place of the section daemonsets for this resource, key by key.
    # daemonsets: {priorityClassName: ""}
  repository: nvcr.io/nvidia
  image: driver
  # A version, a branch such as 580, or a sha256: digest. Empty keeps the version that runs, and gives a
  # first install the one in default-versions.yaml.
  version: ""
  # Replaces the image suffix that is derived from each node's OS, such as ubuntu24.04.
  osTag: ""
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  kernelModuleType: auto
  usePrecompiled: false
  # The key of a taint that is removed from a new node once it has passed validation.
  startupTaint: ""
  buildCache:
    # Build the modules before a node is drained, and keep them on it for reboots. It has not run on a real GPU yet.
    enabled: false
    # Have one node build for all of its pool that have its kernel. They then trust it: see SECURITY.md.
    share: false
  # With these timings the probe runs every second from the first, for the same 21 minutes. Any others are kept.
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
    # Empty is the operator's image; NVIDIA's is used if you name its version. Changing it restarts no driver.
    repository: ""
    image: ""
    version: ""
    imagePullPolicy: IfNotPresent
    imagePullSecrets: []
    env: []
  # A timeout of 0 is unlimited.
  upgradePolicy:
    autoUpgrade: true
    # A number of nodes; 0 is unlimited. Unset, one node, job or group goes at a time.
    # maxParallelUpgrades: 4
    maxUnavailable: 25%
    waitForCompletion:
      timeoutSeconds: 0
      podSelector: ""
    # The resources call this podDeletion. It also takes:
    #   podSelector: app=notebook                 # GPU pods that request no GPU
    #   resources: [example.com/vgpu]             # more resources that stand for a GPU
    #   daemonSets: [kube-system/device-plugin]   # they hold the driver, and are restarted for an unload
    #   virtualMachines: true                     # evict them, and do not wait for them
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
    # validation:
    #   podSelector: app=nvidia-operator-validator
    #   timeoutSeconds: 600
    #   gpuCount: true
    #   tests: [{name: burn-in, image: registry.example/burn-in:1.0, timeoutSeconds: 900}]
    #   unhealthyConditions: [GpuXidError]
    # whileUpgrading: {labels: {example.com/maintenance: "true"}, annotations: {}}
    # paused: true
    # windows: [{days: [Sat, Sun], start: "22:00", end: "06:00", timeZone: Europe/Berlin}]
    # canary: {nodes: 1, nodeSelector: {example.com/canary: "true"}, soakSeconds: 600, manual: false}
    # maxFailedNodes: 2
    # onFailure: Halt
    # prePull: false
    # order: ByJob
    # jobs: {labels: [example.com/experiment]}
    # together: {key: ""}
    # waitForIdleSeconds: 3600
    # topology: {key: topology.kubernetes.io/zone, maxUnavailable: 1}
    # drainOnRestart: false
    # repair: {enabled: true, maxAttempts: 3, maxUnhealthyNodes: 20%}
    # shareBudget: {kured: true, nodeMaintenance: false, nodeMaintenanceNamespace: default}

# Metadata and scheduling of the driver and component pods.
daemonsets:
  labels: {}
  annotations: {}
  priorityClassName: system-node-critical
  tolerations:
    - key: nvidia.com/gpu
      operator: Exists
      effect: NoSchedule
  podSecurityContext: {}
  # How components are replaced: RollingUpdate or OnDelete. Drivers follow driver.upgradePolicy.
  updateStrategy: RollingUpdate
  rollingUpdate:
    maxUnavailable: "1"

gds:
  enabled: false
  repository: nvcr.io/nvidia/cloud-native
  image: nvidia-fs
  version: ""
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []

gdrcopy:
  enabled: false
  repository: nvcr.io/nvidia/cloud-native
  image: gdrdrv
  version: ""
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []

# The components of a ClusterPolicy, and dcgm and dcgmExporter also of a GPUCluster. Each section takes every field
# that docs/api.md lists for it. A value of the wrong type gives way to the default, and the notes list it.
cdi:
  enabled: true
  # Hand GPUs to the components through NRI, with no RuntimeClass and no change to the runtime's configuration.
  nriPluginEnabled: false

mig:
  # none, single or mixed.
  strategy: single

toolkit:
  enabled: true
  repository: nvcr.io/nvidia/k8s
  image: container-toolkit
  version: v1.20.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  # The paths of containerd, CRI-O, k3s, RKE2 and k0s are known. Others go here, as in CONTAINERD_SOCKET.
  env: []
  resources: {}
  hostNetwork: false
  installDir: /usr/local/nvidia

devicePlugin:
  enabled: true
  repository: nvcr.io/nvidia
  image: k8s-device-plugin
  version: v0.20.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []
  resources: {}
  hostNetwork: false
  # A ConfigMap of plugin configurations, for time-slicing or MPS.
  config:
    name: ""
    # The key for nodes without the label nvidia.com/device-plugin.config.
    default: ""
    # Make the ConfigMap from data, which maps each key to its text.
    create: false
    data: {}
  mps:
    root: /run/nvidia/mps

# GPU Feature Discovery.
gfd:
  enabled: true
  repository: nvcr.io/nvidia
  image: k8s-device-plugin
  version: v0.20.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []
  resources: {}
  hostNetwork: false

# Without it, the exporter runs DCGM in its own process.
dcgm:
  enabled: false
  repository: nvcr.io/nvidia/cloud-native
  image: dcgm
  version: 4.6.0-1-ubuntu24.04
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []
  resources: {}
  hostNetwork: false

dcgmExporter:
  enabled: true
  repository: nvcr.io/nvidia/k8s
  image: dcgm-exporter
  version: 4.6.0-4.8.3-distroless
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []
  resources: {}
  hostNetwork: false
  hostPID: false
  annotations: {}
  enablePodLabels: false
  enablePodUID: false
  podLabelAllowlistRegex: []
  # hpcJobMapping: {enabled: true, directory: /var/lib/dcgm-exporter/job-mapping}
  # A ConfigMap whose key dcgm-metrics.csv lists the metrics.
  config:
    name: ""
    # Make the ConfigMap from data, which is the text of that key.
    create: false
    data: ""
  service:
    # type: NodePort
    internalTrafficPolicy: Cluster
  # Made only where the Prometheus Operator's CRD exists.
  serviceMonitor:
    enabled: true
    interval: 15s
    scrapeTimeout: 10s
    honorLabels: false
    additionalLabels: {}
    relabelings: []

migManager:
  enabled: true
  repository: nvcr.io/nvidia/cloud-native
  image: k8s-mig-manager
  version: v0.15.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []
  resources: {}
  hostNetwork: false
  # A ConfigMap whose key config.yaml lists the MIG profiles. Without one, they are derived from the GPUs.
  config:
    name: ""
    # "" leaves a node without the label nvidia.com/mig.config as it is. all-disabled turns MIG off there,
    # unless the node shows MIG devices.
    default: ""
    # Make the ConfigMap from data, which maps each key to its text.
    create: false
    data: {}
  gpuClientsConfig:
    name: ""

# This and the validator run the operator's image.
nodeStatusExporter:
  enabled: false
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []
  resources: {}
  hostNetwork: false

validator:
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  args: []
  env: []
  resources: {}
  hostNetwork: false
  driver:
    env: []
  toolkit:
    env: []
  cuda:
    env: []
  plugin:
    env: []

# The GPUCluster's DRA driver.
draDriver:
  # With this, dcgm and dcgmExporter all off, a GPUCluster only turns NVIDIADrivers on.
  enabled: true
  repository: nvcr.io/nvidia
  image: dra-driver-nvidia-gpu
  version: v0.5.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  featureGates: {}
  gpus:
    # Takes env, resources and healthcheck: {enabled: true, port: 51516}.
    kubeletPlugin: {}
  computeDomains:
    enabled: true
    # Takes env and resources.
    controller: {}
    # As for gpus; its port is 51515.
    kubeletPlugin: {}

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

# These five run only with sandboxWorkloads.enabled.
vfioManager:
  enabled: true
  repository: nvcr.io/nvidia/cloud-native
  image: k8s-driver-manager
  version: v0.12.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  env: []
  resources: {}
  hostNetwork: false
  # Its image is the operator's.
  driverManager:
    env: []

vgpuDeviceManager:
  enabled: true
  repository: nvcr.io/nvidia/cloud-native
  image: vgpu-device-manager
  version: v0.5.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  env: []
  resources: {}
  hostNetwork: false
  # A ConfigMap whose key config.yaml lists the vGPU layouts. Without one, each vGPU type has a layout.
  config:
    name: ""
    default: default

# In the mode kubevirt.
sandboxDevicePlugin:
  enabled: true
  repository: nvcr.io/nvidia
  image: kubevirt-gpu-device-plugin
  version: v1.6.0
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  env: []
  resources: {}
  hostNetwork: false
  args: []

# This and ccManager, in the mode kata.
kataSandboxDevicePlugin:
  enabled: true
  repository: nvcr.io/nvidia/cloud-native
  image: nvidia-sandbox-device-plugin
  version: v0.0.5
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  env: []
  resources: {}
  hostNetwork: false
  args: []

ccManager:
  enabled: true
  repository: nvcr.io/nvidia/cloud-native
  image: k8s-cc-manager
  version: v0.4.3
  imagePullPolicy: IfNotPresent
  imagePullSecrets: []
  env: []
  resources: {}
  hostNetwork: false
  defaultMode: "on"

hostPaths:
  rootFS: /
  # Where the components look for the driver.
  driverInstallDir: /run/nvidia/driver
  # kubeletRootDir: /var/lib/kubelet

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
