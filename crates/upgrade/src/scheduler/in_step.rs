//! Keeping the nodes of a [`Group`] in step. All are cordoned before any is emptied, all are empty before any
//! loses its driver, and all have passed before any returns to service.
//!
//! Each node's next step is planned as if it were alone, and is then held back if it would get ahead.

use gpu_driver_api::Reason;
use jiff::Timestamp;

use crate::entry::{Entry, Place, Stage, Turn};
use crate::group::Group;
use crate::roster::Roster;

fn stage(entry: &Entry) -> Stage {
    entry.mate.as_ref().map_or(Stage::Uncordoned, |mate| mate.stage)
}

/// Holds back the steps that would take a node ahead of its group. Returns the nodes that so wait for one that has
/// failed or has no slot, and will not free theirs by themselves.
pub(super) fn keep_in_step(roster: Roster, group: &Group, turns: &mut [Turn]) -> Vec<usize> {
    let last = roster.of(&group.nodes).min_by_key(|entry| (stage(entry), !entry.slot.is_failed));
    let Some(last) = last else { return Vec::new() };
    let is_stuck = last.slot.is_failed || !last.has_slot();

    let mut stalled = Vec::new();
    for &node in &group.nodes {
        let entry = roster.entries[node];
        let moves_on = match stage(entry) {
            Stage::Emptying => matches!(entry.place, Place::Started { evicts: true, .. }),
            Stage::Empty | Stage::Passed => true,
            Stage::Uncordoned | Stage::Replacing => false,
        };
        if moves_on && stage(last) < stage(entry) {
            turns[node] = waiting_for(group, last);
            stalled.extend((is_stuck && !entry.slot.is_failed).then_some(node));
        }
    }
    stalled
}

fn waiting_for(group: &Group, last: &Entry) -> Turn {
    let (reason, what) = match stage(last) {
        _ if last.slot.is_failed => (Reason::GroupBlocked, "has failed"),
        Stage::Uncordoned if !last.driver.takes_part => (Reason::GroupBlocked, "cannot start"),
        Stage::Uncordoned => (Reason::WaitingForGroup, "has yet to be cordoned"),
        Stage::Emptying => (Reason::WaitingForGroup, "has yet to be emptied"),
        Stage::Empty | Stage::Replacing | Stage::Passed => (Reason::WaitingForGroup, "has yet to pass"),
    };
    Turn::wait_with(reason, format!("node {} of group {} {what}", last.name, group.name))
}

/// When a group that was cordoned in part, as before a crash, gives its nodes back rather than keep them out of
/// service. `None` if the rest is following, or a driver has been touched.
pub(super) fn gives_up_at(roster: Roster, group: &Group, turns: &[Turn]) -> Option<Timestamp> {
    let (cordoned, rest): (Vec<usize>, Vec<usize>) =
        group.nodes.iter().partition(|node| roster.entries[**node].slot.is_admitted);
    let follows = |node: &usize| {
        let entry = roster.entries[*node];
        turns[*node] == Turn::TakesSlot || entry.slot.admitting || entry.settling
    };
    let mut mates = roster.of(&cordoned).filter_map(|entry| entry.mate.as_ref());
    if rest.is_empty() || rest.iter().any(follows) || !mates.clone().all(|mate| mate.can_go_back) {
        return None;
    }
    // A node that waited any longer for another's cordon would fail, though it has evicted nothing.
    if roster.of(&rest).any(|entry| entry.backing_off) {
        return mates.filter_map(|mate| mate.gives_up_at).min();
    }
    mates.next().map(|_| roster.now)
}

/// Groups that were split before they were groups can hold all the slots between them, each waiting for the rest of
/// its nodes. All but the first then release the nodes that have passed, which mixes no versions that were not mixed.
pub(super) fn break_deadlock(roster: Roster, groups: &[Group], turns: &mut [Turn]) {
    let lacks_slot =
        |turn: &Turn| matches!(turn.reason(), Some(Reason::WaitingForSlot | Reason::TooManyUnavailable));
    let is_stuck = |group: &&Group| {
        group.has_begun(roster)
            && group.nodes.iter().any(|it| !roster.entries[*it].has_slot() && lacks_slot(&turns[*it]))
    };
    let later: Vec<_> = groups.iter().filter(is_stuck).skip(1).flat_map(|group| &group.nodes).collect();
    for &node in later.into_iter().filter(|node| stage(roster.entries[**node]) == Stage::Passed) {
        turns[node] = Turn::Alone;
    }
}
