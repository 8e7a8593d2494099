//! Taking everything of ours off a node.

use gpu_driver_api::keys;
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::{Node, NodePatch, operands};
use gpu_driver_placement::{Components, has_gpu};
use gpu_driver_upgrade::forget;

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
    patch.label(node, keys::POOL, None);
    patch.annotate(node, keys::POOL_BOOT_ID, None);
    patch.annotate(node, keys::DRIVER_USERS, None);
    if keep_shared {
        return patch;
    }

    patch.label(node, keys::OWNER, None);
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
