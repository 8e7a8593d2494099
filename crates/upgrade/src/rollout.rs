//! The rules for a fleet as a whole: pause, maintenance windows, canaries, halting and rolling back.

mod canary;
mod completion;
mod failure;
mod gate;

use gpu_driver_api::{Reason, Rollout, RolloutPhase};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use self::canary::Canaries;
pub(crate) use self::failure::halt_if_failures_hold_every_slot;
pub(crate) use self::gate::Gate;
use crate::context::Context;
use crate::fleet::MemberIndex;
use crate::outcome::Plan;
use crate::window::{Opening, opening};

/// Fills in `plan.rollout`, and says which nodes may start. `queue` must be sorted and `plan.tally` counted.
pub(crate) fn update<'a>(cx: Context<'_, 'a>, queue: &[MemberIndex], plan: &mut Plan) -> Gate<'a> {
    plan.rollout = stored_or_new(cx);
    let mut gate = Gate::default();
    if cx.policy.paused {
        gate.closed = Some(Reason::Paused);
    }
    // Going back to a working driver waits for no window and no canary.
    if cx.fleet.release.is_rolled_back() {
        gate.rolling_back = true;
        return gate;
    }
    if !check_windows(cx, plan) {
        gate.closed.get_or_insert(Reason::OutsideWindow);
    }
    let canaries = canary::update(cx, queue, plan);
    if let Some(canaries) = &canaries {
        gate.canaries = Some(canary::admissible(cx, canaries, &plan.rollout));
    }
    decide_phase(cx, canaries.as_ref(), plan);
    if matches!(plan.rollout.phase, Some(RolloutPhase::Halted | RolloutPhase::RolledBack)) {
        gate.closed = Some(Reason::Halted);
    }
    gate
}

/// The stored rollout if it is still the current one. A new one inherits only the driver to roll back to.
fn stored_or_new(cx: Context) -> Rollout {
    let release = &cx.fleet.release;
    let mut rollout = release.current().cloned().unwrap_or_else(|| {
        let mut new = Rollout::default();
        new.id = Some(format!("{}-{}", release.revision, cx.now.as_second()));
        new.revision = Some(release.revision.into());
        new.last_ready = release.stored.and_then(|stored| stored.last_ready.clone());
        new
    });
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

fn decide_phase(cx: Context, canaries: Option<&Canaries>, plan: &mut Plan) {
    let failed_nodes = plan.tally.failed;
    let rollout = &mut plan.rollout;
    let running_phase = canaries.map_or(RolloutPhase::Progressing, |canaries| canaries.phase);
    rollout.message = None;
    if let Some(cause) = failure::why_roll_back(cx, canaries, failed_nodes) {
        rollout.phase = Some(RolloutPhase::RolledBack);
        rollout.message = Some(cause);
    } else if let Some(cause) = failure::why_halt(cx, canaries, failed_nodes) {
        rollout.phase = Some(RolloutPhase::Halted);
        rollout.message = Some(cause);
    } else if completion::is_complete(cx, rollout, running_phase) {
        completion::mark_complete(cx, rollout);
    } else {
        rollout.phase = Some(running_phase);
    }
}
