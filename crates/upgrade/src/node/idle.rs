//! Letting a queued node's jobs end by themselves, in place of evicting them.

use gpu_driver_api::Reason;
use jiff::Timestamp;

use crate::context::Context;
use crate::entry::Patience;
use crate::fleet::Member;
use crate::next::{Next, name_pods};
use crate::progress::deadline;

/// A busy node stays in the queue until `waitForIdleSeconds` after it was tainted, unless someone has asked for it.
pub(super) fn patience<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Patience> {
    let patience = cx.policy.wait_for_idle?;
    let is_urgent = cx.goes_next(member) || member.standing.is_asked_to_empty();
    let end = tainted_at(member).and_then(|tainted| deadline(tainted, Some(patience)));
    (cx.must_be_emptied(member) && !is_urgent && !cx.is_idle(member))
        .then(|| end.map_or(Patience::Open, Patience::Until))
}

fn tainted_at(member: &Member) -> Option<Timestamp> {
    member.standing.progress.as_ref()?.tainted
}

pub(super) fn let_jobs_end<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Next<'a> {
    let deadline = deadline(tainted_at(member).unwrap_or(cx.now), cx.policy.wait_for_idle);
    Next { deadline, ..waiting_for_jobs_to_end(cx, member) }
}

pub(super) fn waiting_for_jobs_to_end<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Next<'a> {
    let pods: Vec<_> = cx.device_pods(member).collect();
    let why = if cx.awaits_machine(member) {
        "; a virtual machine is evicted only under podDeletion.virtualMachines"
    } else if cx.spares_jobs(member) {
        "; only a ConfigMap or Secret has changed, so nothing is evicted"
    } else {
        ""
    };
    Next::wait_with(Reason::WaitingForIdle, format!("waiting for {} to end{why}", name_pods(&pods)))
}
