//! Pausing operands, NVIDIA's word for the components that use the driver. A component runs where its node
//! label is `true`, so changing the value stops its pod, and restoring the value brings it back.

use gpu_driver_api::keys::deploy::PAUSED;

use crate::{Labels, Node, NodePatch};

/// The value that pauses a component whose label is `value`, or `None` if there is nothing to write:
/// the component is off, or paused already.
pub fn paused(value: &str) -> Option<String> {
    match value {
        "" | "false" => None,
        "true" => Some(PAUSED.into()),
        _ if value.contains(PAUSED) => None,
        _ => Some(format!("{value}_{PAUSED}")),
    }
}

/// The value from before the pause, or `None` if `value` is not paused.
pub fn restored(value: &str) -> Option<String> {
    if value == PAUSED {
        return Some("true".into());
    }
    let (before, after) = value.split_once(PAUSED)?;
    Some(format!("{before}{}", after.strip_prefix('_').unwrap_or(after)).trim_matches('_').into())
}

/// Whether any label is paused.
pub fn any_paused(labels: &Labels) -> bool {
    labels.iter().any(|(_, value)| value.len() >= PAUSED.len() && value.contains(PAUSED))
}

/// Restores every paused label, whatever its key. A label that someone has set anew since the pause stays.
pub fn restore(node: &Node, patch: &mut NodePatch) {
    for (key, value) in node.labels.iter() {
        if let Some(value) = restored(value) {
            patch.label(node, key, Some(&value));
        }
    }
}
