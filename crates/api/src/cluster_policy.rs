use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PodSecurityContext, Toleration};

use crate::shapes::IMAGE_PATTERN;
use crate::{
    BuildCache, Cdi, ConfigMapName, Dcgm, DcgmExporter, DevicePlugin, EnvVar, FeatureDiscovery, HostPaths,
    KernelModuleType, Manager, Mig, MigManager, NodeStatusExporter, Probe, Rdma, Resources, Sidecar, Status,
    Toolkit, UpgradePolicy, Validator,
};

section! {
    /// The driver, and the components that offer its GPUs to pods through the device plugin.
    #[derive(kube::CustomResource)]
    #[kube(group = "nvidia.com", version = "v1", kind = "ClusterPolicy", plural = "clusterpolicies")]
    #[kube(status = "Status", derive = "PartialEq", doc = "Cluster-wide GPU configuration. The oldest one is in force.")]
    #[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.state"))]
    pub struct ClusterPolicySpec {
        /// Settings of the operator.
        operator: OperatorSettings,
        /// Settings of the policy's own DaemonSets.
        daemonsets: DaemonSetSettings,
        /// The policy's own driver, or the switch that hands drivers to NVIDIADriver resources.
        driver: PolicyDriver,
        /// GPUDirect Storage, for the policy's own driver.
        gds: Sidecar,
        /// GDRCopy, for the policy's own driver.
        gdrcopy: Sidecar,
        /// Where things are on the nodes.
        host_paths: HostPaths,
        /// Virtual machine workloads.
        sandbox_workloads: SandboxWorkloads,
        /// The driver for nodes with the `vm-vgpu` workload.
        vgpu_manager: VgpuManager,
        /// The VFIO manager, for nodes with the `vm-passthrough` workload.
        vfio_manager: crate::VfioManager,
        /// The vGPU device manager, for nodes with the `vm-vgpu` workload.
        vgpu_device_manager: crate::VgpuDeviceManager,
        /// The plugin that offers GPUs to KubeVirt.
        sandbox_device_plugin: crate::SandboxPlugin,
        /// The plugin that offers GPUs to Kata Containers.
        kata_sandbox_device_plugin: crate::SandboxPlugin,
        /// The CC manager, for Kata Containers.
        cc_manager: crate::CcManager,
        /// Pod Security Admission.
        psa: Psa,
        /// How containers get their GPUs.
        cdi: Cdi,
        /// The container toolkit, which sets up each node's container runtime.
        toolkit: Toolkit,
        /// The validator. It runs wherever another component does, always from the operator's `VALIDATOR_IMAGE`.
        validator: Validator,
        /// The device plugin, which offers GPUs to the kubelet, and the MPS control daemon.
        device_plugin: DevicePlugin,
        /// DCGM as a service of its own. Without it, the exporter runs DCGM inside itself.
        dcgm: Dcgm,
        /// The exporter of GPU metrics.
        dcgm_exporter: DcgmExporter,
        /// GPU Feature Discovery, which labels nodes through Node Feature Discovery.
        gfd: FeatureDiscovery,
        /// How MIG devices are offered.
        mig: Mig,
        /// The MIG manager, which partitions GPUs as the node label `nvidia.com/mig.config` says.
        mig_manager: MigManager,
        /// The exporter of each node's validation results. It runs from the operator's `VALIDATOR_IMAGE`.
        node_status_exporter: NodeStatusExporter,
    } ..
}

section! {
    /// Settings of the operator.
    pub struct OperatorSettings {
        /// Builds modules with OpenShift's Driver Toolkit. On when unset.
        #[serde(rename = "use_ocp_driver_toolkit")]
        use_ocp_driver_toolkit: bool,
        /// The RuntimeClass, and the runtime handler, through which components see all GPUs.
        #[schemars(extend("default" = "nvidia"))]
        runtime_class: String,
    } ..
}

section! {
    /// Pod Security Admission.
    pub struct Psa {
        /// Labels the operator's namespace so that it admits privileged pods.
        enabled: bool,
    } ..
}

names! {
    /// When pods of components and of the vGPU manager are replaced.
    pub enum UpdateStrategy {
        /// By the operator; the vGPU manager only on nodes where no pod uses a GPU.
        RollingUpdate = "RollingUpdate",
        /// When a person deletes them.
        OnDelete = "OnDelete",
    }
}

section! {
    /// Settings of the DaemonSets of a ClusterPolicy or GPUCluster.
    pub struct DaemonSetSettings {
        /// Labels for the DaemonSets and their pods.
        labels: BTreeMap<String, String>,
        /// Annotations for the DaemonSets and their pods.
        annotations: BTreeMap<String, String>,
        /// Tolerations, in place of the one for `nvidia.com/gpu`.
        tolerations: Vec<Toleration>,
        /// Priority class of the pods. `system-node-critical` when unset.
        priority_class_name: String,
        /// Security context of the pods.
        pod_security_context: PodSecurityContext,
        /// When pods of components and of the vGPU manager are replaced. A driver follows its `upgradePolicy`.
        #[schemars(extend("default" = "RollingUpdate"))]
        update_strategy: UpdateStrategy,
        /// The budget of a rolling update.
        rolling_update: RollingUpdate,
    } ..
}

section! {
    /// The budget of a rolling update.
    pub struct RollingUpdate {
        /// How many nodes may be unavailable: a number or a percentage. 1 when unset.
        max_unavailable: String,
    }
}

