//! Where a node is, and what it would do next if there were no other.

use gpu_driver_api::Reason;

use super::state::NodeUpgrade;
use super::{eviction, first_install, idle, in_service};
use crate::context::Context;
use crate::fleet::Member;
use crate::next::Next;
use crate::outcome::Action;
use crate::{cordon, mode};

pub(super) enum Alone<'a> {
    Unknown(Next<'a>),
    Done,
    /// The step that fails it.
    Broken(Next<'a>),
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
    } else if let Some(next) = in_service::fail_if_broken(cx, member) {
        Alone::Broken(next)
    } else if member.has_work() {
        Alone::Waiting(why_left_out(cx, member).or_else(|| why_not_emptied(cx, member)))
    } else {
        Alone::Done
    }
}

/// Why a node takes no part in the rollout for now.
pub(super) fn why_left_out<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Next<'a>> {
    // This comes first because an autoscaler's taint also causes a hold, which would explain less.
    if member.standing.being_removed {
        Some(Next::wait(Reason::NodeBeingRemoved))
    } else if let Some(hold) = member.hold.or(cx.fleet.hold) {
        Some(hold.clone().into())
    } else if let Some(claim) = member.standing.claim {
        Some(Next::wait_with(Reason::NodeClaimed, claim))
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
    let next = if member.has_failed_in_service() {
        Next::wait_with(Reason::FailedInService, upgrade.progress.cause)
    } else if member.is_left_for_a_person() {
        Next::wait_with(Reason::RepairFailed, upgrade.progress.cause)
    } else if let Some(failure) = upgrade.progress.failure.filter(|_| cx.stays_failed(member)) {
        Next::wait_with(failure, "it gets the new contents of its ConfigMap or Secret once it is retried")
    } else if member.has_work() || upgrade.pod_to_delete().is_some() {
        return upgrade.empty_and_replace();
    } else {
        upgrade.await_working_driver()
    };
    if matches!(next.action, Some(Action::Patch { .. })) {
        return next;
    }
    // It is kept cordoned until it works, unless a person has set it aside.
    let mut upgrade = NodeUpgrade::new(cx, member);
    let patch = if member.node.unschedulable || member.standing.skip {
        cordon::refresh_record(cx.profile(), member.node)
    } else {
        upgrade.hold()
    };
    if patch.is_empty() { next } else { next.patching(patch) }
}
