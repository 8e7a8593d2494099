//! The nodes that need an upgrade and have not started: which may queue, in which order, and which start now.

mod admission;
mod idle;
mod labels;
mod pre_pull;

use gpu_driver_api::Reason;

pub(crate) use self::admission::{Admission, Turn};
pub(crate) use self::labels::{queued_patch, up_to_date_patch};
use crate::context::Context;
use crate::fleet::{Member, MemberIndex};
use crate::mode;
use crate::verdict::Verdict;

/// Why a node that needs an upgrade cannot have one, however many slots are free.
pub(crate) fn why_ineligible<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Verdict<'a>> {
    // This comes first because an autoscaler's taint also causes a hold, which would explain less.
    if member.standing.being_removed {
        return Some(Verdict::wait(Reason::NodeBeingRemoved));
    }
    if let Some(hold) = member.hold.or(cx.fleet.hold) {
        return Some(Verdict::held(hold));
    }
    if member.node.not_ready {
        return Some(Verdict::wait(Reason::NodeNotReady));
    }
    if member.standing.skip {
        return Some(Verdict::wait(Reason::Skipped));
    }
    match mode::forbids(cx, member)? {
        Reason::WaitingForIdle => Some(idle::waiting_for_jobs_to_end(cx, member)),
        reason => Some(Verdict::wait(reason)),
    }
}

/// Puts the queue in the policy's order. Nodes that tie stay in the order of their names.
pub(crate) fn sort(cx: Context, queue: &mut [MemberIndex]) {
    if cx.policy.order == gpu_driver_api::Order::IdleFirst {
        queue.sort_by_cached_key(|index| cx.device_pods(cx.fleet.member(*index)).count());
    }
}
