//! What a node does and waits for, once the scheduler has given it its [`Turn`].

use gpu_driver_api::Reason;
use gpu_driver_model::NodePatch;
use jiff::Timestamp;

use super::labels::{Taints, queued_patch, up_to_date_patch};
use super::place::{Alone, alone};
use super::state::NodeUpgrade;
use super::{ailments, first_install, idle, in_service, together};
use crate::context::Context;
use crate::deadlines::earlier;
use crate::entry::Turn;
use crate::fleet::Member;
use crate::maintenance::{self, health};
use crate::next::Next;
use crate::outcome::{Action, Step};
use crate::wait::Wait;
use crate::work::Pull;

/// A patch to a node that is not in an upgrade. The kinds are limited separately, because a caller may
/// put off those for the queue, which must not keep the others out of the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LabelUpdate {
    /// It taints a busy node, or tidies one that needs no upgrade.
    Other,
    /// It only shows that the node is queued.
    Queued,
}

pub(crate) struct Conclusion<'a> {
    /// `None` if it is done.
    pub(crate) wait: Option<Wait>,
    pub(crate) step: Option<Step<'a, &'a str>>,
    pub(crate) labels: Option<(LabelUpdate, NodePatch)>,
    pub(crate) deadline: Option<Timestamp>,
}

pub(crate) fn conclude<'a>(
    cx: Context<'_, 'a>,
    member: &Member<'a>,
    turn: &Turn,
    steers_jobs: bool,
) -> Conclusion<'a> {
    let (mut labels, gathers_until) = (None, maintenance::gathers_until(cx, member));
    let next = match alone(cx, member) {
        Alone::Done => {
            let mut patch = up_to_date_patch(cx, member);
            together::remember_group(cx, member, &mut patch);
            labels = patch.map(|patch| (LabelUpdate::Other, patch));
            maintenance::unmet_request(cx, member).map(Next::from)
        }
        Alone::Waiting(obstacle) => {
            let next = in_queue(cx, member, turn, obstacle);
            let taints = Taints { outdated: steers_jobs, waiting_for_idle: *turn == Turn::WaitsForIdle };
            let starts_clock = taints.waiting_for_idle || gathers_until.is_some();
            let kind = if starts_clock { LabelUpdate::Other } else { LabelUpdate::Queued };
            if next.action.is_none() {
                let mut patch = queued_patch(cx, member, taints);
                together::remember_group(cx, member, &mut patch);
                labels = patch.map(|patch| (kind, patch));
            }
            Some(next)
        }
        Alone::Starting => Some(Next::wait(Reason::Evicting)),
        // It counts as failed meanwhile.
        Alone::Broken(next) if *turn != Turn::TakesSlot => Some(next.wait.into()),
        Alone::Broken(next) | Alone::Unknown(next) => Some(next),
        Alone::Started(next) => Some(under_way(cx, member, turn, next)),
    };

    let since = member.standing.progress.as_ref().map(|progress| progress.since);
    let (wait, action, deadline) = match next {
        Some(next) => (Some(Wait { since, ..next.wait }), next.action, next.deadline),
        None => (None, None, None),
    };
    let takes_slot = *turn == Turn::TakesSlot;
    // The condition comes first, so that it is there whatever becomes of the node. If it is refused, the node goes on.
    let report =
        health::report(cx, member).filter(|_| !member.admitting && (action.is_none() || !member.backing_off));
    let (action, takes_slot) = match report {
        Some(patch) => (Some(Action::Patch { patch, detach: false, transition: None }), false),
        None => (action, takes_slot),
    };
    Conclusion {
        wait: first_install::failure(cx, member).or(wait),
        step: action.map(|action| Step { member: member.node.name.as_str(), action, takes_slot }),
        labels: labels.filter(|(_, patch)| !patch.is_empty() && !member.settling && !member.backing_off),
        deadline: [first_install::fails_at(cx, member), in_service::breaks_at(cx, member), member.changes_at]
            .into_iter()
            .chain([health::changes_at(cx, member), cx.gives_up_on_pod_at(member), gathers_until])
            .fold(deadline, earlier),
    }
}

fn in_queue<'a>(
    cx: Context<'_, 'a>,
    member: &Member<'a>,
    turn: &Turn,
    obstacle: Option<Next<'a>>,
) -> Next<'a> {
    match turn {
        Turn::Alone | Turn::GoesBack(_) => obstacle.unwrap_or_else(|| Next::wait(Reason::WaitingForSlot)),
        Turn::TakesSlot => NodeUpgrade::new(cx, member).start_from_queue(),
        Turn::Waits(wait) => {
            let only_queues = matches!(wait.reason, Reason::WaitingForSlot | Reason::WaitingForCanary);
            match (only_queues && ailments::sends_last(cx, member))
                .then(|| cx.policy.ailment(member))
                .flatten()
            {
                Some(words) => {
                    Next::wait_with(Reason::AlreadyUnhealthy, format!("it goes last, because {words}"))
                }
                None => wait.clone().into(),
            }
        }
        Turn::WaitsForIdle => idle::let_jobs_end(cx, member),
        Turn::Prepares(reason) => Next::wait(*reason).doing(Action::PrePull),
        Turn::CannotPrepare(reason) => match member.pull {
            Pull::Failed(cause) => Next::wait_with(*reason, cause),
            Pull::AwaitsBuilder(node) => {
                Next::wait_with(*reason, format!("node {node} builds the modules for it"))
            }
            Pull::BuildFailed(pod, last_lines) => {
                Next::wait_with(*reason, format!("pod {pod}: {last_lines}"))
            }
            _ => Next::wait(*reason),
        },
        Turn::Discards => {
            let action = first_install::pod_to_discard(cx, member).map(Action::Discard);
            Next { action, ..Next::wait(Reason::Restarting) }
        }
    }
}

fn under_way<'a>(cx: Context<'_, 'a>, member: &Member<'a>, turn: &Turn, next: Next<'a>) -> Next<'a> {
    match turn {
        Turn::Waits(wait) => Next { deadline: next.deadline, ..wait.clone().into() },
        Turn::GoesBack(wait) => {
            Next::from(wait.clone()).patching(NodeUpgrade::new(cx, member).back_to_queue())
        }
        _ => next,
    }
}
