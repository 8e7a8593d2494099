//! What nodes mean for each other: which start now, which wait, and how the rollout stands.

mod admission;
mod batch_admission;
mod batches;
mod budget;
mod in_step;
mod jobs;
mod order;
mod preparation;
mod started;

use std::collections::BTreeSet;

use gpu_driver_api::{Reason, RolloutPhase};

use self::admission::Admission;
use self::batches::Batches;
use self::budget::Budget;
use self::jobs::Jobs;
use crate::entry::{Entry, Place, StandIn, Turn};
use crate::group::Group;
use crate::outcome::{Report, Tally};
use crate::policy::Mode;
use crate::rollout;
use crate::roster::Roster;
use crate::wait::Wait;

pub(crate) struct Schedule {
    /// For each node: its turn, and its place in the queue from 1, or else 0.
    pub(crate) turns: Vec<(Turn, usize)>,
    pub(crate) steers_jobs: bool,
    pub(crate) report: Report,
}

pub(crate) fn schedule(roster: Roster) -> Schedule {
    let mut turns = vec![Turn::Alone; roster.entries.len()];
    let mut report = Report { tally: tally(roster), ..Report::default() };
    let (mut budget, groups) = (Budget::new(roster), Group::all(roster));
    // Nodes that have started come first, so that a failed one that can go on gets a slot before the queue.
    started::serve(roster, &groups, &mut budget, &mut turns);

    let mut queue = queue(roster, &mut turns);
    batches::leave_out_groups(roster, &groups, &budget, &mut queue, &mut turns);
    let jobs = Jobs::new(roster, &queue);
    let batches = Batches::new(roster, &queue, &groups, &jobs, budget.most_at_once());
    order::sort(roster, &mut queue, &batches);
    let gate = rollout::update(roster, &queue, &groups, &mut report);
    let mut ranks = vec![0; turns.len()];
    let admission = Admission::new(roster, &gate, &budget, &queue);
    for (rank, (node, turn)) in admission.run(&queue, batches, &mut budget).into_iter().enumerate() {
        (turns[node], ranks[node]) = (turn, rank + 1);
    }
    await_cordons(roster, &groups, &jobs, &mut turns, &mut report);
    started::give_back(roster, &groups, &gate, &mut turns);
    if budget.upgrading() == 0 {
        in_step::break_deadlock(roster, &groups, &mut turns);
    }

    if roster.policy.mode == Mode::Automatic {
        report.tally.slots = budget.free_slots();
    }
    halt_if_failures_hold_every_slot(roster, &budget, &queue, &turns, &mut report);
    // Counted last, so that no budget or halt goes by them.
    report.tally.failed_installs = roster.all().filter(|entry| entry.driver.install_failed).count();
    report.tally.failed += report.tally.failed_installs;
    Schedule { turns: turns.into_iter().zip(ranks).collect(), steers_jobs: gate.steers_jobs(roster), report }
}

fn tally(roster: Roster) -> Tally {
    let mut tally = Tally::default();
    for entry in roster.all() {
        match entry.place {
            Place::Started { .. } if entry.slot.is_failed => tally.failed += 1,
            Place::Started { .. } | Place::Starting => tally.upgrading += 1,
            Place::Waiting(_) => tally.waiting += 1,
            Place::Broken => tally.failed += 1,
            Place::Unknown | Place::Done => {}
        }
    }
    tally
}

/// The nodes that have work and could start, in the order of their names.
fn queue(roster: Roster, turns: &mut [Turn]) -> Vec<usize> {
    let mut fair_pools = None;
    let mut queue = Vec::new();
    for (node, entry) in roster.all().enumerate() {
        let Some(waiting) = entry.waiting() else { continue };
        let has_stand_in = waiting.stand_in.is_some_and(|stand_in| {
            let pools = fair_pools.get_or_insert_with(|| pools_that_can_stand_trial(roster));
            pools.iter().any(|pool| stand_in == StandIn::AnyPool || **pool == *entry.pool)
        });
        if has_stand_in {
            turns[node] = Turn::Waits(StandIn::wait());
        } else if waiting.obstacle.is_none() {
            queue.push(node);
        }
    }
    queue
}

fn pools_that_can_stand_trial<'a>(roster: Roster<'a>) -> BTreeSet<&'a str> {
    roster.all().filter(|entry| entry.driver.can_stand_trial).map(|entry| &*entry.pool).collect()
}

/// Holds back or returns the nodes that have started, for the sake of others that are not cordoned yet.
fn await_cordons(roster: Roster, groups: &[Group], jobs: &Jobs, turns: &mut [Turn], report: &mut Report) {
    let evicts = |entry: &Entry| matches!(entry.place, Place::Started { evicts: true, .. });
    for (node, turn) in jobs.awaiting_cordons(roster, turns) {
        if evicts(roster.entries[node]) && turns[node] == Turn::Alone {
            turns[node] = turn;
        }
    }
    for group in groups {
        let gives_up_at = in_step::gives_up_at(roster, group, turns);
        if gives_up_at.is_none_or(|at| roster.now < at) {
            report.wake(gives_up_at);
            continue;
        }
        for &node in &group.nodes {
            if matches!(roster.entries[node].place, Place::Started { resumes: false, .. }) {
                let detail =
                    format!("the other nodes of group {} cannot start, so it is given back", group.name);
                turns[node] = Turn::GoesBack(Wait::new(Reason::WaitingForGroup, detail));
            }
        }
    }
}

/// Failed nodes stay cordoned and, without `maxFailedNodes`, keep their slots. When that leaves no node
/// upgrading and none able to start, the rollout is reported as halted.
fn halt_if_failures_hold_every_slot(
    roster: Roster,
    budget: &Budget,
    queue: &[usize],
    turns: &[Turn],
    report: &mut Report,
) {
    let failed_nodes = roster.failed().count();
    let none_can_start = queue.is_empty() || budget.free_slots() == 0;
    let is_stuck = failed_nodes > 0 && budget.upgrading() == 0 && none_can_start;
    let lacks_slot =
        |turn: &Turn| matches!(turn.reason(), Some(Reason::WaitingForSlot | Reason::TooManyUnavailable));
    // While canaries soak, for example, it would not go on even with slots.
    let needs_slots = match report.rollout.phase {
        Some(RolloutPhase::Progressing) => true,
        Some(RolloutPhase::Canary) => !queue.is_empty() && turns.iter().any(lacks_slot),
        _ => false,
    };
    if is_stuck && needs_slots && !roster.is_settling {
        report.rollout.phase = Some(RolloutPhase::Halted);
        report.rollout.message =
            Some(format!("{}, and no other can start", rollout::have_failed(failed_nodes)));
    }
}
