//! The `nvidia.com/gpu.deploy.*` labels, which tell each component where to run.

use gpu_driver_api::keys::{self, deploy::*};
use gpu_driver_api::{ClusterPolicy, SandboxMode, Workload};
use gpu_driver_model::{Node, NodePatch};

const CONTAINER: &[&str] = &[
    DRIVER,
    CONTAINER_TOOLKIT,
    DEVICE_PLUGIN,
    GPU_FEATURE_DISCOVERY,
    DCGM,
    DCGM_EXPORTER,
    NODE_STATUS_EXPORTER,
    OPERATOR_VALIDATOR,
    CLIENT,
];
const KUBEVIRT: &[&str] =
    &[CLIENT, SANDBOX_VALIDATOR, CC_MANAGER, SANDBOX_DEVICE_PLUGIN, VFIO_MANAGER, KATA_MANAGER];
const KATA: &[&str] =
    &[CLIENT, SANDBOX_VALIDATOR, CC_MANAGER, KATA_SANDBOX_DEVICE_PLUGIN, VFIO_MANAGER, KATA_MANAGER];
const VGPU: &[&str] =
    &[CLIENT, SANDBOX_VALIDATOR, CC_MANAGER, SANDBOX_DEVICE_PLUGIN, VGPU_MANAGER, VGPU_DEVICE_MANAGER];
const DRA: &[&str] = &[DRIVER, DRA_DRIVER, DRA_VALIDATOR, DCGM_DRA, DCGM_EXPORTER_DRA];
const DRA_VGPU_HOST: &[&str] = &[VGPU_MANAGER];

/// The components that belong on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Components {
    labels: &'static [&'static str],
    /// The label of the vGPU manager is left to the user.
    spares_vgpu_manager: bool,
    mig_manager: bool,
    disables_mig: bool,
}

/// What a node's GPUs are used for.
pub fn workload(node: &Node, policy: Option<&ClusterPolicy>) -> Workload {
    let sandbox = policy
        .and_then(|policy| policy.spec.sandbox_workloads.as_ref())
        .filter(|sandbox| sandbox.enabled == Some(true));
    let chosen = sandbox.and_then(|sandbox| {
        node.labels.get(keys::WORKLOAD).and_then(Workload::parse).or(sandbox.default_workload)
    });
    chosen.unwrap_or(Workload::Container)
}

fn is_mig_capable(node: &Node) -> bool {
    let product = || node.labels.get(keys::GPU_PRODUCT).unwrap_or_default().to_lowercase();
    node.labels.get(keys::VGPU_HOST_DRIVER).is_none_or(str::is_empty)
        && node.labels.get(keys::MIG_CAPABLE).map_or_else(
            || ["h100", "a100", "a30"].iter().any(|model| product().contains(model)),
            |value| value == "true",
        )
}

/// driver-manager's finding of a driver on the host holds until the next boot; then it looks again.
/// A `pre-installed` that someone else wrote has no boot ID, and stays.
fn recheck_host_driver(node: &Node, patch: &mut NodePatch) {
    let Some(found_in) = node.annotations.get(keys::PRE_INSTALLED_BOOT_ID) else { return };
    if node.labels.get(DRIVER) == Some(PRE_INSTALLED) {
        if found_in == node.boot_id {
            return;
        }
        patch.label(node, DRIVER, Some("true"));
    }
    patch.annotate(node, keys::PRE_INSTALLED_BOOT_ID, None);
}

impl Components {
    /// None at all.
    pub const NONE: Self =
        Self { labels: &[], spares_vgpu_manager: false, mig_manager: false, disables_mig: false };

    /// Those of a GPU node under a ClusterPolicy.
    pub fn of_policy(node: &Node, policy: &ClusterPolicy) -> Self {
        let kata = policy
            .spec
            .sandbox_workloads
            .as_ref()
            .is_some_and(|sandbox| sandbox.mode == Some(SandboxMode::Kata));
        let labels = match workload(node, Some(policy)) {
            Workload::VmPassthrough if kata => KATA,
            Workload::VmPassthrough => KUBEVIRT,
            Workload::VmVgpu => VGPU,
            _ => CONTAINER,
        };
        let mig_manager = labels == CONTAINER && is_mig_capable(node);
        let mig = policy.spec.other.get("migManager");
        let disables_mig = mig_manager
            && mig.is_some_and(|mig| mig["enabled"] != false && mig["config"]["default"] == "all-disabled");
        Self { labels, mig_manager, disables_mig, ..Self::NONE }.unless_switched_off(node)
    }

    /// Those of a GPU node under a GPUCluster. `vgpu_host` if its driver is a vGPU host manager.
    pub fn of_gpu_cluster(node: &Node, vgpu_host: bool) -> Self {
        Self { labels: if vgpu_host { DRA_VGPU_HOST } else { DRA }, spares_vgpu_manager: true, ..Self::NONE }
            .unless_switched_off(node)
    }

    fn unless_switched_off(self, node: &Node) -> Self {
        if node.labels.get(OPERANDS) == Some("false") { Self::NONE } else { self }
    }

    /// Whether the component with this label is among them.
    pub fn includes(self, label: &str) -> bool {
        self.labels.contains(&label)
    }

    /// Switches them on, where nobody has set another value, and removes the labels of all others.
    /// The DRA plugin stays while `claims_held`, since pods cannot end without it.
    pub fn label(self, node: &Node, claims_held: bool, patch: &mut NodePatch) {
        for key in self.labels.iter().filter(|key| node.labels.get(key).is_none_or(str::is_empty)) {
            patch.label(node, key, Some("true"));
        }
        recheck_host_driver(node, patch);
        if self.mig_manager && !node.labels.contains(MIG_MANAGER) {
            patch.label(node, MIG_MANAGER, Some("true"));
        }
        if self.disables_mig && node.labels.get(keys::MIG_CONFIG).is_none_or(str::is_empty) {
            patch.label(node, keys::MIG_CONFIG, Some("all-disabled"));
        }
        for (key, _) in node.labels.iter().filter(|(key, _)| key.starts_with(PREFIX) && !self.includes(key)) {
            let removed = match key {
                MIG_MANAGER => self.labels != CONTAINER,
                VGPU_MANAGER => !self.spares_vgpu_manager,
                DRA_DRIVER => !claims_held,
                _ => [CONTAINER, KUBEVIRT, KATA, VGPU, DRA].iter().any(|column| column.contains(&key)),
            };
            if removed {
                patch.label(node, key, None);
            }
        }
    }
}
