//! Getting the jobs off a cordoned node: wait for them, evict the GPU pods, and drain if that fails.

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_model::eviction::{self, Obstacle};
use gpu_driver_model::{Phase, Pod};
use jiff::SignedDuration;

use super::state::NodeUpgrade;
use crate::outcome::Action;
use crate::policy::Drain;
use crate::progress::deadline;
use crate::verdict::{Verdict, name_pods};

/// Pods that must leave the node, and what keeps one of them from being evicted, if anything does.
struct Evictions<'a> {
    pods: Vec<&'a Pod>,
    obstacle: Option<Obstacle>,
}

impl<'a> Evictions<'a> {
    /// Whether waiting cannot help. Only a disruption budget tends to clear by itself.
    fn are_impossible(&self) -> bool {
        self.obstacle.as_ref().is_some_and(|obstacle| obstacle.reason != Reason::DisruptionBudget)
    }

    /// The reason to give if the node fails with these pods still on it.
    fn failure(&self) -> Reason {
        self.obstacle.as_ref().map_or(Reason::EvictionTimedOut, |obstacle| obstacle.reason)
    }

    /// Evicts all the pods or, if one cannot go, none: the others would lose their work for nothing.
    fn all_or_none(&self) -> Verdict<'a> {
        if let Some(obstacle) = &self.obstacle {
            return Verdict::wait_with(obstacle.reason, obstacle.to_string());
        }
        let detail = format!("waiting for {} to go", name_pods(&self.pods));
        let verdict = Verdict::wait_with(Reason::Evicting, detail);
        let running: Vec<_> = self.pods.iter().copied().filter(|pod| !pod.terminating).collect();
        if running.is_empty() { verdict } else { verdict.doing(Action::Evict(running)) }
    }
}

impl<'a> NodeUpgrade<'_, 'a> {
    pub(super) fn first_emptying_state(&self) -> UpgradeState {
        if self.cx.policy.jobs.is_some() {
            UpgradeState::WaitForJobsRequired
        } else {
            UpgradeState::PodDeletionRequired
        }
    }

    /// The next thing to do about the node's jobs, or `None` once they are gone.
    pub(super) fn remove_jobs(&mut self) -> Option<Verdict<'a>> {
        let gpu = self.gpu_evictions();
        match (self.state, &self.cx.policy.drain) {
            (UpgradeState::CordonRequired | UpgradeState::WaitForJobsRequired, _) => self.wait_for_jobs(&gpu),
            (UpgradeState::DrainRequired, Some(drain)) => self.drain(drain, &gpu),
            _ if gpu.pods.is_empty() => None,
            (UpgradeState::PodDeletionRequired, _) => Some(self.evict_gpu_pods(&gpu)),
            (UpgradeState::Failed, _) if !self.progress.driver_failed() => Some(self.retry_eviction(gpu)),
            // The node has GPU pods in a later state, as when the spec changes again in mid-upgrade.
            _ => Some(self.enter(self.first_emptying_state(), gpu.all_or_none())),
        }
    }

    /// Lets the pods that `waitForCompletion` selects finish, until its timeout. Then evictions begin.
    fn wait_for_jobs(&mut self, gpu: &Evictions<'a>) -> Option<Verdict<'a>> {
        let timeout = self.cx.policy.jobs_timeout;
        let jobs = self.awaited_jobs();
        if !jobs.is_empty() {
            let detail = format!("waiting for {} to finish", name_pods(&jobs));
            let waiting = Verdict::wait_with(Reason::WaitingForJobs, detail);
            if self.state == UpgradeState::CordonRequired {
                return Some(self.enter(UpgradeState::WaitForJobsRequired, waiting));
            }
            if !self.is_overdue(timeout) {
                return Some(Verdict { deadline: deadline(self.progress.since, timeout), ..waiting });
            }
        }
        if gpu.pods.is_empty() {
            return None;
        }
        Some(self.enter(UpgradeState::PodDeletionRequired, gpu.all_or_none()))
    }

    fn awaited_jobs(&self) -> Vec<&'a Pod> {
        let Some(selector) = &self.cx.policy.jobs else { return Vec::new() };
        let is_awaited = |pod: &&Pod| {
            pod.phase != Phase::Finished && pod.driver.is_none() && selector.matches(&pod.labels)
        };
        self.member.pods.iter().filter(is_awaited).collect()
    }

    /// Evicts the GPU pods. If that is impossible or takes too long, the node is drained where the policy
    /// allows it, and otherwise fails.
    fn evict_gpu_pods(&mut self, gpu: &Evictions<'a>) -> Verdict<'a> {
        let policy = self.cx.policy;
        let gives_up = gpu.are_impossible() || self.is_overdue(policy.eviction_timeout);
        if gives_up && policy.drain.is_some() {
            return self.enter(UpgradeState::DrainRequired, gpu.all_or_none());
        }
        self.evict_or_fail(gpu, policy.eviction_timeout)
    }

    fn drain(&mut self, drain: &Drain, gpu: &Evictions<'a>) -> Option<Verdict<'a>> {
        let all = self.drain_evictions(drain, gpu);
        (!all.pods.is_empty()).then(|| self.evict_or_fail(&all, drain.timeout))
    }

    fn evict_or_fail(&mut self, evictions: &Evictions<'a>, timeout: Option<SignedDuration>) -> Verdict<'a> {
        let verdict = evictions.all_or_none();
        if evictions.are_impossible() {
            return self.fail(evictions.failure(), verdict.detail);
        }
        self.fail_after(timeout, evictions.failure(), verdict)
    }

    /// A node that failed because it could not be emptied keeps trying. If an obstacle was the cause and has
    /// gone, the node leaves the failed state, with a slot and a deadline like any other.
    fn retry_eviction(&mut self, gpu: Evictions<'a>) -> Verdict<'a> {
        let evictions = match &self.cx.policy.drain {
            Some(drain) if gpu.obstacle.is_some() => self.drain_evictions(drain, &gpu),
            _ => gpu,
        };
        let verdict = evictions.all_or_none();
        if verdict.action.is_some() && self.progress.failure != Some(Reason::EvictionTimedOut) {
            return self.enter(UpgradeState::PodDeletionRequired, verdict);
        }
        Verdict { reason: evictions.failure(), ..verdict }
    }

    fn gpu_evictions(&self) -> Evictions<'a> {
        let pods: Vec<_> = self.cx.device_pods(self.member).collect();
        let obstacle = eviction::screen(&pods, self.cx.policy.eviction, self.cx.fleet.budgets).err();
        Evictions { pods, obstacle }
    }

    /// The pods that a drain covers, under the drain's rules, and the other GPU pods, under `podDeletion`'s.
    fn drain_evictions(&self, drain: &Drain, gpu: &Evictions<'a>) -> Evictions<'a> {
        let budgets = self.cx.fleet.budgets;
        let skip_label = &self.cx.keys().drain_skip;
        let is_drained = |pod: &Pod| eviction::is_drained_unless(pod, &drain.selector, skip_label);
        let drained: Vec<_> = self.member.pods.iter().filter(|pod| is_drained(pod)).collect();
        let other_gpu_pods: Vec<_> = gpu.pods.iter().copied().filter(|pod| !is_drained(pod)).collect();
        let obstacle = eviction::screen(&other_gpu_pods, self.cx.policy.eviction, budgets)
            .and_then(|()| eviction::screen(&drained, drain.rules, budgets))
            .err();
        Evictions { pods: [drained, other_gpu_pods].concat(), obstacle }
    }
}
