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

use serde_json::Value;

use self::NodeRole::{Container, Dra, DraVgpuHost, Kata, Kubevirt, MigCapable, Vgpu};
use crate::{ClusterPolicy, GpuCluster};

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
    /// Whether it is on when its section does not set `enabled`.
    pub enabled_by_default: bool,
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
        on(&[Container]).default_on("toolkit").runs("nvidia-container-toolkit-daemonset").paused();
    DEVICE_PLUGIN = "device-plugin" =>
        on(&[Container]).default_on("devicePlugin").runs("nvidia-device-plugin-daemonset").paused();
    DCGM = "dcgm" =>
        on(&[Container]).default_on("dcgm").runs("nvidia-dcgm").paused();
    DCGM_EXPORTER = "dcgm-exporter" =>
        on(&[Container]).default_on("dcgmExporter").runs("nvidia-dcgm-exporter").paused();
    GPU_FEATURE_DISCOVERY = "gpu-feature-discovery" =>
        on(&[Container]).default_on("gfd").runs("gpu-feature-discovery").paused();
    MIG_MANAGER = "mig-manager" =>
        on(&[MigCapable]).default_on("migManager").runs("nvidia-mig-manager").paused();
    OPERATOR_VALIDATOR = "operator-validator" =>
        on(&[Container]).default_on("validator").runs("nvidia-operator-validator").paused();
    NODE_STATUS_EXPORTER = "node-status-exporter" =>
        on(&[Container]).default_off("nodeStatusExporter").runs("nvidia-node-status-exporter");

    VFIO_MANAGER = "vfio-manager" =>
        on(&[Kubevirt, Kata]).default_off("vfioManager").runs("nvidia-vfio-manager");
    VGPU_DEVICE_MANAGER = "vgpu-device-manager" =>
        on(&[Vgpu]).default_off("vgpuDeviceManager").runs("nvidia-vgpu-device-manager").paused();
    SANDBOX_DEVICE_PLUGIN = "sandbox-device-plugin" =>
        on(&[Kubevirt, Vgpu]).default_off("sandboxDevicePlugin")
            .runs("nvidia-sandbox-device-plugin-daemonset").paused();
    KATA_SANDBOX_DEVICE_PLUGIN = "kata-sandbox-device-plugin" =>
        on(&[Kata]).default_off("kataSandboxDevicePlugin")
            .runs("nvidia-kata-sandbox-device-plugin-daemonset").with_app(None).paused();
    KATA_MANAGER = "kata-manager" =>
        on(&[Kubevirt, Kata]).default_off("kataManager");
    CC_MANAGER = "cc-manager" =>
        on(&[Kubevirt, Kata, Vgpu]).default_off("ccManager").runs("nvidia-cc-manager");
    SANDBOX_VALIDATOR = "sandbox-validator" =>
        on(&[Kubevirt, Kata, Vgpu]).runs("nvidia-sandbox-validator").paused();

    DRA_DRIVER = "dra-driver" =>
        on(&[Dra]).default_on("draDriver").runs("nvidia-dra-driver-kubelet-plugin").paused_last();
    DCGM_EXPORTER_DRA = "dcgm-exporter-dra" =>
        on(&[Dra]).default_on("dcgmExporter").runs("nvidia-dcgm-exporter-dra").paused();
    DCGM_DRA = "dcgm-dra" =>
        on(&[Dra]).default_off("dcgm").runs("nvidia-dcgm-dra").paused();
    DRA_VALIDATOR = "dra-validator" =>
        on(&[Dra]).runs("nvidia-dra-validator").with_app(Some("nvidia-operator-validator")).paused();

    // Labels for other people's DaemonSets that use the driver.
    CLIENT = "client" => on(&[Container, Kubevirt, Kata, Vgpu]).paused();
    NVSM = "nvsm" => on(&[]).paused();
}

/// Starts a row: a component for nodes with one of these roles.
const fn on(roles: &'static [NodeRole]) -> Component {
    Component {
        deploy_label: "",
        roles,
        spec_key: None,
        enabled_by_default: true,
        daemon_set: None,
        app: None,
        pause: Pause::Never,
    }
}

impl Component {
    const fn default_on(self, spec_key: &'static str) -> Self {
        Self { spec_key: Some(spec_key), enabled_by_default: true, ..self }
    }

    const fn default_off(self, spec_key: &'static str) -> Self {
        Self { spec_key: Some(spec_key), enabled_by_default: false, ..self }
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

/// The components, drivers aside, that a ClusterPolicy has a section for and switches on. Those for
/// virtual machines also need `sandboxWorkloads.enabled`.
pub fn enabled_by_policy(policy: &ClusterPolicy) -> impl Iterator<Item = &'static Component> {
    let sandbox = policy.spec.sandbox_workloads.as_ref();
    let roles: &[NodeRole] = match sandbox.and_then(|sandbox| sandbox.enabled) {
        Some(true) => &[Container, MigCapable, Kubevirt, Kata, Vgpu],
        _ => &[Container, MigCapable],
    };
    let spec = &policy.spec;
    enabled(roles, move |key| match key {
        "toolkit" => spec.toolkit.as_ref().map(|section| section.enabled),
        "devicePlugin" => spec.device_plugin.as_ref().map(|section| section.enabled),
        "dcgm" => spec.dcgm.as_ref().map(|section| section.enabled),
        "dcgmExporter" => spec.dcgm_exporter.as_ref().map(|section| section.enabled),
        "gfd" => spec.gfd.as_ref().map(|section| section.enabled),
        "migManager" => spec.mig_manager.as_ref().map(|section| section.enabled),
        "nodeStatusExporter" => spec.node_status_exporter.as_ref().map(|section| section.enabled),
        "validator" => spec.validator.as_ref().map(|it| it.other.get("enabled").and_then(Value::as_bool)),
        "vfioManager" => spec.vfio_manager.as_ref().map(|section| section.enabled),
        "vgpuDeviceManager" => spec.vgpu_device_manager.as_ref().map(|section| section.enabled),
        "sandboxDevicePlugin" => spec.sandbox_device_plugin.as_ref().map(|section| section.enabled),
        "kataSandboxDevicePlugin" => spec.kata_sandbox_device_plugin.as_ref().map(|section| section.enabled),
        "ccManager" => spec.cc_manager.as_ref().map(|section| section.enabled),
        untyped => spec.other.get(untyped).map(|section| section["enabled"].as_bool()),
    })
}

/// The components that a GPUCluster has a section for and switches on.
pub fn enabled_by_gpu_cluster(cluster: &GpuCluster) -> impl Iterator<Item = &'static Component> {
    let spec = &cluster.spec;
    enabled(&[Dra], move |key| match key {
        "draDriver" => spec.dra_driver.as_ref().map(|section| section.enabled),
        "dcgm" => spec.dcgm.as_ref().map(|section| section.enabled),
        "dcgmExporter" => spec.dcgm_exporter.as_ref().map(|section| section.enabled),
        _ => None,
    })
}

/// `switch_of` gives a section's `enabled`, or `None` if there is no such section.
fn enabled(
    roles: &[NodeRole],
    switch_of: impl Fn(&str) -> Option<Option<bool>>,
) -> impl Iterator<Item = &'static Component> {
    ALL.iter().filter(move |component| {
        let Some(switch) = component.spec_key.and_then(&switch_of) else { return false };
        switch.unwrap_or(component.enabled_by_default) && roles.iter().any(|role| component.runs_on(*role))
    })
}
