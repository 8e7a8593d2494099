//! The rules for a fleet as a whole: pause, maintenance windows, canaries, halting and rolling back.

mod canary;
mod completion;
mod failure;
mod gate;
mod losses;
mod removal;
mod requests;

use gpu_driver_api::{Reason, Rollout, RolloutPhase};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use self::canary::Canaries;
pub(crate) use self::failure::have_failed;
pub(crate) use self::gate::Gate;
use self::gate::OnlyCanaries;
use crate::group::Group;
use crate::outcome::Report;
use crate::release::DEFAULTS;
use crate::roster::Roster;
use crate::window::{Opening, opening};

/// Fills in `report.rollout`, and says which nodes may start. `queue` must be sorted and `report.tally` counted.
pub(crate) fn update<'a>(
    roster: Roster<'a>,
    queue: &[usize],
    groups: &[Group],
    report: &mut Report,
) -> Gate<'a> {
    report.rollout = stored_or_new(roster);
    let asked = requests::update(roster, queue, report);
    losses::update(roster, &mut report.rollout);
    // Going back to a working driver waits for no window and no canary.
    let goes_back = roster.release.is_rolled_back() || report.rollout.reverts == Some(true);
    let is_urgent = goes_back || asked.expedite;
    let mut gate = Gate { rolling_back: goes_back, skips_idle_wait: is_urgent, ..Gate::default() };
    let is_open = check_windows(roster, !is_urgent, report);
    let (mut halted, mut is_drivers_fault) = (None, false);
    if !roster.release.is_rolled_back() {
        let canaries = canary::update(roster, queue, groups, report);
        gate.canaries =
            canaries.as_ref().map(|canaries| canary::admissible(roster, canaries, &report.rollout));
        // A driver that may have taken down the only nodes that have it goes no further until one is back.
        if !roster.driver_works
            && roster.all().any(|entry| entry.driver.is_down && !entry.driver.is_set_aside)
        {
            gate.canaries.get_or_insert(OnlyCanaries::none(Reason::WaitingForCanary));
        }
        let is_aborted = asked.abort || report.rollout.aborted == Some(true);
        decide_phase(roster, canaries.as_ref(), is_aborted, report);
        // If giving a node back ended the halt, it would start and fail again for ever.
        let bearable = roster.policy.max_failed.filter(|_| canaries.is_none()).unwrap_or(0);
        is_drivers_fault = is_aborted
            || failure::count_against_driver(roster, &report.rollout) > bearable
            || failure::broken(roster).is_some();
        let has_stopped =
            matches!(report.rollout.phase, Some(RolloutPhase::Halted | RolloutPhase::RolledBack));
        halted = has_stopped.then_some(Reason::Halted);
    }
    gate.leaving = removal::update(roster, queue, report);
    let paused = (roster.policy.paused || asked.pause).then_some(Reason::Paused);
    let outside_windows = (!is_open && !is_urgent).then_some(Reason::OutsideWindow);
    // A rollout that has gone back ignores the windows for good, and other restarts must not.
    let others_wait = !is_open && !asked.expedite;
    report.closed = paused.or(others_wait.then_some(Reason::OutsideWindow));
    gate.closed_to_other_work = report.closed;
    gate.closed = halted.or(paused).or(outside_windows);
    gate.closed_to_named = halted.or(outside_windows);
    gate.closed_to_failed = halted.filter(|_| is_drivers_fault).or(paused).or(outside_windows);
    gate
}

/// The stored rollout if it is still the current one. A new one inherits only the driver to roll back to,
/// any removal, and the record of the annotations that have been seen.
fn stored_or_new(roster: Roster) -> Rollout {
    let release = roster.release;
    let mut rollout = release.current().cloned().unwrap_or_else(|| {
        let mut new = Rollout::default();
        new.id = Some(format!("{}-{}", release.revision, roster.now.as_second()));
        new.revision = Some(release.revision.into());
        let before = release.stored.cloned().unwrap_or_default();
        let is_reverted = before.revision.is_some()
            && before.revision != new.revision
            && before.last_ready.as_ref().is_some_and(|last| last.revision == new.revision);
        new.reverts = is_reverted.then_some(true);
        (new.last_ready, new.pause) = (before.last_ready, before.pause);
        (new.expedite, new.abort) = (before.expedite, before.abort);
        (new.selector, new.removal) = (before.selector, before.removal);
        new.defaults = Some(DEFAULTS);
        new
    });
    if rollout.reverts == Some(true) && roster.policy.canary.is_some() {
        rollout.canaries_passed = Some(true);
    }
    rollout.version = Some(release.version).filter(|version| !version.is_empty()).map(Into::into);
    rollout.retried = release.retry.map(Into::into);
    rollout.next_window = None;
    rollout
}

/// Says whether the maintenance windows let nodes start now, and asks for a new plan when that changes.
fn check_windows(roster: Roster, holds_rollout: bool, report: &mut Report) -> bool {
    match opening(&roster.policy.windows, roster.now) {
        Opening::Open { until } => {
            report.wake(until);
            true
        }
        Opening::Closed { next } => {
            report.rollout.next_window = next.filter(|_| holds_rollout).map(Time);
            report.wake(next);
            false
        }
    }
}

fn decide_phase(roster: Roster, canaries: Option<&Canaries>, is_aborted: bool, report: &mut Report) {
    let rollout = &mut report.rollout;
    let running_phase = canaries.map_or(RolloutPhase::Progressing, |canaries| canaries.phase);
    rollout.message = None;
    let is_complete = completion::is_complete(roster, rollout, running_phase);
    let can_roll_back = roster.release.can_roll_back;
    rollout.aborted = (is_aborted && (can_roll_back || !is_complete)).then_some(true);
    if is_aborted && can_roll_back {
        rollout.phase = Some(RolloutPhase::RolledBack);
        rollout.message = Some("the rollout was aborted".into());
    } else if is_aborted && !is_complete {
        rollout.phase = Some(RolloutPhase::Halted);
        rollout.message = Some("the rollout was aborted, and there is no other driver to go back to".into());
    } else if let Some(cause) = failure::why_roll_back(roster, canaries, rollout) {
        rollout.phase = Some(RolloutPhase::RolledBack);
        rollout.message = Some(cause);
    } else if let Some(cause) = failure::why_halt(roster, canaries, rollout) {
        rollout.phase = Some(RolloutPhase::Halted);
        rollout.message = Some(cause);
    } else if is_complete {
        completion::mark_complete(roster, rollout);
        // Maintenance can be expedited too.
        if roster.all().all(|entry| entry.due.is_empty()) {
            requests::end_with_rollout(roster, report);
        }
    } else {
        rollout.phase = Some(running_phase);
    }
}
