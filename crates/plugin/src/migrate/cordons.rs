//! The cordons that only a person can tell the owner of.

use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_model::Node;

use crate::snapshot::Snapshot;

/// The nodes that are cordoned in the middle of an upgrade by NVIDIA's operator. That keeps no record of its own
/// cordon, and Kubernetes does not show whether someone has cordoned the node since.
pub(super) fn in_doubt(snapshot: &Snapshot) -> Vec<String> {
    let has_record = |node: &Node| {
        [keys::REFERENCE_CORDON, keys::OPERATOR_CORDON].iter().any(|key| node.annotations.contains(key))
    };
    let is_in_doubt = |node: &&Node| {
        let state = node.labels.get(keys::UPGRADE_STATE).and_then(UpgradeState::parse);
        node.unschedulable
            && state.is_some_and(UpgradeState::in_progress)
            && !has_record(node)
            && !node.labels.contains(keys::POOL)
    };
    snapshot.objects().nodes.values().filter(is_in_doubt).map(|node| node.name.clone()).collect()
}

/// A label selector for the nodes that are still in an upgrade.
pub(super) fn in_upgrade() -> String {
    let states = UpgradeState::ALL.iter().filter(|state| state.in_progress()).map(|state| state.as_str());
    format!("{} in ({})", keys::UPGRADE_STATE, states.collect::<Vec<_>>().join(","))
}
