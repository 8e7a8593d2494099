//! The rules for a fleet as a whole: pause, maintenance windows, canaries, halting and rolling back.

mod canary;
mod completion;
mod failure;
mod gate;
mod requests;

use gpu_driver_api::{Reason, Rollout, RolloutPhase};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use self::canary::Canaries;
pub(crate) use self::failure::halt_if_failures_hold_every_slot;
pub(crate) use self::gate::Gate;
pub(crate) use self::requests::put_named_first;
use crate::context::Context;
use crate::fleet::MemberIndex;
use crate::outcome::Plan;
use crate::window::{Opening, opening};

/// Fills in `plan.rollout`, and says which nodes may start. `queue` must be sorted and `plan.tally` counted.
pub(crate) fn update<'a>(cx: Context<'_, 'a>, queue: &[MemberIndex], plan: &mut Plan) -> Gate<'a> {
    plan.rollout = stored_or_new(cx);
    let asked = requests::update(cx, queue, plan);
    // Going back to a working driver waits for no window and no canary.
    let goes_back = cx.fleet.release.is_rolled_back() || plan.rollout.reverts == Some(true);
    let is_urgent = goes_back || asked.expedite;
    let mut gate = Gate { rolling_back: goes_back, skips_idle_wait: is_urgent, ..Gate::default() };
    let is_outside_windows = !is_urgent && !check_windows(cx, plan);
    let mut halted = None;
    if !cx.fleet.release.is_rolled_back() {
        let canaries = canary::update(cx, queue, plan);
        gate.canaries = canaries.as_ref().map(|canaries| canary::admissible(cx, canaries, &plan.rollout));
        decide_phase(cx, canaries.as_ref(), asked.abort, plan);
        let has_stopped = matches!(plan.rollout.phase, Some(RolloutPhase::Halted | RolloutPhase::RolledBack));
        halted = has_stopped.then_some(Reason::Halted);
    }
    let paused = (cx.policy.paused || asked.pause).then_some(Reason::Paused);
    let outside_windows = is_outside_windows.then_some(Reason::OutsideWindow);
    // A rollout that has gone back ignores the windows for good, and other restarts must not.
    let others_wait = !asked.expedite && is_closed(cx, plan);
    plan.closed = paused.or(others_wait.then_some(Reason::OutsideWindow));
    gate.closed_to_other_work = plan.closed;
    gate.closed = halted.or(paused).or(outside_windows);
    gate.closed_to_named = halted.or(outside_windows);
    gate
}

/// The stored rollout if it is still the current one. A new one inherits only the driver to roll back to,
/// and the record of the annotations that have been seen.
fn stored_or_new(cx: Context) -> Rollout {
    let release = &cx.fleet.release;
    let mut rollout = release.current().cloned().unwrap_or_else(|| {
        let mut new = Rollout::default();
        new.id = Some(format!("{}-{}", release.revision, cx.now.as_second()));
        new.revision = Some(release.revision.into());
        let before = release.stored.cloned().unwrap_or_default();
        let is_reverted = before.revision.is_some()
            && before.revision != new.revision
            && before.last_ready.as_ref().is_some_and(|last| last.revision == new.revision);
        new.reverts = is_reverted.then_some(true);
        (new.last_ready, new.pause) = (before.last_ready, before.pause);
        (new.expedite, new.abort) = (before.expedite, before.abort);
        new
    });
    if rollout.reverts == Some(true) && cx.policy.canary.is_some() {
        rollout.canaries_passed = Some(true);
    }
    rollout.version = Some(release.version).filter(|version| !version.is_empty()).map(Into::into);
    rollout.retried = release.retry.map(Into::into);
    rollout.next_window = None;
    rollout
}

/// Says whether the maintenance windows let nodes start now, and asks for a new plan when that changes.
fn check_windows(cx: Context, plan: &mut Plan) -> bool {
    match opening(&cx.policy.windows, cx.now) {
        Opening::Open { until } => {
            plan.wake(until);
            true
        }
        Opening::Closed { next } => {
            plan.rollout.next_window = next.map(Time);
            plan.wake(next);
            false
        }
    }
}

fn is_closed(cx: Context, plan: &mut Plan) -> bool {
    let Opening::Closed { next } = opening(&cx.policy.windows, cx.now) else { return false };
    plan.wake(next);
    true
}

fn decide_phase(cx: Context, canaries: Option<&Canaries>, is_aborted: bool, plan: &mut Plan) {
    let failed_nodes = plan.tally.failed;
    let rollout = &mut plan.rollout;
    let running_phase = canaries.map_or(RolloutPhase::Progressing, |canaries| canaries.phase);
    rollout.message = None;
    let is_complete = completion::is_complete(cx, rollout, running_phase);
    let can_roll_back = cx.fleet.release.can_roll_back;
    rollout.aborted = (is_aborted && (can_roll_back || !is_complete)).then_some(true);
    if is_aborted && can_roll_back {
        rollout.phase = Some(RolloutPhase::RolledBack);
        rollout.message = Some("the rollout was aborted".into());
    } else if is_aborted && !is_complete {
        rollout.phase = Some(RolloutPhase::Halted);
        rollout.message = Some("the rollout was aborted, and there is no other driver to go back to".into());
    } else if let Some(cause) = failure::why_roll_back(cx, canaries, failed_nodes) {
        rollout.phase = Some(RolloutPhase::RolledBack);
        rollout.message = Some(cause);
    } else if let Some(cause) = failure::why_halt(cx, canaries, failed_nodes) {
        rollout.phase = Some(RolloutPhase::Halted);
        rollout.message = Some(cause);
    } else if is_complete {
        completion::mark_complete(cx, rollout);
        requests::end_with_rollout(cx, plan);
    } else {
        rollout.phase = Some(running_phase);
    }
}
