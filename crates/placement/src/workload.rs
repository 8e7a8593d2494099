//! What a node's GPUs are used for: containers, or virtual machines of one kind.

use gpu_driver_api::keys::{self, deploy};
use gpu_driver_api::{ClusterPolicy, SandboxMode, Workload};
use gpu_driver_model::{Node, syntax};

/// The workload that a node asks for, or why it cannot have that.
pub fn wanted_workload(node: &Node, policy: &ClusterPolicy) -> Result<Workload, String> {
    let Some(sandbox) = policy.spec.sandbox_workloads.as_ref().filter(|it| it.enabled == Some(true)) else {
        return Ok(Workload::Container);
    };
    let wanted = match node.labels.get(keys::WORKLOAD).filter(|value| !value.is_empty()) {
        None => sandbox.default_workload.unwrap_or(Workload::Container),
        Some(value) => Workload::parse(value).ok_or_else(|| {
            let (label, value) = (keys::WORKLOAD, syntax::one_line(value));
            format!("label {label}: {value:?} is no workload; write container, vm-passthrough or vm-vgpu")
        })?,
    };
    if wanted == Workload::VmVgpu && sandbox.mode == Some(SandboxMode::Kata) {
        return Err(
            "Kata has no plugin for the workload vm-vgpu; use vm-passthrough, or the mode kubevirt".into()
        );
    }
    Ok(wanted)
}

/// The workload that a node has: the one whose components it runs, until it has been emptied for another. `None` for
/// a new node that asks for none that it can have.
pub fn workload(node: &Node, policy: Option<&ClusterPolicy>) -> Option<Workload> {
    let Some(policy) = policy else { return Some(Workload::Container) };
    let granted = node.annotations.get(keys::SWITCHING_TO).and_then(Workload::parse);
    granted.or_else(|| by_deploy_labels(node)).or_else(|| wanted_workload(node, policy).ok())
}

/// A person may switch a component off before the node has any workload.
fn by_deploy_labels(node: &Node) -> Option<Workload> {
    let is_on = |label: &str| node.labels.get(label).is_some_and(|value| !["", "false"].contains(&value));
    let has = |label: &str| is_on(label) || (node.labels.contains(label) && is_on(deploy::SANDBOX_VALIDATOR));
    if has(deploy::VFIO_MANAGER) {
        Some(Workload::VmPassthrough)
    } else if has(deploy::VGPU_DEVICE_MANAGER) {
        Some(Workload::VmVgpu)
    } else {
        let of_containers = [deploy::CONTAINER_TOOLKIT, deploy::DEVICE_PLUGIN, deploy::OPERATOR_VALIDATOR];
        of_containers.into_iter().any(is_on).then_some(Workload::Container)
    }
}
