use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeAffinity, PodSecurityContext, Toleration};

use crate::{
    BuildCache, ConfigMapName, EnvVar, KernelModuleType, Manager, Probe, Rdma, Resources, Sidecar, Status,
    UpgradePolicy,
};

/// The default of an NVIDIADriver's `spec.image`.
pub const DEFAULT_IMAGE: &str = "nvcr.io/nvidia/driver";

names! {
    /// The kind of driver.
    pub enum DriverType {
        /// The data-centre driver.
        Gpu = "gpu",
        /// The driver inside a vGPU guest.
        Vgpu = "vgpu",
        /// The driver on a vGPU host.
        VgpuHostManager = "vgpu-host-manager",
    }
}

section! {
    /// A driver, and the nodes that get it.
    #[derive(kube::CustomResource)]
    #[kube(group = "nvidia.com", version = "v1alpha1", kind = "NVIDIADriver", root = "NvidiaDriver")]
    #[kube(plural = "nvidiadrivers", shortname = "nvd", shortname = "nvdriver", shortname = "nvdrivers")]
    #[kube(status = "Status", derive = "PartialEq", doc = "An NVIDIA driver, and the nodes that get it.")]
    #[kube(printcolumn(name = "Status", type_ = "string", json_path = ".status.state"))]
    #[kube(printcolumn(name = "Default", type_ = "boolean", json_path = ".spec.default"))]
    #[schemars(extend("required" = ["default", "driverType", "image"]))]
    #[schemars(extend("x-kubernetes-validations" = [
        {
            "rule": "!(has(self.default) && self.default) || !has(self.nodeSelector) || size(self.nodeSelector) == 0",
            "message": "default NVIDIADriver must not use nodeSelector",
        },
        // On the spec, because a rule on the field does not run when the field is added or removed.
        {
            "rule": "(has(self.usePrecompiled) && self.usePrecompiled) == (has(oldSelf.usePrecompiled) && oldSelf.usePrecompiled)",
            "message": "usePrecompiled is an immutable field. To change it, create another NVIDIADriver and move the nodes to it.",
            "fieldPath": ".usePrecompiled",
        },
    ]))]
    pub struct NvidiaDriverSpec {
        /// Takes the GPU nodes that no other driver selects.
        #[schemars(extend("default" = false))]
        default: bool,
        /// The kind of driver. It cannot be changed.
        #[schemars(extend("default" = "gpu", "x-kubernetes-validations" = [{
            "rule": "self == oldSelf",
            "message": "driverType is an immutable field. To change it, create another NVIDIADriver and move the nodes to it.",
        }]))]
        driver_type: DriverType,
        /// Uses images with modules built for each kernel. It cannot be changed.
        use_precompiled: bool,
        /// Deprecated and not acted on: use `kernelModuleType`.
        use_open_kernel_modules: bool,
        /// Which kernel modules to install.
        #[schemars(extend("default" = "auto"))]
        kernel_module_type: KernelModuleType,
        /// Registry and path of the driver image.
        repository: String,
        /// Name of the driver image, or its whole path when `repository` is unset.
        #[schemars(extend("default" = DEFAULT_IMAGE))]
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
        /// Keeps the compiled modules, so that a node is out of service for less time.
        build_cache: BuildCache,
        /// GPUDirect RDMA.
        rdma: Rdma,
        /// GPUDirect Storage.
        gds: Sidecar,
        /// GDRCopy.
        gdrcopy: Sidecar,
        /// Compute resources of every container.
        resources: Resources,
        /// Arguments of the driver container, after `init`.
        args: Vec<String>,
        /// Environment of the driver container.
        env: Vec<EnvVar>,
        /// A Secret whose keys become environment variables.
        secret_env: String,
        /// Package repository files.
        repo_config: ConfigMapName,
        /// Certificates to trust.
        cert_config: ConfigMapName,
        /// Kernel module parameters.
        kernel_module_config: ConfigMapName,
        /// The file `nvidia-topologyd.conf`.
        virtual_topology_config: ConfigMapName,
        /// vGPU licensing.
        licensing_config: Licensing,
        /// How driver pods are replaced. When unset, a delegating ClusterPolicy's applies; without that, automatic
        /// upgrades are on.
        upgrade_policy: UpgradePolicy,
        /// Labels that a GPU node must have. Empty selects every GPU node.
        node_selector: BTreeMap<String, String>,
        /// Its required terms narrow the selection further.
        node_affinity: NodeAffinity,
        /// Labels for the DaemonSets and their pods.
        labels: BTreeMap<String, String>,
        /// Annotations for the DaemonSets and their pods.
        annotations: BTreeMap<String, String>,
        /// Tolerations, besides the one for `nvidia.com/gpu`.
        tolerations: Vec<Toleration>,
        /// The key of a taint that the operator removes from a node once its driver is ready.
        startup_taint: String,
        /// Priority class of the pods. `system-node-critical` when unset.
        priority_class_name: String,
        /// Security context of the pods.
        pod_security_context: PodSecurityContext,
        /// Runs the pods in the host's network.
        host_network: bool,
    }
}

section! {
    /// Where the vGPU licence files are.
    pub struct Licensing {
        /// A Secret with `gridd.conf` and, for NLS, `client_configuration_token.tok`.
        secret_name: String,
        /// Deprecated: a ConfigMap with the same keys. `secretName` wins.
        name: String,
        /// Uses the NVIDIA License System. On when unset.
        nls_enabled: bool,
    }
}
