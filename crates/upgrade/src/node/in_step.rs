//! Keeping the nodes of a [`Group`] in step. All are cordoned before any is emptied, all are empty before any
//! loses its driver, and all have passed before any returns to service.
//!
//! Each node's next step is planned as if it were alone, and is then held back if it would get ahead.

use gpu_driver_api::{Reason, UpgradeState};

use super::state::NodeUpgrade;
use crate::context::Context;
use crate::fleet::{Member, MemberIndex, Need};
use crate::outcome::Action;
use crate::progress::deadline;
use crate::together::Group;
use crate::verdict::Verdict;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Uncordoned,
    Emptying,
    Empty,
    Replacing,
    Passed,
}

/// Whether a node that has started still has its old driver, and could be given back as it is.
fn is_untouched(member: &Member) -> bool {
    member.need != Need::None && member.standing.progress.as_ref().is_some_and(|it| it.replace.is_none())
}

/// How far a node that has started has got, going by its next step.
fn stage(cx: Context, member: &Member, next: &Verdict) -> Stage {
    let restart = Some(UpgradeState::PodRestartRequired.as_str());
    match &next.action {
        Some(Action::Patch { transition: Some(to), .. }) if to.state == UpgradeState::Done => Stage::Passed,
        _ if member.standing.progress.is_none() => Stage::Emptying,
        _ if !is_untouched(member) => Stage::Replacing,
        Some(Action::Patch { patch, .. }) if patch.new_label(&cx.keys().state) == restart => Stage::Empty,
        _ => Stage::Emptying,
    }
}

/// Holds back the steps in `started`, which is in the order of names, that would take a node ahead of its group.
/// Returns the nodes that so wait for one that has failed or has no slot, and will not free theirs by themselves.
pub(crate) fn keep_in_step<'a>(
    cx: Context<'_, 'a>,
    group: &Group,
    started: &mut [(MemberIndex, Verdict<'a>)],
) -> Vec<MemberIndex> {
    let position = |index: &MemberIndex| started.binary_search_by_key(index, |(index, _)| *index).ok();
    let nodes = group.nodes.iter().map(|index| {
        let (member, position) = (cx.fleet.member(*index), position(index));
        (position.map_or(Stage::Uncordoned, |at| stage(cx, member, &started[at].1)), member, position)
    });
    let nodes: Vec<_> = nodes.collect();
    let last = nodes.iter().min_by_key(|(stage, member, _)| (*stage, !member.standing.is_failed()));
    let Some(&(last_stage, last, _)) = last else { return Vec::new() };
    let is_stuck = last.standing.is_failed() || !last.has_slot();

    let mut stalled = Vec::new();
    for &(stage, member, position) in &nodes {
        let Some((index, verdict)) = position.map(|at| &mut started[at]) else { continue };
        let is_ahead = match stage {
            Stage::Emptying => last_stage < stage && matches!(verdict.action, Some(Action::Evict(_))),
            Stage::Empty | Stage::Passed => last_stage < stage,
            Stage::Uncordoned | Stage::Replacing => false,
        };
        if is_ahead {
            *verdict = Verdict { deadline: verdict.deadline, ..waiting_for(group, last, last_stage) };
            stalled.extend((is_stuck && !member.standing.is_failed()).then_some(*index));
        }
    }
    stalled
}

fn waiting_for<'a>(group: &Group, last: &Member, stage: Stage) -> Verdict<'a> {
    let (reason, what) = match stage {
        _ if last.standing.is_failed() => (Reason::GroupBlocked, "has failed"),
        Stage::Uncordoned if !last.takes_part_in_rollout() => (Reason::GroupBlocked, "cannot start"),
        Stage::Uncordoned => (Reason::WaitingForGroup, "has yet to be cordoned"),
        Stage::Emptying => (Reason::WaitingForGroup, "has yet to be emptied"),
        Stage::Empty | Stage::Replacing | Stage::Passed => (Reason::WaitingForGroup, "has yet to pass"),
    };
    Verdict::wait_with(reason, format!("node {} of group {} {what}", last.node.name, group.name))
}

/// Whether a group was cordoned in part, as before a crash, and the rest cannot follow. Unless a driver has been
/// touched, it then gives its nodes back rather than keep them out of service.
pub(crate) fn must_give_up(cx: Context, group: &Group, is_starting: impl Fn(MemberIndex) -> bool) -> bool {
    let nodes = group.nodes.iter().map(|index| (*index, cx.fleet.member(*index)));
    let (cordoned, rest): (Vec<_>, Vec<_>) = nodes.partition(|(_, member)| member.standing.is_admitted());
    // A node that has waited this long for a mate's cordon would fail, though it has evicted nothing.
    let has_waited_enough = cordoned.iter().any(|(_, member)| {
        let since = member.standing.progress.as_ref().map(|progress| progress.since);
        since.and_then(|since| deadline(since, cx.policy.eviction_timeout)).is_some_and(|end| end <= cx.now)
    });
    let may_follow = |(index, member): &(MemberIndex, &Member)| {
        is_starting(*index)
            || member.admitting
            || member.settling
            || (member.backing_off && !has_waited_enough)
    };
    let can_go_back = |member: &Member| {
        is_untouched(member) && member.standing.progress.as_ref().is_some_and(|it| it.has_first_driver())
    };
    !rest.is_empty() && !rest.iter().any(may_follow) && cordoned.iter().all(|(_, member)| can_go_back(member))
}

/// Returns a node of a group that [`must_give_up`] to service and to the queue.
pub(crate) fn give_back<'a>(cx: Context<'_, 'a>, group: &Group, member: &Member<'a>) -> Verdict<'a> {
    let detail = format!("the other nodes of group {} cannot start, so it is given back", group.name);
    Verdict::wait_with(Reason::WaitingForGroup, detail).patching(NodeUpgrade::new(cx, member).back_to_queue())
}
