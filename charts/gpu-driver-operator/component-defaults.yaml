# A copy of the components' defaults in values.yaml, less the empty ones; a test keeps the two alike.
# `helm upgrade --reuse-values` never reads a new values.yaml, and neither can a template.
operator:
  runtimeClass: nvidia
hostPaths:
  rootFS: /
  driverInstallDir: /run/nvidia/driver
cdi:
  enabled: true
  nriPluginEnabled: false
mig:
  strategy: single
toolkit:
  enabled: true
  repository: nvcr.io/nvidia/k8s
  image: container-toolkit
  version: v1.20.0
  imagePullPolicy: IfNotPresent
  hostNetwork: false
  installDir: /usr/local/nvidia
devicePlugin:
  enabled: true
  repository: nvcr.io/nvidia
  image: k8s-device-plugin
  version: v0.20.0
  imagePullPolicy: IfNotPresent
  hostNetwork: false
  config:
    create: false
  mps:
    root: /run/nvidia/mps
gfd:
  enabled: true
  repository: nvcr.io/nvidia
  image: k8s-device-plugin
  version: v0.20.0
  imagePullPolicy: IfNotPresent
  hostNetwork: false
dcgm:
  enabled: false
  repository: nvcr.io/nvidia/cloud-native
  image: dcgm
  version: 4.6.0-1-ubuntu24.04
  imagePullPolicy: IfNotPresent
  hostNetwork: false
dcgmExporter:
  enabled: true
  repository: nvcr.io/nvidia/k8s
  image: dcgm-exporter
  version: 4.6.0-4.8.3-distroless
  imagePullPolicy: IfNotPresent
  hostNetwork: false
  hostPID: false
  enablePodLabels: false
  enablePodUID: false
  config:
    create: false
  service:
    internalTrafficPolicy: Cluster
  serviceMonitor:
    enabled: true
    interval: 15s
    scrapeTimeout: 10s
    honorLabels: false
migManager:
  enabled: true
  repository: nvcr.io/nvidia/cloud-native
  image: k8s-mig-manager
  version: v0.15.0
  imagePullPolicy: IfNotPresent
  hostNetwork: false
  config:
    default: ""
    create: false
nodeStatusExporter:
  enabled: false
  imagePullPolicy: IfNotPresent
  hostNetwork: false
validator:
  imagePullPolicy: IfNotPresent
  hostNetwork: false
draDriver:
  enabled: true
  repository: nvcr.io/nvidia
  image: dra-driver-nvidia-gpu
  version: v0.5.0
  imagePullPolicy: IfNotPresent
  computeDomains:
    enabled: true
