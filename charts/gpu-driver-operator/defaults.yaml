# Generated from the chart's values.yaml, less its empty values, by `cargo xtask generate`.
ccManager:
  defaultMode: "on"
  enabled: true
  hostNetwork: false
  image: k8s-cc-manager
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia/cloud-native
  version: v0.4.3
cdi:
  enabled: true
  nriPluginEnabled: false
clusterPolicy:
  deployCR: true
daemonsets:
  priorityClassName: system-node-critical
  rollingUpdate:
    maxUnavailable: "1"
  tolerations:
  - effect: NoSchedule
    key: nvidia.com/gpu
    operator: Exists
  updateStrategy: RollingUpdate
dcgm:
  enabled: false
  hostNetwork: false
  image: dcgm
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia/cloud-native
  version: 4.6.0-1-ubuntu24.04
dcgmExporter:
  config:
    create: false
  enablePodLabels: false
  enablePodUID: false
  enabled: true
  hostNetwork: false
  hostPID: false
  image: dcgm-exporter
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia/k8s
  service:
    internalTrafficPolicy: Cluster
  serviceMonitor:
    enabled: true
    honorLabels: false
    interval: 15s
    scrapeTimeout: 10s
  version: 4.6.0-4.8.3-distroless
devicePlugin:
  config:
    create: false
  enabled: true
  hostNetwork: false
  image: k8s-device-plugin
  imagePullPolicy: IfNotPresent
  mps:
    root: /run/nvidia/mps
  repository: nvcr.io/nvidia
  version: v0.20.0
draDriver:
  computeDomains:
    enabled: true
  enabled: true
  image: dra-driver-nvidia-gpu
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia
  version: v0.5.0
driver:
  buildCache:
    enabled: false
    share: false
  enabled: true
  hostNetwork: false
  image: driver
  imagePullPolicy: IfNotPresent
  kernelModuleType: auto
  licensingConfig:
    nlsEnabled: true
  manager:
    imagePullPolicy: IfNotPresent
  nvidiaDriverCRD:
    deployDefaultCR: true
    driverType: gpu
    enabled: true
  rdma:
    enabled: false
    useHostMofed: false
  repository: nvcr.io/nvidia
  startupProbe:
    failureThreshold: 120
    initialDelaySeconds: 60
    periodSeconds: 10
    timeoutSeconds: 60
  upgradePolicy:
    autoUpgrade: true
    drain:
      deleteEmptyDir: false
      enable: false
      force: false
      timeoutSeconds: 300
    gpuPodDeletion:
      deleteEmptyDir: false
      force: false
      timeoutSeconds: 300
    maxUnavailable: 25%
    waitForCompletion:
      timeoutSeconds: 0
  usePrecompiled: false
gdrcopy:
  enabled: false
  image: gdrdrv
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia/cloud-native
gds:
  enabled: false
  image: nvidia-fs
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia/cloud-native
gfd:
  enabled: true
  hostNetwork: false
  image: k8s-device-plugin
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia
  version: v0.20.0
gpuCluster:
  deployCR: false
hostPaths:
  driverInstallDir: /run/nvidia/driver
  rootFS: /
kataSandboxDevicePlugin:
  enabled: true
  hostNetwork: false
  image: nvidia-sandbox-device-plugin
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia/cloud-native
  version: v0.0.5
keepResources: false
mig:
  strategy: single
migManager:
  config:
    create: false
    default: ""
  enabled: true
  hostNetwork: false
  image: k8s-mig-manager
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia/cloud-native
  version: v0.15.0
nodeStatusExporter:
  enabled: false
  hostNetwork: false
  imagePullPolicy: IfNotPresent
operator:
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
      - preference:
          matchExpressions:
          - key: node-role.kubernetes.io/control-plane
            operator: Exists
        weight: 1
  cleanupCRD: false
  image: gpu-driver-operator
  imagePullPolicy: IfNotPresent
  keepSharedLabels: false
  kuredDaemonSets:
  - kured
  logging:
    develMode: false
    level: info
    timeEncoding: epoch
  metrics:
    dashboard:
      enabled: false
      labels:
        grafana_dashboard: "1"
    prometheusRule:
      enabled: false
    serviceMonitor:
      enabled: false
      honorLabels: false
      interval: 30s
  nodeSelector:
    kubernetes.io/os: linux
  observe: false
  priorityClassName: system-node-critical
  replicas: 1
  resources:
    limits:
      memory: 256Mi
    requests:
      cpu: 50m
      memory: 48Mi
  runtimeClass: nvidia
  tolerations:
  - effect: NoSchedule
    key: node-role.kubernetes.io/control-plane
    operator: Exists
  upgradeCRD: true
  use_ocp_driver_toolkit: false
platform:
  openshift: false
psa:
  enabled: false
resourceQuota:
  enabled: true
sandboxDevicePlugin:
  enabled: true
  hostNetwork: false
  image: kubevirt-gpu-device-plugin
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia
  version: v1.6.0
sandboxWorkloads:
  defaultWorkload: container
  enabled: false
  mode: kubevirt
toolkit:
  enabled: true
  hostNetwork: false
  image: container-toolkit
  imagePullPolicy: IfNotPresent
  installDir: /usr/local/nvidia
  repository: nvcr.io/nvidia/k8s
  version: v1.20.0
uninstall:
  gpuPods: Refuse
validator:
  hostNetwork: false
  imagePullPolicy: IfNotPresent
vfioManager:
  enabled: true
  hostNetwork: false
  image: k8s-driver-manager
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia/cloud-native
  version: v0.12.0
vgpuDeviceManager:
  config:
    default: default
  enabled: true
  hostNetwork: false
  image: vgpu-device-manager
  imagePullPolicy: IfNotPresent
  repository: nvcr.io/nvidia/cloud-native
  version: v0.5.0
vgpuManager:
  driverManager:
    imagePullPolicy: IfNotPresent
  enabled: false
  hostNetwork: false
  image: vgpu-manager
  imagePullPolicy: IfNotPresent
