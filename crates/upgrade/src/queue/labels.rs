//! The state label, record and taint of a node that is not in an upgrade. Each function gives `None`
//! without building a patch when the node is as it should be, which nearly all nodes are in any plan.

use gpu_driver_api::{Order, Reason, RolloutPhase, UpgradeState};
use gpu_driver_model::NodePatch;

use super::first_install;
use crate::context::Context;
use crate::cordon;
use crate::fleet::Member;
use crate::keys::remove_annotation;
use crate::policy::Mode;
use crate::progress::Progress;
use crate::rollout::Gate;

/// Unlike any other effect, this keeps no pod from running.
const STEER_AWAY: &str = "PreferNoSchedule";

/// Which taints a queued node is due.
#[derive(Clone, Copy)]
pub(crate) struct Taints {
    /// See [`steers_jobs`].
    pub(crate) outdated: bool,
    /// Once given, it stays until the node starts.
    pub(crate) waiting_for_idle: bool,
}

/// Whether new pods are steered from queued nodes to upgraded ones. They are not while the new driver is on trial,
/// nor while the rollout stands still for longer than until the next window.
pub(crate) fn steers_jobs(cx: Context, gate: &Gate) -> bool {
    // Failed nodes that hold every slot halt a rollout without closing its gate.
    let was_halted = cx.fleet.release.current().is_some_and(|it| it.phase == Some(RolloutPhase::Halted));
    cx.policy.order == Order::ByJob
        && matches!(gate.closed, None | Some(Reason::OutsideWindow))
        && !gate.awaits_canaries()
        && !was_halted
        && cx.fleet.hold.is_none()
}

/// Labels a node `upgrade-required`. Its taints come in the same patch.
pub(crate) fn queued_patch(cx: Context, member: &Member, taints: Taints) -> Option<NodePatch> {
    if cx.policy.mode != Mode::Automatic || (!taints.waiting_for_idle && first_install::is_under_way(member))
    {
        return only_label(cx, member, None);
    }
    let (node, standing, keys) = (member.node, member.standing, cx.keys());
    let recorded = standing.progress.as_deref();
    let tainted_at = recorded.and_then(|progress| progress.tainted);
    let wants_taint = cx.policy.wait_for_idle.is_some()
        && !standing.skip
        && (taints.waiting_for_idle || tainted_at.is_some());
    let shows_as_queued = standing.state == Some(UpgradeState::Required) && recorded.is_some();
    let steers_away =
        taints.outdated && !standing.skip && cx.must_be_emptied(member) && !member.spares_jobs();
    if shows_as_queued && tainted_at.is_some() == wants_taint && standing.steers_away == steers_away {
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
    patch.taint(node, &keys.waiting_for_idle, wants_taint.then_some(STEER_AWAY));
    patch.taint(node, &keys.outdated, steers_away.then_some(STEER_AWAY));
    Some(patch)
}

/// Labels a node that needs no upgrade `upgrade-done`, if upgrades are automatic and a driver has been ready
/// on it. A pod that restarts later does not take the label away.
pub(crate) fn up_to_date_patch(cx: Context, member: &Member) -> Option<NodePatch> {
    let has_had_driver = member.standing.state == Some(UpgradeState::Done) || member.has_ready_pod();
    let is_labelled = cx.policy.mode == Mode::Automatic && has_had_driver;
    let mut patch = only_label(cx, member, is_labelled.then_some(UpgradeState::Done));
    // Left on, it would send the node first in some later rollout.
    if member.standing.next.is_some() {
        remove_annotation(member.node, &cx.keys().next, patch.get_or_insert_default());
    }
    patch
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
