//! Taking a node out of service and giving it back. Whatever [`hold`] puts on a node, [`release`] removes.

use gpu_driver_api::UpgradeState;
use gpu_driver_api::keys::{AUTOSCALER_GUARDS, SWITCHING_TO};
use gpu_driver_model::cordon::{self, Holder, LENT};
use gpu_driver_model::{Node, NodePatch};

use crate::keys::remove_annotation;
use crate::profile::Profile;
use crate::progress::Progress;
use crate::standing::Standing;
use crate::{marks, pauses};

/// Keeps new pods and autoscalers away from a node, and notes in `progress` what that took.
pub(crate) fn hold(profile: &Profile, node: &Node, progress: &mut Progress, patch: &mut NodePatch) {
    set_cordon(profile, node, patch);
    if is_lent(profile, node) {
        patch.annotate(node, &profile.keys().cordon, Some("false"));
    }
    // Pods may have been bound while the node was schedulable, so an earlier fence proves nothing.
    if !is_held(profile, node) || progress.fence.is_empty() {
        progress.fence = format!("after-{}", node.resource_version);
    }
    recover_guards(profile, node, progress);
    for (key, value) in AUTOSCALER_GUARDS {
        if !node.annotations.contains(key) && !progress.added_guard(key) {
            patch.annotate(node, key, Some(value));
            progress.guards.push(key.into());
        }
    }
}

/// Keeps the cordon's record true, without cordoning the node.
pub(crate) fn refresh_record(profile: &Profile, node: &Node) -> NodePatch {
    let mut patch = NodePatch::default();
    if is_held(profile, node) {
        // This takes over the record of a driver-manager that has started since the cordon.
        set_cordon(profile, node, &mut patch);
    } else {
        // Any later cordon is someone else's, and a leftover record would make the planner lift it.
        remove_annotation(node, &profile.keys().cordon, &mut patch);
    }
    patch
}

/// Gives a node back: removes all that queueing and upgrading put on it, except the state label.
pub(crate) fn release(profile: &Profile, node: &Node, standing: &Standing) -> NodePatch {
    let keys = profile.keys();
    let mut patch = NodePatch::default();
    clear_predecessor(profile, node, &mut patch);
    let is_own = node.unschedulable && matches!(node.annotations.get(&keys.cordon), Some("false" | LENT));
    if is_own && standing.claim.is_some() {
        patch.annotate(node, &keys.cordon, Some(LENT));
    } else {
        lift_cordon(profile, node, &mut patch);
        remove_annotation(node, &keys.cordon, &mut patch);
    }
    remove_annotation(node, &keys.progress, &mut patch);
    marks::restore(keys, node, &mut patch);
    if standing.tasks().next().is_some() {
        pauses::end(node, Some("true"), &mut patch);
        patch.annotate(node, SWITCHING_TO, None);
    }
    patch.taint(node, &keys.waiting_for_idle, None);
    patch.taint(node, &keys.outdated, None);
    let mut progress = standing.progress.as_deref().cloned().unwrap_or_default();
    recover_guards(profile, node, &mut progress);
    for (key, value) in AUTOSCALER_GUARDS {
        if progress.added_guard(key) && node.annotations.get(key) == Some(value) {
            patch.annotate(node, key, None);
        }
    }
    patch
}

/// If the record of which autoscaler annotations the planner added is lost, notes all in `progress` as its own.
/// Otherwise they would keep the node from being scaled down for ever.
pub(crate) fn recover_guards(profile: &Profile, node: &Node, progress: &mut Progress) {
    if !has_lost_its_record(profile, node) {
        return;
    }
    for (key, value) in AUTOSCALER_GUARDS {
        if node.annotations.get(key) == Some(value) && !progress.added_guard(key) {
            progress.guards.push(key.into());
        }
    }
}

/// Whether the progress record of a node that may have been [held](hold) was garbled, emptied or removed.
fn has_lost_its_record(profile: &Profile, node: &Node) -> bool {
    let keys = profile.keys();
    let cordon_record = node.annotations.get(&keys.cordon).filter(|record| *record != LENT);
    // On a node of NVIDIA's operator, which has never been put in a pool, a person has written the record.
    let is_inherited = node.annotations.is_true(&keys.enabled) && !node.labels.contains(&keys.pool);
    match node.annotations.get(&keys.progress).map(serde_json::from_str::<Progress>) {
        None => cordon_record == Some("false") && !is_inherited,
        Some(Ok(progress)) => cordon_record.is_some() && progress.started.is_none(),
        Some(Err(_)) => {
            cordon_record.is_some() || node.labels.get(&keys.state) != Some(UpgradeState::Required.as_str())
        }
    }
}

/// Removes the annotations that NVIDIA's operator left on a node in mid-upgrade. They cannot show that a cordon
/// is that operator's, since a person may have added theirs to it. So it stays, unless a person has written the record.
pub(crate) fn clear_predecessor(profile: &Profile, node: &Node, patch: &mut NodePatch) {
    for key in profile.predecessor_annotations() {
        patch.annotate(node, key, None);
    }
}

/// Removes every trace of an upgrade of NVIDIA's GPU driver from a node: the state label, the annotations,
/// the taint and the planner's cordon. Anyone else's cordon stays.
pub fn forget(node: &Node) -> NodePatch {
    Profile::nvidia().forget(node)
}

impl Profile {
    /// [`forget`] for this profile's driver. `node` must come from [`Profile::read_node`].
    pub fn forget(&self, node: &Node) -> NodePatch {
        self.forget_as(node, &Standing::under(self, node))
    }

    /// The same, for a caller that knows more of the node than its labels and annotations say.
    pub fn forget_as(&self, node: &Node, standing: &Standing) -> NodePatch {
        let keys = self.keys();
        let mut patch = release(self, node, standing);
        patch.label(node, &keys.state, None);
        for key in [&keys.enabled, &keys.requested, &keys.safe_load, &keys.next, &keys.last, &keys.group] {
            remove_annotation(node, key, &mut patch);
        }
        patch
    }
}

pub(crate) fn is_lent(profile: &Profile, node: &Node) -> bool {
    node.annotations.get(&profile.keys().cordon) == Some(LENT)
}

/// Whether the node is cordoned and has the planner's record of that.
fn is_held(profile: &Profile, node: &Node) -> bool {
    node.unschedulable && node.annotations.contains(&profile.keys().cordon)
}

/// Only NVIDIA's driver shares its cordon with driver-manager, whose record is an `nvidia.com` key.
fn set_cordon(profile: &Profile, node: &Node, patch: &mut NodePatch) {
    if profile.is_nvidia() {
        cordon::cordon(node, Holder::Operator, patch);
    } else {
        cordon::cordon_under(node, &profile.keys().cordon, patch);
    }
}

fn lift_cordon(profile: &Profile, node: &Node, patch: &mut NodePatch) {
    if profile.is_nvidia() {
        cordon::release(node, Holder::Operator, patch);
    } else {
        cordon::release_under(node, &profile.keys().cordon, patch);
    }
}
