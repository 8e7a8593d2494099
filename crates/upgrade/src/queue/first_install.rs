//! Nodes whose first driver has yet to come up. They get no state label until it has, which is how they are known.
//!
//! One that does not come up counts as failed. It was never cordoned, so it holds no slot and halts nothing.

use gpu_driver_api::Reason;
use gpu_driver_model::Pod;
use jiff::Timestamp;

use crate::context::Context;
use crate::fleet::Member;
use crate::outcome::{Plan, Wait};
use crate::policy::Mode;
use crate::progress::deadline;
use crate::together::group_of;
use crate::verdict::Verdict;

/// Whether no driver has been seen ready on the node.
pub(super) fn is_under_way(member: &Member) -> bool {
    let standing = member.standing;
    standing.state.is_none()
        && !member.has_ready_pod()
        && !(standing.unknown_state
            || standing.is_admitted()
            || standing.is_asked_to_empty()
            || member.admitting)
}

/// The pod that is to come up. On a node that is down, it has no chance to.
fn awaited_pod<'a>(member: &Member<'a>) -> Option<&'a Pod> {
    member.live_pod().filter(|_| is_under_way(member) && !member.node.not_ready)
}

fn due_at(cx: Context, pod: &Pod) -> Option<Timestamp> {
    let driver = pod.driver.as_deref()?;
    // Without automatic upgrades no node has a label, and an old pod that has restarted may be just rebooting.
    let may_have_worked = cx.policy.mode != Mode::Automatic && driver.restarts > 0;
    deadline(driver.created.filter(|_| !may_have_worked)?, cx.policy.restart_timeout)
}

/// Why the node's first install has failed, if it has. The limits are those of an upgrade.
pub(crate) fn failure(cx: Context, member: &Member) -> Option<Reason> {
    let pod = awaited_pod(member)?;
    let driver = pod.driver.as_deref()?;
    if driver.is_crash_looping() {
        return Some(Reason::DriverCrashLooping);
    }
    let reason = if driver.pull_failed { Reason::ImagePullFailed } else { Reason::RestartTimedOut };
    due_at(cx, pod).is_some_and(|due| due <= cx.now).then_some(reason)
}

/// A node that has yet to run the proven driver is no fair trial of a new one, so it does not queue. It does
/// if that driver cannot start on it and there is no better node, or its group could not go without it.
pub(super) fn sits_out_trial<'a>(cx: Context, member: &Member) -> Option<Verdict<'a>> {
    if !member.on_trial || !is_under_way(member) {
        return None;
    }
    let is_stuck = |member: &Member| {
        let driver = awaited_pod(member).and_then(|pod| pod.driver.as_deref());
        driver.is_some_and(|driver| driver.pull_failed) || failure(cx, member).is_some()
    };
    // Where no driver starts in a whole pool, as on an OS without an image, another pool's trial stands for its own.
    let cannot_start = member.live_pod().and_then(|pod| pod.driver.as_deref());
    let cannot_start = cannot_start.is_some_and(|driver| driver.pull_failed || driver.is_crash_looping());
    let is_better = |other: &Member| {
        (cannot_start || other.pool == member.pool) && other.takes_part_in_rollout() && !is_stuck(other)
    };
    let can_be_spared = || group_of(cx, member).is_none() && cx.fleet.members.iter().any(is_better);
    let sits_out = !is_stuck(member) || can_be_spared();
    let detail = "it gets the proven driver first, and is upgraded later";
    sits_out.then(|| Verdict::wait_with(Reason::DriverNotReady, detail))
}

/// Counts the failed ones and gives their reasons. Call this last, so that no budget or halt goes by them.
pub(crate) fn report_failures(cx: Context, plan: &mut Plan) {
    let mut failures = Vec::new();
    for index in cx.fleet.indexes() {
        let member = cx.fleet.member(index);
        let Some(pod) = awaited_pod(member) else { continue };
        match failure(cx, member) {
            Some(reason) => failures.push(Wait::new(index.into(), reason, pod.why_not_ready())),
            None => plan.wake(due_at(cx, pod)),
        }
    }
    if failures.is_empty() {
        return;
    }
    plan.failed_installs = failures.iter().map(|wait| wait.member).collect();
    plan.tally.failed += failures.len();
    plan.tally.failed_installs = failures.len();
    plan.waits.retain(|wait| plan.failed_installs.binary_search(&wait.member).is_err());
    plan.waits.extend(failures);
}
