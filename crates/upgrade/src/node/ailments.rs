//! What is wrong with a node before its upgrade. That is not the new driver's fault.

use gpu_driver_api::keys;
use gpu_driver_model::{Claims, Phase};
use jiff::{SignedDuration, Timestamp};

use super::health::unapplied_mig_layout;
use super::state::NodeUpgrade;
use crate::context::Context;
use crate::fleet::{Fleet, Member};
use crate::policy::Policy;

/// These two are stored in a node's progress record, as are the names of the others.
pub(super) const VALIDATOR: &str = "validator";
pub(super) const MIG: &str = "mig";

/// How long a check that failed before the upgrade is waited for. It may only have been starting then.
const PATIENCE: SignedDuration = SignedDuration::from_secs(60);

/// The name and the description of each.
pub(super) fn of<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Vec<(&'static str, String)> {
    let node = member.node;
    // A driver pod that waits for a safe load is as it should be.
    let driver = member.live_pod().filter(|pod| !pod.ready && !member.standing.safe_load);
    let mut validators = cx.validators(member).filter(|_| member.has_ready_pod());
    let validator = validators.find(|pod| !pod.ready && !pod.terminating && pod.phase != Phase::Finished);
    let condition = cx.policy.checks.raised_since(node, None);
    let all = [
        ("driver", driver.map(|pod| format!("driver {}", pod.why_not_ready()))),
        ("gpus", missing_gpus(cx, member)),
        (VALIDATOR, validator.map(|pod| format!("validator {}", pod.why_not_ready()))),
        ("condition", condition.map(crate::checks::describe)),
        (MIG, unapplied_mig_layout(cx, node)),
        ("sick", node.sickness.as_ref().filter(|it| it.is_certain).map(|it| it.message.clone())),
    ];
    all.into_iter().filter_map(|(name, words)| Some((name, words?))).collect()
}

/// Not on the way back to the driver that worked, which may be just what it needs, nor if a person has asked for it.
pub(super) fn sends_last<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> bool {
    let is_urgent = cx.fleet.release.goes_back()
        || cx.goes_next(member)
        || member.standing.is_asked_to_empty()
        || member.due.repair.is_some();
    !is_urgent && !of(cx, member).is_empty()
}

impl Policy {
    /// What is wrong with a node as it is. With that, it goes last and is judged against how it was.
    pub fn ailment(&self, member: &Member) -> Option<String> {
        let (fleet, claims) = (Fleet::default(), Claims::default());
        let cx = Context::new(&fleet, self, &claims, Timestamp::UNIX_EPOCH);
        of(cx, member).into_iter().next().map(|(_, words)| words)
    }
}

fn missing_gpus(cx: Context, member: &Member) -> Option<String> {
    let (node, offered) = (member.node, member.gpus);
    let discovered = node.labels.get(keys::GPU_COUNT).and_then(|count| count.parse().ok());
    let present = discovered
        .filter(|_| offered > 0)
        .unwrap_or(0)
        .max(node.allocatable_gpus.saturating_add(node.unhealthy_gpus));
    (cx.profile().is_nvidia() && offered < present)
        .then(|| format!("it offers {offered} of its {present} GPUs"))
}

impl NodeUpgrade<'_, '_> {
    /// How much longer to wait for a check that the node also failed before its upgrade. `None` for any other.
    pub(super) fn patience_with(&self, ailment: &str) -> Option<SignedDuration> {
        let had_it = self.progress.ailments.iter().any(|name| name == ailment) && !self.progress.is_repair();
        let patience = self.cx.policy.validation_timeout.map_or(PATIENCE, |timeout| timeout.min(PATIENCE));
        had_it.then_some(if self.progress.tests.is_some() { SignedDuration::ZERO } else { patience })
    }
}
