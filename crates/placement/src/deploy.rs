//! The `nvidia.com/gpu.deploy.*` labels, which tell each component where to run.

use gpu_driver_api::components::{self, NodeRole};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_api::{ClusterPolicy, SandboxMode, Workload};
use gpu_driver_model::{Node, NodePatch};

use crate::workload::workload;

/// The components that belong on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Components {
    /// `None` for a node that gets no component.
    role: Option<NodeRole>,
    /// Whether the node also has [`NodeRole::MigCapable`].
    mig_capable: bool,
    /// Whether the node is to get the MIG layout `all-disabled` if it names none.
    disables_mig: bool,
}

fn is_mig_capable(node: &Node) -> bool {
    let is_vgpu_guest = node.labels.get(keys::VGPU_HOST_DRIVER).is_some_and(|version| !version.is_empty());
    if is_vgpu_guest {
        return false;
    }
    if let Some(capable) = node.labels.get(keys::MIG_CAPABLE) {
        return capable == "true";
    }
    let product = node.labels.get(keys::GPU_PRODUCT).unwrap_or_default().to_lowercase();
    ["h100", "a100", "a30"].iter().any(|model| product.contains(model))
}

/// GPU Feature Discovery shows MIG devices in the product's name or in labels of their own, by its strategy.
fn shows_mig_devices(node: &Node) -> bool {
    node.labels.get(keys::GPU_PRODUCT).is_some_and(|product| product.contains("-MIG-"))
        || node.labels.iter().any(|(key, _)| key.starts_with("nvidia.com/mig-"))
}

/// When driver-manager finds a driver installed on the host, it labels the node `pre-installed` and records
/// the boot ID. After a reboot this undoes both, so that it looks again. A `pre-installed` that someone else
/// wrote has no boot ID, and stays.
fn recheck_host_driver(node: &Node, patch: &mut NodePatch) {
    let Some(found_in_boot) = node.annotations.get(keys::PRE_INSTALLED_BOOT_ID) else { return };
    if node.labels.get(deploy::DRIVER) == Some(deploy::PRE_INSTALLED) {
        if found_in_boot == node.boot_id {
            return;
        }
        patch.label(node, deploy::DRIVER, Some("true"));
    }
    patch.annotate(node, keys::PRE_INSTALLED_BOOT_ID, None);
}

impl Components {
    /// None at all.
    pub const NONE: Self = Self { role: None, mig_capable: false, disables_mig: false };

    /// Those of a GPU node under a ClusterPolicy.
    pub fn of_policy(node: &Node, policy: &ClusterPolicy) -> Self {
        let sandbox_mode = policy.spec.sandbox_workloads.as_ref().and_then(|sandbox| sandbox.mode);
        let Some(workload) = workload(node, Some(policy)) else { return Self::NONE };
        let role = match workload {
            Workload::VmPassthrough if sandbox_mode == Some(SandboxMode::Kata) => NodeRole::Kata,
            Workload::VmPassthrough => NodeRole::Kubevirt,
            Workload::VmVgpu => NodeRole::Vgpu,
            _ => NodeRole::Container,
        };
        let mig_capable = role == NodeRole::Container && is_mig_capable(node);
        let mig = policy.spec.mig_manager.as_ref().filter(|manager| manager.enabled != Some(false));
        let default_layout = mig.and_then(|manager| manager.config.as_ref()?.default.as_deref());
        // NVIDIA's chart and CRD fill this value in, so it is no request to destroy partitions.
        let disables_mig = mig_capable && default_layout == Some("all-disabled") && !shows_mig_devices(node);
        Self { role: Some(role), mig_capable, disables_mig }.unless_switched_off(node)
    }

    /// Those of a GPU node under a GPUCluster. `vgpu_host` says that its driver is a vGPU host manager.
    pub fn of_gpu_cluster(node: &Node, vgpu_host: bool) -> Self {
        let role = if vgpu_host { NodeRole::DraVgpuHost } else { NodeRole::Dra };
        Self { role: Some(role), ..Self::NONE }.unless_switched_off(node)
    }

    fn unless_switched_off(self, node: &Node) -> Self {
        if node.labels.get(deploy::OPERANDS) == Some("false") { Self::NONE } else { self }
    }

    /// Whether the component with this label is among them. Those that only MIG nodes get are not counted.
    pub fn includes(self, label: &str) -> bool {
        self.deploy_labels().any(|own| own == label)
    }

    fn deploy_labels(self) -> impl Iterator<Item = &'static str> {
        self.role.into_iter().flat_map(components::for_role).map(|component| component.deploy_label)
    }

    /// Switches them on, where nobody has set another value, and removes the labels of all others.
    /// The DRA plugin stays while `claims_held`, since pods cannot end without it.
    pub fn label(self, node: &Node, claims_held: bool, patch: &mut NodePatch) {
        let is_unset = |key: &str| node.labels.get(key).is_none_or(str::is_empty);
        for key in self.deploy_labels().filter(|key| is_unset(key)) {
            patch.label(node, key, Some("true"));
        }
        if self.role.is_none() {
            patch.label(node, keys::OTHER_PLUGIN, None);
        }
        recheck_host_driver(node, patch);
        for component in components::for_role(NodeRole::MigCapable) {
            if self.mig_capable && !node.labels.contains(component.deploy_label) {
                patch.label(node, component.deploy_label, Some("true"));
            }
        }
        if self.disables_mig && is_unset(keys::MIG_CONFIG) {
            patch.label(node, keys::MIG_CONFIG, Some("all-disabled"));
        }
        for (key, _) in node.labels.iter().filter(|(key, _)| key.starts_with(deploy::PREFIX)) {
            if !self.keeps(key, claims_held) {
                patch.label(node, key, None);
            }
        }
    }

    /// Whether a deploy label that the node has may stay.
    fn keeps(self, label: &str, claims_held: bool) -> bool {
        let Some(component) = components::with_label(label) else { return true };
        let set_by_users_only = component.roles.is_empty();
        if set_by_users_only || self.role.is_some_and(|role| component.runs_on(role)) {
            return true;
        }
        match label {
            // Under a GPUCluster, this label is the user's.
            deploy::VGPU_MANAGER => self.role == Some(NodeRole::Dra),
            deploy::DRA_DRIVER => claims_held,
            // The labels that show a node to be MIG capable come and go with GPU Feature Discovery's pod.
            _ => self.role == Some(NodeRole::Container) && component.runs_on(NodeRole::MigCapable),
        }
    }
}
