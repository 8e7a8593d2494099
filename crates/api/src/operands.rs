//! The sections of the components that bring GPUs to pods under a ClusterPolicy.

section! {
    /// An environment variable of a component.
    pub struct Variable {
        /// Its name.
        name: String,
        /// Its value.
        value: String,
    } ..
}

section! {
    /// How containers get their GPUs.
    pub struct Cdi {
        /// Through the Container Device Interface. Without it, NVIDIA's runtime becomes each node's default.
        #[schemars(extend("default" = true))]
        enabled: bool,
        /// Deprecated and not acted on.
        #[schemars(extend("default" = false))]
        default: bool,
        /// Components get their GPUs from an NRI plugin, so no runtime is reconfigured. Needs CDI and the toolkit.
        #[schemars(extend("default" = false))]
        nri_plugin_enabled: bool,
    } ..
}

component! {
    /// The container toolkit.
    pub struct Toolkit {
        /// Whether it runs. On when unset.
        enabled: bool,
        /// Where on the nodes it is installed.
        #[schemars(extend("default" = "/usr/local/nvidia"))]
        install_dir: String,
    }
}

component! {
    /// The validator.
    pub struct Validator {
        /// The check of the driver.
        driver: Check,
        /// The check of the toolkit, and the wait for it in other components' pods.
        toolkit: Check,
        /// The check that runs a CUDA kernel.
        cuda: Check,
        /// The check of the device plugin.
        plugin: Check,
        /// The check that the GPUs are bound for passthrough.
        #[serde(rename = "vfioPCI")]
        vfio_pci: Check,
        /// The check of the vGPU manager.
        vgpu_manager: Check,
        /// The check that there are vGPUs.
        vgpu_devices: Check,
    }
}

section! {
    /// One of the validator's checks.
    pub struct Check {
        /// Its environment.
        env: Vec<Variable>,
    } ..
}

component! {
    /// The device plugin.
    pub struct DevicePlugin {
        /// Whether it runs. On when unset.
        enabled: bool,
        /// Configuration files, as for time-slicing or MPS. Feature discovery reads them too.
        config: PluginConfig,
        /// The MPS control daemon, which runs on nodes whose configuration asks for MPS.
        mps: Mps,
    }
}

section! {
    /// The device plugin's configuration files.
    pub struct PluginConfig {
        /// The ConfigMap that has one file under each key. Pods are replaced when its contents change.
        name: String,
        /// The key for nodes that name none in the label `nvidia.com/device-plugin.config`.
        default: String,
    } ..
}

section! {
    /// The MPS control daemon.
    pub struct Mps {
        /// Its directory on the nodes.
        #[schemars(extend("default" = "/run/nvidia/mps"))]
        root: String,
    } ..
}

component! {
    /// GPU Feature Discovery.
    pub struct FeatureDiscovery {
        /// Whether it runs. On when unset.
        enabled: bool,
    }
}

section! {
    /// How MIG devices are offered.
    pub struct Mig {
        /// `none`; `single`, as `nvidia.com/gpu`; or `mixed`, with one resource for each profile.
        strategy: String,
    } ..
}

component! {
    /// The MIG manager.
    pub struct MigManager {
        /// Whether it runs. On when unset.
        enabled: bool,
        /// The layouts that nodes can ask for.
        config: MigLayouts,
        /// A ConfigMap whose `clients.yaml` lists the systemd services to stop while a host's GPUs are partitioned.
        gpu_clients_config: crate::ConfigMapName,
    }
}

section! {
    /// The MIG layouts that nodes can ask for.
    pub struct MigLayouts {
        /// A ConfigMap whose `config.yaml` lists them. Without one, they are derived from each node's GPUs.
        name: String,
        /// `all-disabled` gives that layout to nodes that ask for none and show no MIG device. Empty leaves them
        /// as they are.
        #[schemars(extend("default" = ""))]
        default: String,
    } ..
}
