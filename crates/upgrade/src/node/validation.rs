//! Waiting for the new driver to work, and then returning the node to service.

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_model::{DriverPod, Pod};

use super::ailments::{MIG, VALIDATOR};
use super::health::unapplied_mig_layout;
use super::state::NodeUpgrade;
use crate::deadlines::earlier;
use crate::next::{Next, name_pods};
use crate::outcome::{Action, Transition};
use crate::progress::deadline;
use crate::{cordon, mode};

impl<'a> NodeUpgrade<'_, 'a> {
    /// The next step of a node whose old driver pod is gone.
    pub(super) fn await_working_driver(mut self) -> Next<'a> {
        if let Some(next) = self.carry_out_task() {
            return next;
        }
        if !self.member.has_ready_pod() {
            return self.await_driver_pod();
        }
        self.unmet_check().unwrap_or_else(|| self.return_to_service())
    }

    /// What keeps a node with a ready driver pod out of service. Every check of a new driver belongs here.
    fn unmet_check(&mut self) -> Option<Next<'a>> {
        if let Some(next) =
            self.unmet_health().or_else(|| self.follow_test()).or_else(|| self.unmet_after_tasks())
        {
            return Some(next);
        }
        let of_pods = self
            .restart_daemon_set_pods()
            .or_else(|| self.unless_as_before(VALIDATOR, self.unmet_validation()?));
        if let Some(next) = of_pods.or_else(|| self.leftover_test_pod(Reason::Validating)) {
            return Some(self.await_validation(Reason::ValidationFailed, next));
        }
        let layout =
            unapplied_mig_layout(self.cx, self.member.node).map(|it| Next::wait_with(Reason::Validating, it));
        if let Some(next) = layout.and_then(|next| self.unless_as_before(MIG, next)) {
            return Some(self.await_validation(Reason::MigFailed, next));
        }
        if let Some(next) = self.unmet_gpu_count() {
            return Some(self.await_validation(Reason::GpusMissing, next));
        }
        self.start_test()
    }

    /// A check that the node failed before its upgrade too is waited for briefly, and then no longer asked of it.
    fn unless_as_before(&self, ailment: &str, unmet: Next<'a>) -> Option<Next<'a>> {
        match self.patience_with(ailment).filter(|_| self.has_reached_validation()) {
            None => Some(unmet),
            patience if self.is_overdue(patience) || self.state == UpgradeState::Failed => None,
            patience => Some(Next { deadline: deadline(self.progress.since, patience), ..unmet }),
        }
    }

    /// The pods of `podDeletion.daemonSets` cannot be paused, so they have started while there was no driver,
    /// or still have the old one's files mounted. Each is restarted once the new driver is ready.
    fn restart_daemon_set_pods(&self) -> Option<Next<'a>> {
        let driver_ready = self.member.live_pod()?.ready_since?;
        let is_outdated = |pod: &&Pod| {
            let started_earlier = pod.started.is_some_and(|started| started < driver_ready);
            started_earlier && !pod.terminating && self.cx.policy.driver_users.restarts(pod)
        };
        let outdated: Vec<_> = self.member.pods.iter().filter(is_outdated).collect();
        if outdated.is_empty() {
            return None;
        }
        let detail = format!("restarting {} on the new driver", name_pods(&outdated));
        Some(Next::wait_with(Reason::Validating, detail).doing(Action::Evict(outdated)))
    }

    fn await_driver_pod(&mut self) -> Next<'a> {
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
        let next = Next::wait_with(reason, detail);
        if self.state == UpgradeState::PodRestartRequired {
            self.fail_after(policy.restart_timeout, failure, next)
        } else if self.has_reached_validation() {
            // Going back a state would restart the deadline, and a pod that flaps would never fail.
            self.fail_after(policy.validation_timeout, Reason::ValidationFailed, next)
        } else if self.progress.driver_failed() {
            self.fail_after(policy.restart_timeout, failure, next)
        } else {
            self.enter(UpgradeState::PodRestartRequired, next)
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

    /// Gives `next` until the validation deadline, and then fails the node with `failure`.
    pub(super) fn await_validation(&mut self, failure: Reason, next: Next<'a>) -> Next<'a> {
        if self.has_reached_validation() {
            let own_deadline = next.deadline;
            let next = self.fail_after(self.cx.policy.validation_timeout, failure, next);
            Next { deadline: earlier(next.deadline, own_deadline), ..next }
        } else {
            self.progress.gpus_dropped = self.member.gpus < self.progress.gpus.unwrap_or(1);
            self.progress.validating = Some(self.cx.now);
            self.enter(UpgradeState::ValidationRequired, next)
        }
    }

    fn has_reached_validation(&self) -> bool {
        self.state == UpgradeState::ValidationRequired || self.progress.check_failed()
    }

    fn return_to_service(&self) -> Next<'a> {
        let node = self.member.node;
        let mut patch = cordon::release(self.cx.profile(), node, self.member.standing);
        patch.label(node, &self.cx.keys().state, mode::done_label(self.cx, self.member));
        self.log(&mut patch, |entry| entry.outcome = "Done".into());
        let out_of_service = self.progress.started.map(|started| self.cx.now.duration_since(started));
        let transition = Transition { out_of_service, ..Transition::to(UpgradeState::Done) };
        Next::wait_with(Reason::Restarting, "releasing it").announcing(patch, transition)
    }
}
