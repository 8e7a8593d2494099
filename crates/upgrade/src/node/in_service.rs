//! Watching a node from its release until the rollout is complete. What breaks then is the new driver's fault too.

use gpu_driver_api::Reason;
use gpu_driver_model::{NodePatch, Second};
use jiff::Timestamp;

use super::state::NodeUpgrade;
use crate::context::Context;
use crate::fleet::Member;
use crate::next::Next;
use crate::outcome::Action;
use crate::policy::Mode;
use crate::progress::{Progress, deadline};
use crate::trail::{LastUpgrade, run_of};
use crate::{checks, cordon};

/// The record of a node that the running rollout has released on its driver. One that is skipped, or that another
/// tool has claimed, says nothing about that driver.
pub(super) fn release_record(cx: Context, member: &Member) -> Option<LastUpgrade> {
    let (rollout, standing) = (cx.fleet.release.running()?, member.standing);
    let is_watched = cx.policy.mode == Mode::Automatic
        && cx.has_new_driver(member)
        && !(member.has_slot() || standing.skip || standing.claim.is_some());
    let last = is_watched.then(|| LastUpgrade::of(member.node, &cx.keys().last)).flatten()?;
    (last.upgraded && Some(&last.rollout) == rollout.id.as_ref()).then_some(last)
}

pub(super) fn is_down(member: &Member) -> bool {
    member.node.not_ready || !member.has_ready_pod()
}

/// When a node that is down has had the time that a reboot takes. One that a person has cordoned may take any time.
fn overdue_at(cx: Context, member: &Member) -> Option<Timestamp> {
    if member.node.unschedulable {
        return None;
    }
    let of_pod = || member.live_pod().filter(|pod| !pod.ready)?.driver.as_ref()?.unready_since;
    deadline(member.node.not_ready_since.or_else(of_pod)?.timestamp(), cx.policy.restart_timeout)
}

/// When it will count as broken, unless it comes back.
pub(super) fn breaks_at(cx: Context, member: &Member) -> Option<Timestamp> {
    overdue_at(cx, member).filter(|at| cx.now < *at && release_record(cx, member).is_some())
}

fn breakage(cx: Context, member: &Member) -> Option<(Reason, String)> {
    let last = release_record(cx, member).filter(|_| !member.standing.being_removed)?;
    let pod = member.live_pod();
    let has_crashed = run_of(member)
        .is_some_and(|(run, restarts)| run == last.run && restarts > last.restarts)
        || pod.and_then(|pod| pod.driver.as_ref()).is_some_and(|driver| driver.is_crash_looping());
    let is_overdue = overdue_at(cx, member).is_some_and(|at| at <= cx.now);
    let cause = match pod {
        _ if is_overdue && member.node.not_ready => "the node has stopped being ready".into(),
        Some(pod) if has_crashed && pod.ready => format!("pod {} has crashed and restarted", pod.name),
        Some(pod) if has_crashed || is_overdue => pod.why_not_ready(),
        _ => {
            let condition =
                cx.policy.checks.raised_since(member.node, Some(pod.filter(|pod| pod.ready)?.started?))?;
            return Some((Reason::NodeUnhealthy, checks::describe(condition)));
        }
    };
    Some((Reason::FailedInService, format!("after its release, {cause}")))
}

/// Cordons and fails a node that has broken. Its jobs stay. The step needs a slot.
pub(super) fn fail_if_broken<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Next<'a>> {
    let (reason, cause) = breakage(cx, member)?;
    let mut upgrade = NodeUpgrade::new(cx, member);
    let driver_started = member.live_pod().and_then(|pod| pod.started).map(Second::timestamp);
    upgrade.progress = Progress {
        started: Some(cx.now),
        replaced: driver_started.or(Some(Timestamp::UNIX_EPOCH)),
        keeps_jobs: true,
        cause: cause.clone(),
        ..Progress::default()
    };
    upgrade.count_gpus();
    upgrade.note_group();
    let mut patch = NodePatch::default();
    cordon::hold(cx.profile(), member.node, &mut upgrade.progress, &mut patch);
    cx.policy.marks.put(cx.keys(), member.node, &mut patch);
    let mut next = upgrade.fail(reason, cause);
    if let Some(Action::Patch { patch: of_failure, .. }) = &mut next.action {
        of_failure.merge(patch);
    }
    Some(next)
}
