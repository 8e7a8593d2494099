//! When a rollout is complete, which makes its driver the one that a later rollout can go back to.

use gpu_driver_api::{Rollout, RolloutPhase};

use crate::context::Context;
use crate::fleet::Member;
use crate::queue::install_failure;

/// Whether the canaries are done with, and every node that can take part runs the new driver.
pub(super) fn is_complete(cx: Context, rollout: &Rollout, phase: RolloutPhase) -> bool {
    let members = cx.fleet.members;
    // People skip most nodes to try a driver on a few. That does not make it a driver to roll back to.
    if members.iter().any(|member| member.standing.skip && member.awaits_new_driver()) {
        return false;
    }
    let is_past_canaries = phase == RolloutPhase::Progressing || rollout.canaries.is_none();
    let takes_part =
        |member: &&Member| member.takes_part_in_rollout() && install_failure(cx, member).is_none();
    let mut taking_part = members.iter().filter(takes_part).peekable();
    is_past_canaries && taking_part.peek().is_some() && taking_part.all(|member| member.is_upgraded())
}

pub(super) fn mark_complete(cx: Context, rollout: &mut Rollout) {
    rollout.phase = Some(RolloutPhase::Complete);
    rollout.reverts = None;
    // A driver that every node runs needs no canaries, even if it had none, as after a first install.
    if !cx.fleet.awaits_new_driver() {
        rollout.canaries_passed = cx.policy.canary.is_some().then_some(true);
    }
}
