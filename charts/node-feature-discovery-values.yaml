# Values for Node Feature Discovery's own chart. With them it labels GPU nodes as the operator expects,
# and publishes the labels of GPU Feature Discovery. See docs/install.md.
priorityClassName: system-node-critical
master:
  config:
    extraLabelNs: [nvidia.com]
worker:
  config:
    sources:
      pci:
        # Network cards, for GPUDirect RDMA, and display and 3D controllers.
        deviceClassWhitelist: ["02", "0200", "0207", "0300", "0302"]
        # Gives feature.node.kubernetes.io/pci-10de.present.
        deviceLabelFields: [vendor]
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
