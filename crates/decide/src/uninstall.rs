//! Taking everything of ours off a node.

use gpu_driver_api::keys;
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::{DaemonSetOutline, Node, NodePatch, operands};
use gpu_driver_placement::{Components, has_gpu};
use gpu_driver_upgrade::forget;

use crate::store::runs_others_driver;

/// As [`unlabel`], in a cluster with these DaemonSets. A node whose driver another operator runs, from outside
/// `namespace`, keeps that operator's cordon and labels, which have the same keys as ours.
pub fn unlabel_beside(
    node: &Node,
    keep_shared: bool,
    daemon_sets: &[DaemonSetOutline],
    namespace: &str,
) -> NodePatch {
    let mut others = daemon_sets.iter().filter(|daemon_set| runs_others_driver(daemon_set, namespace));
    if !others.any(|daemon_set| daemon_set.scheduling.selects(&node.name, &node.labels)) {
        return unlabel(node, keep_shared);
    }
    if [keys::PROGRESS, keys::OPERATOR_CORDON].iter().any(|key| node.annotations.contains(key)) {
        return unlabel(node, true);
    }
    let mut patch = NodePatch::default();
    remove_records(node, &mut patch);
    patch
}

fn remove_records(node: &Node, patch: &mut NodePatch) {
    patch.label(node, keys::POOL, None);
    patch.label(node, keys::VERSION, None);
    patch.annotate(node, keys::LAST_UPGRADE, None);
    for (key, _) in node.labels.iter().filter(|(key, _)| key.starts_with(keys::TRIAL_NODE_PREFIX)) {
        patch.label(node, key, None);
    }
    patch.annotate(node, keys::POOL_BOOT_ID, None);
    for key in
        [keys::DRIVER_USERS, keys::MIG_GRANTED, keys::MAINTENANCE_LOG, keys::SWITCHING_TO, keys::BUILD_CACHE]
    {
        patch.annotate(node, key, None);
    }
}

/// Removes every label, annotation, taint and cordon that the operator or driver-manager has put on a
/// node. Values that a person set stay, and so does anyone else's cordon.
///
/// `keep_shared` leaves the labels that NVIDIA's operator and the other GPU components select on.
pub fn unlabel(node: &Node, keep_shared: bool) -> NodePatch {
    let mut patch = forget(node);
    let mut after = node.clone();
    patch.apply(&mut after);
    let mut managers = NodePatch::default();
    cordon::release(&after, Holder::Manager, &mut managers);
    patch.merge(managers);
    operands::restore(node, &mut patch);
    remove_records(node, &mut patch);
    if keep_shared {
        return patch;
    }

    patch.label(node, keys::OTHER_PLUGIN, None);
    patch.label(node, keys::OWNER, None);
    patch.label(node, keys::RUNTIME, None);
    patch.apply(&mut after);
    let mut switches = NodePatch::default();
    Components::NONE.label(&after, false, &mut switches);
    let before = after.clone();
    switches.apply(&mut after);
    for (key, _) in
        before.labels.iter().filter(|(key, value)| *value == "true" && !after.labels.contains(key))
    {
        patch.label(node, key, None);
    }
    // The operator sets this label only from discovery labels. Without those, a person has set it.
    after.labels = after.labels.with(keys::GPU_PRESENT, None);
    if has_gpu(&after) || node.labels.get(keys::GPU_PRESENT) == Some("false") {
        patch.label(node, keys::GPU_PRESENT, None);
    }
    patch
}
