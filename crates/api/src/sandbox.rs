//! The sections of the components that bring GPUs to virtual machines. Each needs `sandboxWorkloads.enabled`.

component! {
    /// The VFIO manager, which binds the GPUs of a `vm-passthrough` node to `vfio-pci`.
    pub struct VfioManager {
        /// Whether it runs. Off when unset.
        enabled: bool,
        /// Its init container, which unloads NVIDIA's driver. The image is always the operator's `DRIVER_MANAGER_IMAGE`.
        driver_manager: crate::Check,
    }
}

component! {
    /// The vGPU device manager, which creates the vGPUs of a `vm-vgpu` node.
    pub struct VgpuDeviceManager {
        /// Whether it runs. Off when unset.
        enabled: bool,
        /// The layouts that nodes can ask for with the label `nvidia.com/vgpu.config`.
        config: VgpuLayouts,
    }
}

section! {
    /// The vGPU layouts that nodes can ask for.
    pub struct VgpuLayouts {
        /// A ConfigMap whose `config.yaml` lists them. Without one, there is a layout for each vGPU type.
        name: String,
        /// The layout of nodes that name none.
        #[schemars(extend("default" = "default"))]
        default: String,
    } ..
}

component! {
    /// The plugin that offers GPUs to KubeVirt or to Kata Containers.
    pub struct SandboxPlugin {
        /// Whether it runs in its `sandboxWorkloads.mode`. Off when unset.
        enabled: bool,
    }
}

component! {
    /// The CC manager, which sets the GPUs' mode of confidential computing under Kata Containers.
    pub struct CcManager {
        /// Whether it runs. Off when unset.
        enabled: bool,
        /// `on`, `off`, `devtools` or `ppcie`, for nodes without the label `nvidia.com/cc.mode`.
        default_mode: String,
    }
}
