//! The state label, record and taint of a node that is not in an upgrade. Each function gives `None`
//! without building a patch when the node is as it should be, which nearly all nodes are in any plan.

use gpu_driver_api::UpgradeState;
use gpu_driver_api::keys::REBOOT;
use gpu_driver_model::NodePatch;

use super::first_install;
use crate::context::Context;
use crate::cordon;
use crate::fleet::Member;
use crate::keys::remove_annotation;
use crate::maintenance::requests;
use crate::policy::Mode;
use crate::progress::Progress;

/// Unlike any other effect, this keeps no pod from running.
const STEER_AWAY: &str = "PreferNoSchedule";

/// Which taints a queued node is due.
#[derive(Clone, Copy)]
pub(super) struct Taints {
    /// It steers new pods to upgraded nodes.
    pub(super) outdated: bool,
    /// Once given, it stays until the node starts.
    pub(super) waiting_for_idle: bool,
}

/// Labels a node `upgrade-required`. Its taints come in the same patch.
pub(super) fn queued_patch<'a>(
    cx: Context<'_, 'a>,
    member: &Member<'a>,
    taints: Taints,
) -> Option<NodePatch> {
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
    let steers_away = taints.outdated
        && !standing.skip
        && cx.must_be_emptied(member)
        && (!cx.spares_jobs(member) || member.has_tasks());
    let loan_has_ended =
        cordon::is_lent(cx.profile(), node) && !(standing.claim.is_some() && node.unschedulable);
    if shows_as_queued
        && !loan_has_ended
        && tainted_at.is_some() == wants_taint
        && standing.steers_away == steers_away
    {
        return None;
    }

    let mut patch = cordon::release(cx.profile(), node, standing);
    member.keep_manual_request(keys, &mut patch);
    let queued = Progress {
        since: recorded.map_or(cx.now, |progress| progress.since),
        driverless: member.is_driverless(),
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
pub(super) fn up_to_date_patch(cx: Context, member: &Member) -> Option<NodePatch> {
    let has_had_driver = member.standing.state == Some(UpgradeState::Done) || member.has_ready_pod();
    let is_labelled = cx.policy.mode == Mode::Automatic && has_had_driver && !member.is_driverless();
    let mut patch = only_label(cx, member, is_labelled.then_some(UpgradeState::Done));
    // Left on, it would send the node first in some later rollout.
    if member.standing.next.is_some() {
        remove_annotation(member.node, &cx.keys().next, patch.get_or_insert_default());
    }
    if member.maintenance.is_some() && requests::reboot(member.node) == Ok(requests::Reboot::Met) {
        patch.get_or_insert_default().annotate(member.node, REBOOT, None);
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
