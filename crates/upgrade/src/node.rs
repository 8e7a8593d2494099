//! One node's upgrade, from its cordon to its return to service.
//!
//! Every plan looks at the facts (what the driver lacks, which pods still run) and not only at the state
//! label. So a changed spec, a restart or a person's edit is handled in whichever state it comes.
//!
//! The steps, in the order that a node takes them: `start`, `fence`, `eviction`, `replacement`,
//! `validation` with its `health`, `validators`, `gpus` and `testing`.
//! `takeover` continues an upgrade that another operator began, and `state` has the
//! deadlines and changes of state that all of them use.

mod eviction;
mod fence;
mod gpus;
mod health;
mod in_step;
mod replacement;
mod start;
mod state;
mod takeover;
mod testing;
mod trail;
mod validation;
mod validators;

use gpu_driver_api::Reason;

pub(crate) use self::health::fail_unhealthy_canary;
pub(crate) use self::in_step::{give_back, keep_in_step, must_give_up};
use self::state::NodeUpgrade;
use crate::context::Context;
use crate::cordon;
use crate::fleet::Member;
use crate::verdict::Verdict;

/// The pod that is known to make emptying a node fail, if there is one.
pub(crate) fn why_not_emptiable<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Verdict<'a>> {
    eviction::lasting_obstacle(cx, member)
        .map(|obstacle| Verdict::wait_with(obstacle.reason, obstacle.to_string()))
}

/// The first step of a queued node that has been given a slot.
pub(crate) fn first_step<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Verdict<'a> {
    NodeUpgrade::new(cx, member).start_from_queue()
}

/// The next step of a node whose upgrade is under way or has failed.
pub(crate) fn next_step<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Verdict<'a> {
    let upgrade = NodeUpgrade::new(cx, member);
    if member.standing.progress.is_none() {
        return upgrade.take_over();
    }
    if member.settling {
        let reason = upgrade.progress.failure.unwrap_or(Reason::Restarting);
        return Verdict::wait_with(reason, "its DaemonSet is being updated");
    }
    if upgrade.is_told_to_retry() {
        return upgrade.start_again();
    }
    if member.wants_upgrade() || upgrade.pod_to_delete().is_some() {
        return upgrade.empty_and_replace();
    }

    let cordon_record = cordon::refresh_record(cx.profile(), member.node);
    let verdict = upgrade.await_working_driver();
    if verdict.action.is_none() && !cordon_record.is_empty() {
        return verdict.patching(cordon_record);
    }
    verdict
}
