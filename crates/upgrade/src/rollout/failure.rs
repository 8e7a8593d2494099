//! What starts a rollback, and what halts a rollout.

use gpu_driver_api::{Reason, RolloutPhase};

use super::canary::Canaries;
use crate::budget::Budget;
use crate::context::Context;
use crate::fleet::{Member, MemberIndex};
use crate::outcome::Plan;
use crate::progress::Progress;

/// Why the fleet must go back to the last driver that worked, if it must.
///
/// That takes `onFailure: Rollback`, a driver to go back to, and a fault of the new driver itself: on one
/// canary, or on more nodes than `maxFailedNodes` (unset, on any). A node that cannot be emptied is no such fault.
pub(super) fn why_roll_back(cx: Context, canaries: Option<&Canaries>, failed_nodes: usize) -> Option<String> {
    if !cx.policy.rolls_back || !cx.fleet.release.can_roll_back {
        return None;
    }
    let bad_canary = canaries.and_then(|canaries| canaries.with_bad_driver);
    let member = bad_canary.or_else(|| first_of_too_many_driver_failures(cx, failed_nodes))?;
    let cause = match member.driver_pod {
        Some(pod) if !pod.ready => pod.why_not_ready(),
        _ => member.standing.progress.as_deref().map(failed_check).unwrap_or_default(),
    };
    Some(format!("the new driver failed on {}: {cause}", member.node.name))
}

/// The rollback clears the node's own record, so the rollout's message is where this is kept.
fn failed_check(progress: &Progress) -> String {
    let of_test = progress.tests.as_ref().and_then(|tests| tests.latest.as_ref()?.failure.clone());
    match (progress.failure, of_test, progress.gpus) {
        (Some(Reason::TestFailed), Some(failure), _) => failure,
        (Some(Reason::GpusMissing), _, Some(before)) => format!("not all of its {before} GPUs came back"),
        (Some(Reason::NodeUnhealthy), ..) => "one of validation.unhealthyConditions turned True".into(),
        _ => "validation did not pass".into(),
    }
}

fn first_of_too_many_driver_failures<'a>(cx: Context<'_, 'a>, failed_nodes: usize) -> Option<&'a Member<'a>> {
    if failed_nodes == 0 {
        return None;
    }
    let failures: Vec<_> = cx.fleet.members.iter().filter(|member| member.new_driver_failed()).collect();
    let tolerated = cx.policy.max_failed.unwrap_or(0);
    if failures.len() > tolerated { failures.first().copied() } else { None }
}

/// Why no more nodes may start: a canary has failed, or more nodes than `maxFailedNodes`, for any reason.
pub(super) fn why_halt(cx: Context, canaries: Option<&Canaries>, failed_nodes: usize) -> Option<String> {
    if let Some(canary) = canaries.and_then(|canaries| canaries.with_bad_driver.or(canaries.failed)) {
        return Some(format!("canary {} has failed", canary.node.name));
    }
    let limit = cx.policy.max_failed?;
    (failed_nodes > limit).then(|| format!("{failed_nodes} nodes have failed, and maxFailedNodes is {limit}"))
}

/// Failed nodes stay cordoned and, without `maxFailedNodes`, keep their slots. When that leaves no node
/// upgrading and none able to start, the rollout is reported as halted. Call this after admission.
pub(crate) fn halt_if_failures_hold_every_slot(
    cx: Context,
    budget: &Budget,
    queue: &[MemberIndex],
    plan: &mut Plan,
) {
    let failed_nodes = plan.tally.failed;
    let none_can_start = queue.is_empty() || budget.free_slots() == 0;
    let is_stuck = failed_nodes > 0 && budget.upgrading() == 0 && none_can_start;
    if is_stuck && needs_more_slots(queue, plan) && !cx.fleet.is_settling() {
        plan.rollout.phase = Some(RolloutPhase::Halted);
        plan.rollout.message = Some(format!("{failed_nodes} nodes have failed, and no other can start"));
    }
}

/// Whether the rollout would go on if it had slots. While canaries soak, for example, it would not.
fn needs_more_slots(queue: &[MemberIndex], plan: &Plan) -> bool {
    let lacks_slot = |reason| matches!(reason, Reason::WaitingForSlot | Reason::TooManyUnavailable);
    match plan.rollout.phase {
        Some(RolloutPhase::Progressing) => true,
        Some(RolloutPhase::Canary) => {
            !queue.is_empty() && plan.waits.iter().any(|wait| lacks_slot(wait.reason))
        }
        _ => false,
    }
}
