//! One admitted node's way from its cordon to its release.
//!
//! Each pass looks at the facts (what the driver lacks, what still runs) and not only at the state
//! label, so a changed spec, a restart or a person's hand is handled in whichever state it comes.

use gpu_driver_api::{Reason, UpgradeState, keys};
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::{Claims, DriverPod, NodePatch, Pod};
use jiff::{SignedDuration, Timestamp};

use crate::progress::{Progress, deadline, release, translate_cordon};
use crate::{Action, Fleet, Member, Mode, Need, Policy, Transition, validation};

/// What every decision of one plan shares.
#[derive(Clone, Copy)]
pub(crate) struct Context<'c, 'a> {
    pub(crate) fleet: &'c Fleet<'a>,
    pub(crate) policy: &'c Policy,
    pub(crate) claims: &'c Claims,
    pub(crate) now: Timestamp,
}

impl<'a> Context<'_, 'a> {
    pub(crate) fn gpu_pods(&self, member: &Member<'a>) -> impl Iterator<Item = &'a Pod> {
        member.pods.iter().filter(|pod| self.policy.holds_gpu(pod, self.claims))
    }

    /// Why the policy's mode does not let this node be disturbed now.
    pub(crate) fn refusal(&self, member: &Member<'a>) -> Option<Reason> {
        match self.policy.mode {
            Mode::Automatic => None,
            Mode::Manual if member.need != Need::Move && !member.standing.safe_load => {
                Some(Reason::AutoUpgradeOff)
            }
            Mode::Manual | Mode::WhenIdle => self.gpu_pods(member).next().map(|_| Reason::WaitingForIdle),
        }
    }

    /// The state label of a node that is not in an upgrade.
    pub(crate) fn resting(&self, state: UpgradeState) -> Option<&'static str> {
        (self.policy.mode == Mode::Automatic).then(|| state.as_str())
    }
}

/// What one pass makes of one node.
pub(crate) struct Verdict<'a> {
    pub(crate) action: Option<Action<'a>>,
    /// Done beside the action. No later step rests on it.
    pub(crate) aside: Option<Action<'a>>,
    pub(crate) reason: Reason,
    pub(crate) detail: String,
    pub(crate) deadline: Option<Timestamp>,
    /// The action takes a failed node back into the upgrade.
    pub(crate) resumes: bool,
}

impl<'a> Verdict<'a> {
    pub(crate) fn wait(reason: Reason, detail: impl Into<String>) -> Self {
        Self { action: None, aside: None, reason, detail: detail.into(), deadline: None, resumes: false }
    }

    pub(crate) fn doing(self, action: Action<'a>) -> Self {
        Self { action: Some(action), ..self }
    }

    fn patching(self, patch: NodePatch, transition: Option<Transition>) -> Self {
        self.doing(Action::Patch { patch, detach: false, transition })
    }
}

pub(crate) struct Walk<'c, 'a> {
    pub(crate) cx: Context<'c, 'a>,
    pub(crate) member: &'c Member<'a>,
    pub(crate) state: UpgradeState,
    pub(crate) progress: Progress,
}

impl<'c, 'a> Walk<'c, 'a> {
    pub(crate) fn new(cx: Context<'c, 'a>, member: &'c Member<'a>) -> Self {
        let state = member.standing.state.unwrap_or(UpgradeState::Required);
        Self { cx, member, state, progress: member.standing.progress.as_deref().cloned().unwrap_or_default() }
    }

