nfd: {enabled: true}
operator: {repository: nvcr.io/nvidia, image: gpu-operator, version: v26.7.0}
validator: {repository: nvcr.io/nvidia, image: gpu-operator, version: v26.7.0}
clusterPolicy: {deployCR: true}
daemonsets:
  priorityClassName: system-node-critical
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
driver:
  enabled: true
  nvidiaDriverCRD: {enabled: false, deployDefaultCR: true}
  repository: nvcr.io/nvidia
  image: driver
  version: 595.91.07
  env: []
  manager: {repository: nvcr.io/nvidia/cloud-native, image: k8s-driver-manager, version: v0.12.0}
  upgradePolicy: {autoUpgrade: true, maxParallelUpgrades: 1}
devicePlugin:
  config: {create: false, name: "", data: {}}
