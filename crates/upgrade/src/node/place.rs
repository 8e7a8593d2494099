//! Where a node is, and what it would do next if there were no other.

use gpu_driver_api::Reason;

use super::state::NodeUpgrade;
use super::{eviction, first_install, health, idle};
use crate::context::Context;
use crate::fleet::Member;
use crate::next::Next;
use crate::{cordon, mode};

pub(super) enum Alone<'a> {
    Unknown(Next<'a>),
    Done,
    /// The step that fails it.
    Unhealthy(Next<'a>),
    /// With why it cannot queue, if it cannot.
    Waiting(Option<Next<'a>>),
    /// The patch that starts its upgrade has been sent, and this copy of the node is from before.
    Starting,
    Started(Next<'a>),
}

pub(super) fn alone<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Alone<'a> {
    let standing = member.standing;
    if standing.of_other_vendor == cx.profile().is_nvidia() {
        let detail = "it was read for another driver; read it with read_node of the policy's profile";
        Alone::Unknown(Next::wait_with(Reason::UnknownState, detail))
    } else if standing.unknown_state && standing.is_admitted() {
        let label = &cx.keys().state;
        let value = member.node.labels.get(label).unwrap_or_default();
        let detail = format!("a webhook or a person has changed {label} to {value:?} in mid-upgrade");
        Alone::Unknown(Next::wait_with(Reason::UnknownState, detail))
    } else if standing.unknown_state {
        Alone::Unknown(Next::wait(Reason::UnknownState))
    } else if standing.is_admitted() {
        Alone::Started(next_step(cx, member))
    } else if member.admitting {
        Alone::Starting
    } else if member.has_work() {
        Alone::Waiting(why_left_out(cx, member).or_else(|| why_not_emptied(cx, member)))
    } else {
        health::fail_unhealthy_canary(cx, member).map_or(Alone::Done, Alone::Unhealthy)
    }
}

/// Why a node takes no part in the rollout for now.
pub(super) fn why_left_out<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Next<'a>> {
    // This comes first because an autoscaler's taint also causes a hold, which would explain less.
    if member.standing.being_removed {
        Some(Next::wait(Reason::NodeBeingRemoved))
    } else if let Some(hold) = member.hold.or(cx.fleet.hold) {
        Some(hold.clone().into())
    } else if member.node.not_ready {
        Some(Next::wait(Reason::NodeNotReady))
    } else if member.standing.skip {
        Some(Next::wait(Reason::Skipped))
    } else {
        first_install::sits_out_trial(cx, member)
    }
}

fn why_not_emptied<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Next<'a>> {
    match mode::forbids(cx, member) {
        Some(Reason::WaitingForIdle) => Some(idle::waiting_for_jobs_to_end(cx, member)),
        Some(reason) => Some(Next::wait(reason)),
        None => eviction::why_not_emptiable(cx, member),
    }
}

/// The next step of a node whose upgrade is under way or has failed.
fn next_step<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Next<'a> {
    let upgrade = NodeUpgrade::new(cx, member);
    if member.standing.progress.is_none() {
        return upgrade.take_over();
    }
    if member.settling {
        let reason = upgrade.progress.failure.unwrap_or(Reason::Restarting);
        return Next::wait_with(reason, "its DaemonSet is being updated");
    }
    if upgrade.is_told_to_retry() {
        return upgrade.start_again();
    }
    if member.has_work() || upgrade.pod_to_delete().is_some() {
        return upgrade.empty_and_replace();
    }

    let cordon_record = cordon::refresh_record(cx.profile(), member.node);
    let next = upgrade.await_working_driver();
    if next.action.is_none() && !cordon_record.is_empty() {
        return next.patching(cordon_record);
    }
    next
}