    /// Cordons a queued node and gives it its first state, in one patch.
    pub(crate) fn admit(mut self) -> Verdict<'a> {
        self.progress = Progress { started: Some(self.cx.now), ..Progress::default() };
        let mut patch = NodePatch::default();
        if self.member.standing.queued_by_hand() && self.member.need == Need::None {
            patch.annotate(self.member.node, keys::UPGRADE_REQUESTED, Some("true"));
        }
        translate_cordon(self.member.node, self.member.standing, &mut patch);
        self.start(patch)
    }

    pub(crate) fn advance(mut self) -> Verdict<'a> {
        let (node, standing) = (self.member.node, self.member.standing);
        if standing.progress.is_none() {
            return self.take_over();
        }
        if self.member.settling {
            return Verdict::wait(
                self.progress.failure.unwrap_or(Reason::Restarting),
                "its DaemonSet is being updated",
            );
        }
        let retry = self.cx.fleet.release.retry;
        if !self.state.in_progress()
            || (standing.is_failed() && retry.is_some() && self.progress.retry.as_deref() != retry)
        {
            // A retry starts afresh, with a new pod if the one there does not work.
            if let Some(pod) =
                self.member.live_pod().filter(|pod| !pod.ready && self.member.need == Need::None)
            {
                self.progress.replace = Some(pod.uid.clone());
            }
            return Verdict { resumes: standing.is_failed(), ..self.start(NodePatch::default()) };
        }

        let doomed = self.member.live_pod().filter(|pod| self.progress.replace.as_ref() == Some(&pod.uid));
        if self.member.wants_upgrade() || doomed.is_some() {
            return self.disturb(doomed);
        }
        let mut patch = NodePatch::default();
        if node.unschedulable && node.annotations.contains(keys::OPERATOR_CORDON) {
            cordon::cordon(node, Holder::Operator, &mut patch);
        } else {
            // Reopened by hand with nothing left to evict for: a later cordon is not ours.
            patch.annotate(node, keys::OPERATOR_CORDON, None);
        }
        let verdict = self.await_driver();
        if verdict.action.is_none() && !patch.is_empty() { verdict.patching(patch, None) } else { verdict }
    }

    /// Continues an upgrade that NVIDIA's operator began, with its deadline.
    fn take_over(mut self) -> Verdict<'a> {
        let node = self.member.node;
        let began = match self.state {
            UpgradeState::WaitForJobsRequired => node.annotations.get(keys::REFERENCE_WAIT_START),
            UpgradeState::ValidationRequired => node.annotations.get(keys::REFERENCE_VALIDATION_START),
            _ => None,
        };
        self.progress.since =
            began.and_then(|text| Timestamp::from_second(text.parse().ok()?).ok()).unwrap_or(self.cx.now);
        self.progress.started = Some(self.cx.now);
        if self.state == UpgradeState::Failed {
            let emptied = self.member.live_pod().is_none_or(|pod| !pod.ready);
            self.progress.failure =
                Some(if emptied { Reason::RestartTimedOut } else { Reason::EvictionTimedOut });
            self.progress.retry = self.cx.fleet.release.retry.map(Into::into);
        }
        let mut patch = NodePatch::default();
        translate_cordon(node, self.member.standing, &mut patch);
        self.progress.write(node, self.state, &mut patch);
        Verdict::wait(Reason::Restarting, "continuing an upgrade that was under way").patching(patch, None)
    }

    fn start(mut self, mut patch: NodePatch) -> Verdict<'a> {
        self.hold_node(&mut patch);
        patch.taint(self.member.node, keys::WAITING_FOR_IDLE_TAINT, None);
        let state =
            if self.must_empty() { self.first_emptying_state() } else { UpgradeState::PodRestartRequired };
        if !self.must_empty() && self.member.need != Need::None {
            self.progress.replace =
                Some(self.member.live_pod().map(|pod| pod.uid.clone()).unwrap_or_default());
        }
        self.progress.failure = None;
        self.progress.since = self.cx.now;
        self.progress.write(self.member.node, state, &mut patch);
        let reason = if self.must_empty() { Reason::Evicting } else { Reason::Restarting };
        Verdict::wait(reason, "")
            .patching(patch, Some(Transition { state, detail: String::new(), out_of_service: None }))
    }

    /// Keeps new pods and autoscalers away from the node.
    fn hold_node(&mut self, patch: &mut NodePatch) {
        let node = self.member.node;
        cordon::cordon(node, Holder::Operator, patch);
        if !node.unschedulable
            || !node.annotations.contains(keys::OPERATOR_CORDON)
            || self.progress.fence.is_empty()
        {
            self.progress.fence = format!("after-{}", node.resource_version);
        }
        for (key, value) in keys::AUTOSCALER_GUARDS {
            if !node.annotations.contains(key) && !self.progress.guards.iter().any(|guard| guard == key) {
                patch.annotate(node, key, Some(value));
                self.progress.guards.push(key.into());
            }
        }
    }

    fn must_empty(&self) -> bool {
        self.member.need >= Need::Reinstall
            || self.member.standing.asks()
            || (self.member.need == Need::Restart && self.cx.policy.drain_on_restart)
    }

    /// The driver pod must go, or the node must be emptied.
    fn disturb(mut self, doomed: Option<&'a Pod>) -> Verdict<'a> {
        let (member, node) = (self.member, self.member.node);
        let hold = member.hold.map(|hold| Verdict::wait(hold.reason, &*hold.detail));
        if self.progress.replace.is_none() {
            let given_up = (member.standing.skip && member.standing.is_failed()).then_some(Reason::Skipped);
            let refusal =
                self.cx.refusal(member).or(node.not_ready.then_some(Reason::NodeNotReady)).or(given_up);
            if let Some(verdict) = hold.or(refusal.map(|reason| Verdict::wait(reason, ""))) {
                return self.back_out(verdict);
            }
        } else if let Some(verdict) = hold {
            return self.until(self.cx.policy.restart_timeout, Reason::RestartTimedOut, verdict);
        }

        let mut patch = NodePatch::default();
        self.hold_node(&mut patch);
        self.progress.write(node, self.state, &mut patch);
        if !patch.is_empty() {
            return Verdict::wait(self.progress.failure.unwrap_or(Reason::Evicting), "cordoning it")
                .patching(patch, None);
        }
        if self.must_empty()
            && let Some(verdict) = self.empty()
        {
            return verdict;
        }

        patch.annotate(node, keys::UPGRADE_REQUESTED, None);
        let restarting = Verdict::wait(Reason::Restarting, "");
        match doomed {
            Some(pod) if member.need != Need::Move || !member.is_attached() => {
                let verdict = Verdict::wait(Reason::Restarting, format!("removing pod {}", pod.name))
                    .doing(Action::Replace(pod));
                self.until(self.cx.policy.restart_timeout, Reason::RestartTimedOut, verdict)
            }
            _ if member.need != Need::None => {
                self.progress.replace =
                    Some(member.live_pod().map(|pod| pod.uid.clone()).unwrap_or_default());
                self.progress.since = self.cx.now;
                let mut verdict = self.enter(UpgradeState::PodRestartRequired, patch, restarting);
                if let Some(Action::Patch { detach, .. }) = &mut verdict.action {
                    *detach = member.need == Need::Move;
                }
                verdict
            }
            _ => {
                patch.annotate(node, keys::SAFE_LOAD, None);
                match self.progress.failure {
                    // A pod that asks again after every crash must not clear its own failure.
                    Some(failure) if self.progress.driver_failed() => {
                        Verdict::wait(failure, "").patching(patch, None)
                    }
                    _ => self.enter(UpgradeState::PodRestartRequired, patch, restarting),
                }
            }
        }
    }

    /// Returns a node whose driver has not been touched to the queue.
    fn back_out(&self, verdict: Verdict<'a>) -> Verdict<'a> {
        let node = self.member.node;
        let mut patch = release(node, self.member.standing);
        patch.label(node, keys::UPGRADE_STATE, None);
        if self.cx.policy.mode == Mode::Automatic {
            Progress { since: self.cx.now, ..Progress::default() }.write(
                node,
                UpgradeState::Required,
                &mut patch,
            );
        }
        verdict.patching(patch, None)
    }

    fn await_driver(mut self) -> Verdict<'a> {
        let (node, policy) = (self.member.node, self.cx.policy);
        let validating = self.state == UpgradeState::ValidationRequired
            || self.progress.failure == Some(Reason::ValidationFailed);
        let pod = self.member.live_pod();
        let verdict = if !pod.is_some_and(|pod| pod.ready) {
            let driver = pod.and_then(|pod| pod.driver.as_deref());
            let detail = self.why_not_ready();
            if driver.is_some_and(DriverPod::is_crash_looping) {
                return self.fail(Reason::DriverCrashLooping, detail);
            }
            let pull_failed = driver.is_some_and(|driver| driver.pull_failed);
            let verdict =
                Verdict::wait(if pull_failed { Reason::ImagePullFailed } else { Reason::Restarting }, detail);
            if self.state == UpgradeState::PodRestartRequired
                || (self.progress.driver_failed() && !validating)
            {
                let failure = if pull_failed { Reason::ImagePullFailed } else { Reason::RestartTimedOut };
                return self.until(policy.restart_timeout, failure, verdict);
            } else if !validating {
                return self.enter(UpgradeState::PodRestartRequired, NodePatch::default(), verdict);
            }
            verdict
        } else if let Some(detail) = validation::pending(self.cx, self.member) {
            let verdict = Verdict::wait(Reason::Validating, detail);
            if !validating {
                return self.enter(UpgradeState::ValidationRequired, NodePatch::default(), verdict);
            }
            verdict
        } else {
            let mut patch = release(node, self.member.standing);
            patch.label(node, keys::UPGRADE_STATE, self.cx.resting(UpgradeState::Done));
            let out_of_service = self.progress.started.map(|started| self.cx.now.duration_since(started));
            let transition = Transition { state: UpgradeState::Done, detail: String::new(), out_of_service };
            return Verdict::wait(Reason::Restarting, "releasing it").patching(patch, Some(transition));
        };
        self.until(policy.validation_timeout, Reason::ValidationFailed, verdict)
    }

    fn why_not_ready(&self) -> String {
        match (self.member.driver_pod, self.member.hold) {
            _ if self.member.node.not_ready => "the node is not ready".into(),
            (None, Some(hold)) => hold.detail.clone(),
            (None, None) => "its DaemonSet has not created a pod yet".into(),
            (Some(pod), _) => pod.why_not_ready(),
        }
    }

    /// Moves to `state`, whose deadline then starts.
    pub(crate) fn enter(
        &mut self,
        state: UpgradeState,
        mut patch: NodePatch,
        verdict: Verdict<'a>,
    ) -> Verdict<'a> {
        if state != self.state {
            self.progress.since = self.cx.now;
        }
        self.progress.failure = None;
        self.progress.write(self.member.node, state, &mut patch);
        Verdict { resumes: self.state == UpgradeState::Failed, ..verdict.patching(patch, None) }
    }

    pub(crate) fn is_overdue(&self, timeout: Option<SignedDuration>) -> bool {
        deadline(self.progress.since, timeout).is_some_and(|deadline| self.cx.now >= deadline)
    }

    /// `verdict`, until the state has lasted for `timeout`. Then the node fails, but keeps trying.
    pub(crate) fn until(
        &mut self,
        timeout: Option<SignedDuration>,
        failure: Reason,
        verdict: Verdict<'a>,
    ) -> Verdict<'a> {
        if self.state == UpgradeState::Failed {
            Verdict { reason: failure, ..verdict }
        } else if self.is_overdue(timeout) {
            self.fail(failure, verdict.detail)
        } else {
            Verdict { deadline: deadline(self.progress.since, timeout), ..verdict }
        }
    }

    pub(crate) fn fail(&mut self, reason: Reason, detail: String) -> Verdict<'a> {
        if self.state == UpgradeState::Failed {
            return Verdict::wait(reason, detail);
        }
        self.progress.failure = Some(reason);
        self.progress.since = self.cx.now;
        self.progress.retry = self.cx.fleet.release.retry.map(Into::into);
        let mut patch = NodePatch::default();
        self.progress.write(self.member.node, UpgradeState::Failed, &mut patch);
        let transition = Transition {
            state: UpgradeState::Failed,
            detail: format!("{reason}: {detail}"),
            out_of_service: None,
        };
        Verdict::wait(reason, detail).patching(patch, Some(transition))
    }
}
