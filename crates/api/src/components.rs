//! The table of components: the driver and everything that runs beside it on a GPU node.
//!
//! To add a component, add a row to the table in this file. Its constant in [`keys::deploy`](crate::keys::deploy),
//! its label on nodes and its pause during a driver upgrade all follow from that row.
//!
//! ```
//! use gpu_driver_api::{components, keys};
//!
//! let plugin = components::with_label(keys::deploy::DEVICE_PLUGIN).ok_or("not in the table")?;
//! assert_eq!(plugin.spec_key, Some("devicePlugin"));
//! assert_eq!(plugin.daemon_set, Some("nvidia-device-plugin-daemonset"));
//! # Ok::<(), &str>(())
//! ```

use self::NodeRole::{Container, Dra, DraVgpuHost, Kata, Kubevirt, MigCapable, Vgpu};

/// What a GPU node is used for, which decides the components that it gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeRole {
    /// Containers, under a ClusterPolicy.
    Container,
    /// Held besides [`Self::Container`] by a node whose GPUs support MIG.
    MigCapable,
    /// KubeVirt virtual machines that get a whole GPU.
    Kubevirt,
    /// Kata containers that get a whole GPU.
    Kata,
    /// Virtual machines that get a vGPU, under a ClusterPolicy.
    Vgpu,
    /// Containers that claim GPUs through DRA, under a GPUCluster.
    Dra,
    /// A vGPU host under a GPUCluster.
    DraVgpuHost,
}

/// What driver-manager does with a component before it unloads the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pause {
    /// It leaves the component running.
    Never,
    /// It stops the component.
    First,
    /// It stops the component once other pods have gone, since they cannot end without it.
    Last,
}

/// One row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Component {
    /// The node label that is `true` where it is to run.
    pub deploy_label: &'static str,
    /// The nodes that get that label. With none, only users set it.
    pub roles: &'static [NodeRole],
    /// Its section in the spec of a ClusterPolicy or, for [`NodeRole::Dra`], of a GPUCluster. `None` if it
    /// has no section, and for drivers.
    pub spec_key: Option<&'static str>,
    /// The name of its DaemonSet, if that is fixed.
    pub daemon_set: Option<&'static str>,
    /// The `app` label of its pods, if it is known.
    pub app: Option<&'static str>,
    /// Whether and when it is stopped for a driver upgrade.
    pub pause: Pause,
}

/// Declares [`ALL`], and a constant for each row's deploy label.
macro_rules! table {
    ($($name:ident = $suffix:literal => $row:expr;)*) => {
        /// Every component, in the order in which status names them.
        pub const ALL: &[Component] = &[$(Component { deploy_label: labels::$name, ..$row }),*];

        pub(crate) mod labels {$(
            #[doc = concat!("`nvidia.com/gpu.deploy.", $suffix, "`")]
            pub const $name: &str = concat!("nvidia.com/gpu.deploy.", $suffix);
        )*}
    };
}

