//! Stopping a node's components for its maintenance, by their deploy labels.

use gpu_driver_api::components::{self, Pause};
use gpu_driver_api::keys::deploy::{self, ANY_PAUSE, PAUSED_FOR_MAINTENANCE};
use gpu_driver_model::{Node, NodePatch, Phase, Pod};

/// A MIG manager that fails leaves this behind.
const PAUSED_FOR_MIG: &str = "paused-for-mig-change";

/// The labels of the components that keep the GPUs open. Restarting the toolkit would restart the container runtime.
pub(crate) fn of_gpu_clients(stage: Pause) -> impl Iterator<Item = &'static str> + Clone {
    let all = components::ALL.iter().filter(move |it| it.pause == stage).map(|it| it.deploy_label);
    all.filter(|label| *label != deploy::CONTAINER_TOOLKIT)
}

/// The labels of all that a workload brings, but for its driver.
pub(crate) fn of_workload() -> impl Iterator<Item = &'static str> + Clone {
    let all = components::ALL.iter().filter(|it| !it.roles.is_empty()).map(|it| it.deploy_label);
    all.filter(|label| ![deploy::DRIVER, deploy::VGPU_MANAGER].contains(label))
}

pub(crate) fn pause(node: &Node, labels: impl Iterator<Item = &'static str>, patch: &mut NodePatch) {
    for label in labels.filter(|label| node.labels.is_true(label)) {
        patch.label(node, label, Some(PAUSED_FOR_MAINTENANCE));
    }
}

/// Whether the pod goes because one of these labels is paused.
pub(crate) fn is_stopping(pod: &Pod, node: &Node, mut labels: impl Iterator<Item = &'static str>) -> bool {
    let stops_it = |label: &str| {
        pod.selects_on.iter().any(|it| it == label)
            && node.labels.get(label).is_some_and(|it| it.starts_with(ANY_PAUSE))
    };
    pod.phase != Phase::Finished && labels.any(stops_it)
}

/// Sets the labels that maintenance has paused to `value`. driver-manager may have paused one again, and keeps its part.
pub(crate) fn end(node: &Node, value: Option<&str>, patch: &mut NodePatch) {
    for (key, paused) in node.labels.iter().filter(|(key, _)| key.starts_with(deploy::PREFIX)) {
        match [PAUSED_FOR_MAINTENANCE, PAUSED_FOR_MIG].iter().find_map(|it| paused.strip_prefix(it)) {
            Some("") => patch.label(node, key, value),
            Some(rest) => patch.label(node, key, value.and(rest.strip_prefix('_'))),
            None => {}
        }
    }
}
