//! Letting a queued node's jobs end by themselves, in place of evicting them.

use gpu_driver_api::Reason;

use crate::context::Context;
use crate::fleet::Member;
use crate::progress::deadline;
use crate::rollout::Gate;
use crate::verdict::{Verdict, name_pods};

/// Keeps a busy node in the queue until `waitForIdleSeconds` after it was tainted. A rollback or an expedited
/// rollout does not wait, and neither does a node that someone has asked for.
pub(super) fn let_jobs_end<'a>(cx: Context<'_, 'a>, gate: &Gate, member: &Member<'a>) -> Option<Verdict<'a>> {
    let patience = cx.policy.wait_for_idle?;
    let is_urgent = gate.skips_idle_wait || cx.goes_next(member) || member.standing.is_asked_to_empty();
    if !cx.must_be_emptied(member) || is_urgent || cx.is_idle(member) {
        return None;
    }
    let tainted = member.standing.progress.as_ref().and_then(|progress| progress.tainted);
    let deadline = deadline(tainted.unwrap_or(cx.now), Some(patience));
    let has_time = deadline.is_none_or(|deadline| cx.now < deadline);
    has_time.then(|| Verdict { deadline, ..waiting_for_jobs_to_end(cx, member) })
}

pub(super) fn waiting_for_jobs_to_end<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Verdict<'a> {
    let pods: Vec<_> = cx.device_pods(member).collect();
    let why = if member.spares_jobs() {
        "; only a ConfigMap or Secret has changed, so nothing is evicted"
    } else {
        ""
    };
    Verdict::wait_with(Reason::WaitingForIdle, format!("waiting for {} to end{why}", name_pods(&pods)))
}