table! {
    DRIVER = "driver" => on(&[Container, Dra]);
    VGPU_MANAGER = "vgpu-manager" => on(&[Vgpu, DraVgpuHost]);

    CONTAINER_TOOLKIT = "container-toolkit" =>
        on(&[Container]).section("toolkit").runs("nvidia-container-toolkit-daemonset").paused();
    DEVICE_PLUGIN = "device-plugin" =>
        on(&[Container]).section("devicePlugin").runs("nvidia-device-plugin-daemonset").paused();
    DCGM = "dcgm" =>
        on(&[Container]).section("dcgm").runs("nvidia-dcgm").paused();
    DCGM_EXPORTER = "dcgm-exporter" =>
        on(&[Container]).section("dcgmExporter").runs("nvidia-dcgm-exporter").paused();
    GPU_FEATURE_DISCOVERY = "gpu-feature-discovery" =>
        on(&[Container]).section("gfd").runs("gpu-feature-discovery").paused();
    MIG_MANAGER = "mig-manager" =>
        on(&[MigCapable]).section("migManager").runs("nvidia-mig-manager").paused();
    OPERATOR_VALIDATOR = "operator-validator" =>
        on(&[Container]).section("validator").runs("nvidia-operator-validator").paused();
    NODE_STATUS_EXPORTER = "node-status-exporter" =>
        on(&[Container]).section("nodeStatusExporter").runs("nvidia-node-status-exporter");

    VFIO_MANAGER = "vfio-manager" =>
        on(&[Kubevirt, Kata]).section("vfioManager").runs("nvidia-vfio-manager");
    VGPU_DEVICE_MANAGER = "vgpu-device-manager" =>
        on(&[Vgpu]).section("vgpuDeviceManager").runs("nvidia-vgpu-device-manager").paused();
    SANDBOX_DEVICE_PLUGIN = "sandbox-device-plugin" =>
        on(&[Kubevirt, Vgpu]).section("sandboxDevicePlugin")
            .runs("nvidia-sandbox-device-plugin-daemonset").paused();
    KATA_SANDBOX_DEVICE_PLUGIN = "kata-sandbox-device-plugin" =>
        on(&[Kata]).section("kataSandboxDevicePlugin")
            .runs("nvidia-kata-sandbox-device-plugin-daemonset").with_app(None).paused();
    KATA_MANAGER = "kata-manager" =>
        on(&[Kubevirt, Kata]).section("kataManager");
    CC_MANAGER = "cc-manager" =>
        on(&[Kubevirt, Kata, Vgpu]).section("ccManager").runs("nvidia-cc-manager");
    SANDBOX_VALIDATOR = "sandbox-validator" =>
        on(&[Kubevirt, Kata, Vgpu]).runs("nvidia-sandbox-validator").paused();

    DRA_DRIVER = "dra-driver" =>
        on(&[Dra]).section("draDriver").runs("nvidia-dra-driver-kubelet-plugin").paused_last();
    DCGM_EXPORTER_DRA = "dcgm-exporter-dra" =>
        on(&[Dra]).section("dcgmExporter").runs("nvidia-dcgm-exporter-dra").paused();
    DCGM_DRA = "dcgm-dra" =>
        on(&[Dra]).section("dcgm").runs("nvidia-dcgm-dra").paused();
    DRA_VALIDATOR = "dra-validator" =>
        on(&[Dra]).runs("nvidia-dra-validator").with_app(Some("nvidia-operator-validator")).paused();

    // Labels for other people's DaemonSets that use the driver.
    CLIENT = "client" => on(&[Container, Kubevirt, Kata, Vgpu]).paused();
    NVSM = "nvsm" => on(&[]).paused();
}

/// Starts a row: a component for nodes with one of these roles.
const fn on(roles: &'static [NodeRole]) -> Component {
    Component { deploy_label: "", roles, spec_key: None, daemon_set: None, app: None, pause: Pause::Never }
}

impl Component {
    const fn section(self, spec_key: &'static str) -> Self {
        Self { spec_key: Some(spec_key), ..self }
    }

    /// Names its DaemonSet, whose pods have that name as their `app`.
    const fn runs(self, daemon_set: &'static str) -> Self {
        Self { daemon_set: Some(daemon_set), app: Some(daemon_set), ..self }
    }

    const fn with_app(self, app: Option<&'static str>) -> Self {
        Self { app, ..self }
    }

    const fn paused(self) -> Self {
        Self { pause: Pause::First, ..self }
    }

    const fn paused_last(self) -> Self {
        Self { pause: Pause::Last, ..self }
    }

    /// Whether nodes with this role get it.
    pub fn runs_on(&self, role: NodeRole) -> bool {
        self.roles.contains(&role)
    }
}

/// The component that this node label switches on.
pub fn with_label(deploy_label: &str) -> Option<&'static Component> {
    ALL.iter().find(|component| component.deploy_label == deploy_label)
}

/// The components that nodes with this role get.
pub fn for_role(role: NodeRole) -> impl Iterator<Item = &'static Component> {
    ALL.iter().filter(move |component| component.runs_on(role))
}
