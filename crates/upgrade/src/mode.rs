//! What the policy's [`Mode`] allows. It is checked before a node starts, and again until its driver goes.

use gpu_driver_api::{Reason, UpgradeState};

use crate::context::Context;
use crate::fleet::Member;
use crate::policy::Mode;
use crate::work::Need;

/// Why this node may not be taken out of service now: the mode forbids it, or its jobs must end by themselves.
pub(crate) fn forbids<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Reason> {
    // Even with automatic upgrades off, a node must change drivers, and a waiting driver pod must load.
    let is_unavoidable = member.need == Need::Move
        || member.standing.safe_load
        || member.has_other_work()
        || member.has_tasks();
    match cx.policy.mode {
        Mode::Automatic if !cx.spares_jobs(member) => None,
        Mode::Manual if !is_unavoidable => Some(Reason::AutoUpgradeOff),
        Mode::Automatic | Mode::Manual | Mode::WhenIdle => {
            (!cx.is_idle(member)).then_some(Reason::WaitingForIdle)
        }
    }
}

/// The state label of a node that has finished. Only automatic upgrades leave one.
pub(crate) fn done_label(cx: Context, member: &Member) -> Option<&'static str> {
    (cx.policy.mode == Mode::Automatic && !member.is_driverless()).then(|| UpgradeState::Done.as_str())
}
