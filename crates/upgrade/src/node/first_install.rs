//! Nodes whose first driver has yet to come up. They get no state label until it has, which is how they are known.
//!
//! One that does not come up counts as failed. It was never cordoned, so it holds no slot and halts nothing.

use gpu_driver_api::Reason;
use gpu_driver_model::{Phase, Pod};
use jiff::Timestamp;

use super::together::group_of;
use crate::context::Context;
use crate::entry::StandIn;
use crate::fleet::Member;
use crate::next::Next;
use crate::policy::Mode;
use crate::progress::deadline;
use crate::wait::Wait;
use crate::work::Need;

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
pub(super) fn failure(cx: Context, member: &Member) -> Option<Wait> {
    let pod = awaited_pod(member)?;
    let driver = pod.driver.as_deref()?;
    let reason = match due_at(cx, pod) {
        _ if driver.is_crash_looping() => Reason::DriverCrashLooping,
        Some(due) if due <= cx.now && driver.pull_failed => Reason::ImagePullFailed,
        Some(due) if due <= cx.now => Reason::RestartTimedOut,
        _ => return None,
    };
    Some(Wait::new(reason, pod.why_not_ready()))
}

/// When it will have, unless the pod comes up.
pub(super) fn fails_at(cx: Context, member: &Member) -> Option<Timestamp> {
    due_at(cx, awaited_pod(member)?).filter(|_| failure(cx, member).is_none())
}

pub(super) fn is_stuck(cx: Context, member: &Member) -> bool {
    let driver = awaited_pod(member).and_then(|pod| pod.driver.as_deref());
    driver.is_some_and(|driver| driver.pull_failed) || failure(cx, member).is_some()
}

/// A node that has yet to run the proven driver is no fair trial of a new one, so it does not queue.
pub(super) fn sits_out_trial<'a>(cx: Context, member: &Member) -> Option<Next<'a>> {
    (member.on_trial && is_under_way(member) && !is_stuck(cx, member)).then(|| StandIn::wait().into())
}

/// One on which that driver cannot start does queue, unless there is a better node and no group needs it.
pub(super) fn stand_in<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<StandIn> {
    if !member.on_trial || !is_stuck(cx, member) || group_of(cx, member).is_some() {
        return None;
    }
    // Where no driver starts in a whole pool, as on an OS without an image, another pool's trial stands for its own.
    let driver = member.live_pod()?.driver.as_deref()?;
    Some(if driver.pull_failed || driver.is_crash_looping() { StandIn::AnyPool } else { StandIn::SamePool })
}

/// An outdated driver pod that never started serves nobody, so it is deleted without a slot or a cordon.
/// Correcting a mistyped first install then takes effect on all nodes at once. So does a first install that has
/// failed in any other way. During a trial the successor would be the same pod again.
pub(super) fn pod_to_discard<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<&'a Pod> {
    let pod = member.live_pod().filter(|pod| pod.phase == Phase::Pending || failure(cx, member).is_some())?;
    let may_discard = matches!(member.need, Need::Refresh | Need::Restart | Need::Reinstall)
        && !member.on_trial
        && !member.standing.is_asked_to_empty()
        && cx.is_idle(member);
    may_discard.then_some(pod)
}
