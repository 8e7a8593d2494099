//! The state label, record and taint of a node that is not in an upgrade. Each function gives `None`
//! without building a patch when the node is as it should be, which nearly all nodes are in any plan.

use gpu_driver_api::UpgradeState;
use gpu_driver_model::NodePatch;

use crate::context::Context;
use crate::cordon;
use crate::fleet::Member;
use crate::policy::Mode;
use crate::progress::Progress;

/// Labels a node `upgrade-required`. If it `waits_for_idle` it is tainted too, and stays so until it starts.
pub(crate) fn queued_patch(cx: Context, member: &Member, waits_for_idle: bool) -> Option<NodePatch> {
    if cx.policy.mode != Mode::Automatic {
        return only_label(cx, member, None);
    }
    let (node, standing, keys) = (member.node, member.standing, cx.keys());
    let recorded = standing.progress.as_deref();
    let tainted_at = recorded.and_then(|progress| progress.tainted);
    let wants_taint =
        cx.policy.wait_for_idle.is_some() && !standing.skip && (waits_for_idle || tainted_at.is_some());
    let shows_as_queued = standing.state == Some(UpgradeState::Required) && recorded.is_some();
    if shows_as_queued && tainted_at.is_some() == wants_taint {
        return None;
    }

    let mut patch = cordon::release(cx.profile(), node, standing);
    member.keep_manual_request(keys, &mut patch);
    let queued = Progress {
        since: recorded.map_or(cx.now, |progress| progress.since),
        tainted: wants_taint.then(|| tainted_at.unwrap_or(cx.now)),
        ..Progress::default()
    };
    queued.write(keys, node, UpgradeState::Required, &mut patch);
    patch.taint(node, &keys.waiting_for_idle, wants_taint.then_some("PreferNoSchedule"));
    Some(patch)
}

/// Labels a node that needs no upgrade `upgrade-done`, if upgrades are automatic and it has had a driver pod.
pub(crate) fn up_to_date_patch(cx: Context, member: &Member) -> Option<NodePatch> {
    let has_had_driver = member.driver_pod.is_some() || member.standing.state.is_some();
    let is_labelled = cx.policy.mode == Mode::Automatic && has_had_driver;
    only_label(cx, member, is_labelled.then_some(UpgradeState::Done))
}

/// Leaves the node with this state label, or none, and with nothing else from an upgrade.
fn only_label(cx: Context, member: &Member, state: Option<UpgradeState>) -> Option<NodePatch> {
    if member.standing.state == state && !member.standing.has_traces {
        return None;
    }
    let mut patch = cordon::release(cx.profile(), member.node, member.standing);
    patch.label(member.node, &cx.keys().state, state.map(UpgradeState::as_str));
    Some(patch)
}
