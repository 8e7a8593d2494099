//! The nodes that have started, or are to be failed: which go on, and which are given back.

use gpu_driver_api::Reason;

use super::budget::Budget;
use super::in_step;
use crate::entry::{Entry, Harm, Place, Turn};
use crate::group::Group;
use crate::rollout::Gate;
use crate::roster::Roster;
use crate::wait::Wait;

/// Takes broken nodes out of service, holds back nodes that are ahead of their groups, and lets failed ones go on.
pub(super) fn serve<'a>(roster: Roster<'a>, groups: &[Group], budget: &mut Budget<'a>, turns: &mut [Turn]) {
    let is_failed =
        |node: &usize| roster.entries[*node].slot.is_failed && !roster.entries[*node].slot.admitting;
    for group in groups {
        // A group has its slots whole or not at all.
        if group.nodes.iter().any(|node| roster.entries[*node].has_slot() && !is_failed(node)) {
            budget.keep_slots(group.nodes.iter().copied().filter(is_failed));
        }
        budget.note_stalled(in_step::keep_in_step(roster, group, turns));
    }
    fail_broken(roster, budget, turns);
    for group in groups {
        if resume(roster, &group.nodes, budget, turns) {
            budget.keep_slots(
                group.nodes.iter().copied().filter(|it| is_failed(it) && turns[*it] != Turn::TakesSlot),
            );
        }
    }
    for node in 0..turns.len() {
        resume(roster, &[node], budget, turns);
    }
}

/// A node of a group waits until no other group has begun. Each would hold a slot that the other needs to go back.
fn fail_broken<'a>(roster: Roster<'a>, budget: &mut Budget<'a>, turns: &mut [Turn]) {
    let mut group_has_begun =
        roster.all().any(|entry| entry.has_group && entry.has_slot() && !roster.is_excused(entry));
    for (entry, turn) in roster.all().zip(turns).filter(|(entry, _)| entry.place == Place::Broken) {
        if !(entry.has_group && group_has_begun) && budget.take_slot(entry).is_ok() {
            *turn = Turn::TakesSlot;
            group_has_begun |= entry.has_group;
        }
    }
}

/// Gives their turns to the failed ones of these nodes that can go on. Returns whether any does.
fn resume(roster: Roster, nodes: &[usize], budget: &mut Budget, turns: &mut [Turn]) -> bool {
    let can_go_on = |node: &usize| {
        matches!(roster.entries[*node].place, Place::Started { resumes: true, .. })
            && turns[*node] == Turn::Alone
    };
    let (sent, resuming): (Vec<usize>, Vec<usize>) =
        nodes.iter().copied().filter(can_go_on).partition(|node| roster.entries[*node].slot.admitting);
    sent.into_iter().for_each(|node| turns[node] = Turn::TakesSlot);
    let goes_on = !resuming.is_empty() && budget.resume(nodes, &resuming);
    for node in resuming {
        turns[node] = match goes_on {
            true => Turn::TakesSlot,
            false => Turn::wait_with(Reason::WaitingForSlot, "it can go on, and waits for a slot to do so"),
        };
    }
    goes_on
}

/// While no node may start, those that have lost no pod go back to the queue. So does one that has failed to empty,
/// which could otherwise evict its job on any later day. A group goes back whole or not at all.
pub(super) fn give_back(roster: Roster, groups: &[Group], gate: &Gate, turns: &mut [Turn]) {
    let harm = |entry: &Entry| if let Place::Started { harm, .. } = entry.place { Some(harm) } else { None };
    let mut give_back = |nodes: &[usize]| {
        let started = || roster.of(nodes).filter(|entry| harm(entry).is_some());
        let failed = started().find(|entry| entry.slot.is_failed);
        let bearable = if failed.is_some() { Harm::Pods } else { Harm::Nothing };
        let is_to_keep_driver =
            |entry: &Entry| entry.driver.is_leaving.then(|| gate.behind_canaries(entry)).flatten();
        let reason = failed
            .or(started().next())
            .and_then(|entry| gate.closed_to(entry).or_else(|| is_to_keep_driver(entry)));
        let Some(reason) = reason.filter(|_| started().all(|entry| harm(entry) <= Some(bearable))) else {
            return;
        };
        for node in nodes.iter().filter(|node| harm(roster.entries[**node]).is_some()) {
            turns[*node] = Turn::GoesBack(Wait::new(reason, "it still has its driver, so it is given back"));
        }
    };
    groups.iter().for_each(|group| give_back(&group.nodes));
    let is_alone =
        |entry: &Entry| entry.group().is_none_or(|name| groups.iter().all(|group| group.name != name));
    for (node, _) in roster.all().enumerate().filter(|(_, entry)| harm(entry).is_some() && is_alone(entry)) {
        give_back(&[node]);
    }
}
