//! The nodes that need an upgrade and have not started: which may queue, in which order, and which start now.

mod admission;
mod batch_admission;
mod batches;
mod first_install;
mod idle;
mod jobs;
mod labels;
mod order;
mod pre_pull;

use gpu_driver_api::Reason;

pub(crate) use self::admission::{Admission, Turn};
pub(crate) use self::batches::{Batches, leave_out_groups};
pub(crate) use self::first_install::{failure as install_failure, report_failures as report_failed_installs};
pub(crate) use self::jobs::Jobs;
pub(crate) use self::labels::{Taints, queued_patch, steers_jobs, up_to_date_patch};
pub(crate) use self::order::sort;
use crate::context::Context;
use crate::fleet::Member;
use crate::verdict::Verdict;
use crate::{mode, node};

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
    if let Some(verdict) = first_install::sits_out_trial(cx, member) {
        return Some(verdict);
    }
    match mode::forbids(cx, member) {
        Some(Reason::WaitingForIdle) => Some(idle::waiting_for_jobs_to_end(cx, member)),
        Some(reason) => Some(Verdict::wait(reason)),
        None => node::why_not_emptiable(cx, member),
    }
}
