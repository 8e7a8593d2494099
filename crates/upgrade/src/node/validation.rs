//! Waiting for the new driver to work, and then returning the node to service.

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_model::{DaemonSetOutline, DriverPod, Node, Phase, Pod, Requirement, operands};

use super::state::NodeUpgrade;
use crate::outcome::Transition;
use crate::verdict::Verdict;
use crate::{cordon, mode};

impl<'a> NodeUpgrade<'_, 'a> {
    /// The next step of a node whose old driver pod is gone.
    pub(super) fn await_working_driver(mut self) -> Verdict<'a> {
        if !self.member.has_ready_pod() {
            return self.await_driver_pod();
        }
        match self.unmet_check() {
            Some(detail) => self.await_validation(detail),
            None => self.return_to_service(),
        }
    }

    /// What keeps a node with a ready driver pod out of service. Every check of a new driver belongs here.
    fn unmet_check(&self) -> Option<String> {
        self.unready_validator()
    }

    fn await_driver_pod(&mut self) -> Verdict<'a> {
        let policy = self.cx.policy;
        let driver = self.member.live_pod().and_then(|pod| pod.driver.as_deref());
        let detail = self.why_driver_is_not_ready();
        if driver.is_some_and(DriverPod::is_crash_looping) {
            return self.fail(Reason::DriverCrashLooping, detail);
        }
        let (reason, failure) = if driver.is_some_and(|driver| driver.pull_failed) {
            (Reason::ImagePullFailed, Reason::ImagePullFailed)
        } else {
            (Reason::Restarting, Reason::RestartTimedOut)
        };
        let verdict = Verdict::wait_with(reason, detail);
        if self.state == UpgradeState::PodRestartRequired {
            self.fail_after(policy.restart_timeout, failure, verdict)
        } else if self.has_reached_validation() {
            // Going back a state would restart the deadline, and a pod that flaps would never fail.
            self.fail_after(policy.validation_timeout, Reason::ValidationFailed, verdict)
        } else if self.progress.driver_failed() {
            self.fail_after(policy.restart_timeout, failure, verdict)
        } else {
            self.enter(UpgradeState::PodRestartRequired, verdict)
        }
    }

    fn why_driver_is_not_ready(&self) -> String {
        match (self.member.driver_pod, self.member.hold) {
            _ if self.member.node.not_ready => "the node is not ready".into(),
            (None, Some(hold)) => hold.detail.clone(),
            (None, None) => "its DaemonSet has not created a pod yet".into(),
            (Some(pod), _) => pod.why_not_ready(),
        }
    }

    fn await_validation(&mut self, detail: String) -> Verdict<'a> {
        let verdict = Verdict::wait_with(Reason::Validating, detail);
        if self.has_reached_validation() {
            self.fail_after(self.cx.policy.validation_timeout, Reason::ValidationFailed, verdict)
        } else {
            self.enter(UpgradeState::ValidationRequired, verdict)
        }
    }

    fn has_reached_validation(&self) -> bool {
        self.state == UpgradeState::ValidationRequired
            || self.progress.failure == Some(Reason::ValidationFailed)
    }

    /// Says which validator pod is not ready or is missing. A node that no DaemonSet would put one on passes.
    fn unready_validator(&self) -> Option<String> {
        let selector = self.cx.policy.validator()?;
        let is_validator = |pod: &&Pod| pod.phase != Phase::Finished && selector.matches(&pod.labels);
        let mut validators = self.member.pods.iter().filter(is_validator).peekable();
        if validators.peek().is_some() {
            let unready = validators.find(|pod| !pod.ready || pod.terminating)?;
            return Some(format!("validator pod {} is not ready", unready.path()));
        }
        let mut daemon_sets = self.cx.fleet.daemon_sets.iter();
        let due = daemon_sets
            .find(|set| selector.matches(&set.pod_labels) && will_run_on(set, self.member.node))?;
        Some(format!("DaemonSet {}/{} has not put a validator pod on the node", due.namespace, due.name))
    }

    fn return_to_service(&self) -> Verdict<'a> {
        let node = self.member.node;
        let mut patch = cordon::release(self.cx.profile(), node, self.member.standing);
        patch.label(node, &self.cx.keys().state, mode::done_label(self.cx));
        let out_of_service = self.progress.started.map(|started| self.cx.now.duration_since(started));
        let transition = Transition { out_of_service, ..Transition::to(UpgradeState::Done) };
        Verdict::wait_with(Reason::Restarting, "releasing it").announcing(patch, transition)
    }
}

/// Whether a DaemonSet will put a pod on the node. driver-manager stops such pods during an upgrade by
/// pausing node labels, and this copy of the node may predate their return, so a paused label counts as restored.
fn will_run_on(daemon_set: &DaemonSetOutline, node: &Node) -> bool {
    let is_met = |requirement: &Requirement| {
        let value = node.labels.get(requirement.key());
        let restored = value.and_then(operands::restored);
        requirement.accepts(restored.as_deref().or(value))
    };
    daemon_set.scheduling.selects_by(&node.name, is_met) && daemon_set.scheduling.untolerated(node).is_none()
}