section! {
    /// A ClusterPolicy's own driver.
    pub struct PolicyDriver {
        /// Whether the policy runs a driver of its own. On when unset.
        enabled: bool,
        /// Hands the driver and the vGPU manager to NVIDIADriver resources.
        #[serde(rename = "useNvidiaDriverCRD")]
        use_nvidia_driver_crd: bool,
        /// Uses images with modules built for each kernel.
        use_precompiled: bool,
        /// Deprecated and not acted on: use `kernelModuleType`.
        use_open_kernel_modules: bool,
        /// Which kernel modules to install.
        #[schemars(extend("default" = "auto"))]
        kernel_module_type: KernelModuleType,
        /// Registry and path of the driver image.
        repository: String,
        /// Name of the driver image. With no image, repository or version, the operator's `DRIVER_IMAGE` is used.
        #[schemars(regex(pattern = IMAGE_PATTERN))]
        image: String,
        /// The driver version, or a `sha256:` digest.
        version: String,
        /// Replaces the image suffix that is derived from each node's OS, such as `ubuntu24.04`.
        os_tag: String,
        /// `Always`, `Never` or `IfNotPresent` (the default).
        image_pull_policy: String,
        /// Names of pull secrets.
        image_pull_secrets: Vec<String>,
        /// The init container.
        manager: Manager,
        /// Timing of the check that the driver has loaded.
        startup_probe: Probe,
        /// When set, the driver container restarts if `nvidia-smi` keeps failing.
        liveness_probe: Probe,
        /// When set, the driver pod is not ready while `nvidia-smi` fails.
        readiness_probe: Probe,
        /// GPUDirect RDMA.
        rdma: Rdma,
        /// Compute resources of every container.
        resources: Resources,
        /// Arguments of the driver container, in place of `init`.
        args: Vec<String>,
        /// Environment of the driver container.
        env: Vec<EnvVar>,
        /// A Secret whose keys become environment variables.
        secret_env: String,
        /// Package repository files.
        repo_config: PolicyRepoConfig,
        /// Certificates to trust.
        cert_config: ConfigMapName,
        /// Kernel module parameters.
        kernel_module_config: ConfigMapName,
        /// The file `nvidia-topologyd.conf`.
        virtual_topology: PolicyVirtualTopology,
        /// vGPU licensing.
        licensing_config: PolicyLicensing,
        /// How driver pods are replaced. When unset, automatic upgrades are off.
        upgrade_policy: UpgradePolicy,
        /// The key of a taint that the operator removes from a node once its driver is ready.
        startup_taint: String,
        /// Keeps the compiled modules, so that a node is out of service for less time.
        build_cache: BuildCache,
        /// Runs the pods in the host's network.
        host_network: bool,
    } ..
}

section! {
    /// Package repository files.
    pub struct PolicyRepoConfig {
        /// The ConfigMap that holds them.
        config_map_name: String,
    }
}

section! {
    /// The vGPU topology file.
    pub struct PolicyVirtualTopology {
        /// The ConfigMap that holds it.
        config: String,
    }
}

section! {
    /// Where the vGPU licence files are.
    pub struct PolicyLicensing {
        /// A Secret with `gridd.conf` and, for NLS, `client_configuration_token.tok`.
        secret_name: String,
        /// Deprecated: a ConfigMap with the same keys. `secretName` wins.
        config_map_name: String,
        /// Uses the NVIDIA License System. Off when unset.
        nls_enabled: bool,
    }
}

names! {
    /// What a node's GPUs are used for.
    pub enum Workload {
        /// Containers.
        Container = "container",
        /// Virtual machines that get a whole GPU.
        VmPassthrough = "vm-passthrough",
        /// Virtual machines that get a vGPU.
        VmVgpu = "vm-vgpu",
    }
}

names! {
    /// What runs the virtual machines.
    pub enum SandboxMode {
        /// KubeVirt.
        Kubevirt = "kubevirt",
        /// Kata Containers.
        Kata = "kata",
    }
}

section! {
    /// Virtual machine workloads.
    pub struct SandboxWorkloads {
        /// Lets each node choose its workload with the label `nvidia.com/gpu.workload.config`.
        enabled: bool,
        /// The workload of a node that does not choose.
        #[schemars(extend("default" = "container"))]
        default_workload: Workload,
        /// What runs the virtual machines.
        #[schemars(extend("default" = "kubevirt"))]
        mode: SandboxMode,
    } ..
}

section! {
    /// The driver on a vGPU host.
    pub struct VgpuManager {
        /// Whether it runs. It also needs `sandboxWorkloads.enabled`.
        enabled: bool,
        /// Registry and path of its image.
        repository: String,
        /// Name of its image. With no image, repository or version, the operator's `VGPU_MANAGER_IMAGE` is used.
        #[schemars(regex(pattern = IMAGE_PATTERN))]
        image: String,
        /// Its version, or a `sha256:` digest.
        version: String,
        /// `Always`, `Never` or `IfNotPresent` (the default).
        image_pull_policy: String,
        /// Names of pull secrets.
        image_pull_secrets: Vec<String>,
        /// Compute resources of every container.
        resources: Resources,
        /// Its arguments.
        args: Vec<String>,
        /// Its environment.
        env: Vec<EnvVar>,
        /// The init container.
        driver_manager: Manager,
        /// Kernel module parameters.
        kernel_module_config: ConfigMapName,
        /// Runs the pods in the host's network.
        host_network: bool,
    } ..
}
