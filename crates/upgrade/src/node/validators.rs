//! Whether a node's validator pods vouch for its new driver.

use gpu_driver_api::Reason;
use gpu_driver_model::{Controller, DaemonSetOutline, Node, Phase, Pod, Requirement, operands};

use super::state::NodeUpgrade;
use crate::context::Context;
use crate::fleet::Member;
use crate::next::Next;
use crate::outcome::Action;

impl<'c, 'a> Context<'c, 'a> {
    /// The pods on a node that the validation selector matches, in any phase.
    pub(super) fn validators(self, member: &Member<'a>) -> impl Iterator<Item = &'a Pod> + use<'c, 'a> {
        let selector = self.policy.validator();
        member.pods.iter().filter(move |pod| selector.is_some_and(|it| it.matches(&pod.labels)))
    }
}

impl<'a> NodeUpgrade<'_, 'a> {
    /// What validation still waits for, or `None` once it has passed.
    pub(super) fn unmet_validation(&self) -> Option<Next<'a>> {
        match self.cx.validators(self.member).find(|pod| self.vouches_for_old_driver(pod)) {
            Some(outdated) => Some(self.renew(outdated)),
            None => Some(Next::wait_with(Reason::Validating, self.unready_validator()?)),
        }
    }

    /// Says which validator has failed, is not ready or has yet to come.
    pub(super) fn unready_validator(&self) -> Option<String> {
        let (finished, live): (Vec<_>, Vec<_>) =
            self.cx.validators(self.member).partition(|pod| pod.phase == Phase::Finished);
        let is_superseded = |failed: &Pod| live.iter().any(|pod| pod.created >= failed.created);
        Some(if let Some(failed) = finished.iter().find(|pod| pod.failed && !is_superseded(pod)) {
            format!("validator pod {} has failed", failed.path())
        } else if let Some(unready) = live.iter().find(|pod| !pod.ready || pod.terminating) {
            format!("validator pod {} is not ready", unready.path())
        } else {
            self.missing_validator(&live)?
        })
    }

    /// Whether `pod` has been ready since before the present driver pod started. Both times are the node's.
    fn vouches_for_old_driver(&self, pod: &Pod) -> bool {
        let Some(driver) = self.member.live_pod() else { return false };
        let (Some(ready), Some(driver_started)) = (pod.ready_since, driver.started) else { return false };
        // A node's clock can be set back. Without this, each new validator would then be restarted in turn.
        let is_younger = driver.created.is_some() && pod.created > driver.created;
        // The times are whole seconds, so the node's record settles a tie.
        let was_ready_before = ready < driver_started
            || (ready == driver_started && self.progress.old_validators.contains(&pod.uid));
        pod.ready && !pod.terminating && was_ready_before && !is_younger
    }

    /// Restarts a validator that nothing else has. Only a DaemonSet puts one back on a cordoned node.
    fn renew(&self, pod: &'a Pod) -> Next<'a> {
        let finding = format!("validator pod {} became ready before this driver started", pod.path());
        if pod.controller == Controller::DaemonSet {
            let next = Next::wait_with(Reason::Validating, format!("{finding}; restarting it"));
            next.doing(Action::Evict(vec![pod]))
        } else {
            Next::wait_with(Reason::Validating, format!("{finding}; restart it, or run it from a DaemonSet"))
        }
    }

    /// Says which validator has yet to come. Under the default selector, a node that is due none passes.
    fn missing_validator(&self, live: &[&Pod]) -> Option<String> {
        let selector = self.cx.policy.validator()?;
        let is_due =
            |set: &&DaemonSetOutline| selector.matches(&set.pod_labels) && will_run_on(set, self.member.node);
        let due: Vec<_> = self.cx.fleet.daemon_sets.iter().filter(is_due).collect();
        let has_pod =
            |set: &DaemonSetOutline| live.iter().any(|pod| pod.is_of_daemon_set(&set.namespace, &set.name));
        if live.len() < due.len() {
            let set = due.iter().find(|set| !has_pod(set))?;
            return Some(format!(
                "DaemonSet {}/{} has not put a validator pod on the node",
                set.namespace, set.name
            ));
        }
        let is_users_own = self.cx.policy.validator.is_some();
        (live.is_empty() && is_users_own)
            .then(|| format!("no running pod on the node matches validation.podSelector ({selector})"))
    }
}

/// Whether a DaemonSet will put a pod on the node. driver-manager stops such pods during an upgrade by
/// pausing node labels, and this copy of the node may predate their return, so a paused label counts as restored.
pub(super) fn will_run_on(daemon_set: &DaemonSetOutline, node: &Node) -> bool {
    let is_met = |requirement: &Requirement| {
        let value = node.labels.get(requirement.key());
        let restored = value.and_then(operands::restored);
        requirement.accepts(restored.as_deref().or(value))
    };
    daemon_set.scheduling.selects_by(&node.name, is_met) && daemon_set.scheduling.untolerated(node).is_none()
}
