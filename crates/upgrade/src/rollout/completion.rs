//! When a rollout is complete, which makes its driver the one that a later rollout can go back to.

use gpu_driver_api::{Rollout, RolloutPhase};

use crate::entry::Driver;
use crate::release::DEFAULTS;
use crate::roster::Roster;

/// Whether the canaries are done with, and every node that can take part runs the new driver.
pub(super) fn is_complete(roster: Roster, rollout: &Rollout, phase: RolloutPhase) -> bool {
    let drivers = || roster.all().map(|entry| &entry.driver);
    // People skip most nodes to try a driver on a few. That does not make it a driver to roll back to.
    if drivers().any(|driver| driver.is_skipped && driver.awaits_new) {
        return false;
    }
    let is_past_canaries = phase == RolloutPhase::Progressing || rollout.canaries.is_none();
    let all = roster.all().filter(|entry| !roster.is_excused(entry)).map(|entry| &entry.driver);
    // A node that went down on the new driver is waited for, until it is back or has failed.
    let takes_part = |it: &&Driver| (it.takes_part && !it.install_failed) || (it.is_down && !it.is_set_aside);
    let mut taking_part = all.filter(takes_part).peekable();
    is_past_canaries
        && taking_part.peek().is_some()
        && taking_part.all(|driver| driver.is_upgraded && !driver.is_down)
}

pub(super) fn mark_complete(roster: Roster, rollout: &mut Rollout) {
    rollout.phase = Some(RolloutPhase::Complete);
    (rollout.reverts, rollout.on_trial, rollout.lost) = (None, None, None);
    rollout.defaults = Some(DEFAULTS);
    // A driver that every node runs needs no canaries, even if it had none, as after a first install.
    if !roster.all().any(|entry| entry.driver.awaits_new) {
        rollout.canaries_passed = roster.policy.canary.is_some().then_some(true);
    }
}
