//! Getting the jobs off a cordoned node: wait, evict the GPU pods, and drain if that fails.

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_model::eviction::{self, Obstacle};
use gpu_driver_model::{NodePatch, Phase, Pod};

use crate::Action;
use crate::policy::Drain;
use crate::progress::deadline;
use crate::walk::{Verdict, Walk};

/// Pods that must go, and whether they can.
struct Victims<'a> {
    pods: Vec<&'a Pod>,
    obstacle: Option<Obstacle>,
}

impl<'a> Victims<'a> {
    /// Whether waiting cannot help.
    fn are_stuck(&self) -> bool {
        self.obstacle.as_ref().is_some_and(|obstacle| obstacle.reason != Reason::DisruptionBudget)
    }

    fn failure(&self) -> Reason {
        self.obstacle.as_ref().map_or(Reason::EvictionTimedOut, |obstacle| obstacle.reason)
    }

    /// Evicts all of them or, if one cannot go, none.
    fn verdict(&self) -> Verdict<'a> {
        if let Some(obstacle) = &self.obstacle {
            return Verdict::wait(obstacle.reason, obstacle.to_string());
        }
        let verdict = Verdict::wait(Reason::Evicting, format!("waiting for {} to go", name(&self.pods)));
        let staying: Vec<_> = self.pods.iter().copied().filter(|pod| !pod.terminating).collect();
        if staying.is_empty() { verdict } else { verdict.doing(Action::Evict(staying)) }
    }
}

pub(crate) fn name(pods: &[&Pod]) -> String {
    match pods {
        [] => "no pod".into(),
        [only] => format!("pod {}", only.path()),
        [first, rest @ ..] => format!("pod {} and {} more", first.path(), rest.len()),
    }
}

impl<'a> Walk<'_, 'a> {
    pub(crate) fn first_emptying_state(&self) -> UpgradeState {
        if self.cx.policy.jobs.is_some() {
            UpgradeState::WaitForJobsRequired
        } else {
            UpgradeState::PodDeletionRequired
        }
    }

    /// The next thing to do about the node's jobs, or `None` once they are gone.
    pub(crate) fn empty(&mut self) -> Option<Verdict<'a>> {
        let token = &self.progress.fence;
        let is_unmarked = |pod: &&Pod| pod.driver.as_ref().is_some_and(|driver| driver.fence != *token);
        let Some(pod) = self.member.live_pod().filter(is_unmarked) else { return self.remove_jobs() };
        let mark = Action::Fence(pod, token.clone());
        if self.member.passed_fence == token {
            // A node that takes its time gets its own mark all the same, for whoever looks at it next.
            let verdict = self.remove_jobs()?;
            let patches = matches!(verdict.action, Some(Action::Patch { .. }));
            return Some(Verdict { aside: (!patches).then_some(mark), ..verdict });
        }

        // Until a mark comes back on the pod watch, a pod bound just before the cordon may be unseen.
        let verdict = Verdict::wait(Reason::Evicting, format!("marking pod {}", pod.name)).doing(mark);
        // The state's time may have run out while no operator ran, so the mark gets its chance first.
        let is_due = self.member.fence_stalled && self.state != UpgradeState::WaitForJobsRequired;
        let failure = self.progress.failure.unwrap_or(Reason::EvictionTimedOut);
        Some(self.until(self.cx.policy.eviction_timeout.filter(|_| is_due), failure, verdict))
    }

    fn remove_jobs(&mut self) -> Option<Verdict<'a>> {
        let policy = self.cx.policy;
        let gpu = self.gpu_victims();
        match (self.state, &policy.drain) {
            (UpgradeState::CordonRequired | UpgradeState::WaitForJobsRequired, _) => self.wait_for_jobs(&gpu),
            (UpgradeState::DrainRequired, Some(drain)) => {
                let all = self.drain_victims(drain, &gpu);
                if all.are_stuck() {
                    return Some(self.fail(all.failure(), all.verdict().detail));
                }
                (!all.pods.is_empty()).then(|| self.until(drain.timeout, all.failure(), all.verdict()))
            }
            _ if gpu.pods.is_empty() => None,
            (UpgradeState::PodDeletionRequired, Some(_))
                if gpu.are_stuck() || self.is_overdue(policy.eviction_timeout) =>
            {
                Some(self.enter(UpgradeState::DrainRequired, NodePatch::default(), gpu.verdict()))
            }
            (UpgradeState::PodDeletionRequired, _) if gpu.are_stuck() => {
                Some(self.fail(gpu.failure(), gpu.verdict().detail))
            }
            (UpgradeState::PodDeletionRequired, _) => {
                Some(self.until(policy.eviction_timeout, gpu.failure(), gpu.verdict()))
            }
            (UpgradeState::Failed, drain) if !self.progress.driver_failed() => {
                let drain = drain.as_ref().filter(|_| gpu.obstacle.is_some());
                let victims = drain.map(|drain| self.drain_victims(drain, &gpu)).unwrap_or(gpu);
                let verdict = victims.verdict();
                // Once its obstacle has gone, it gets a slot and a deadline like any other node.
                if verdict.action.is_some() && self.progress.failure != Some(Reason::EvictionTimedOut) {
                    return Some(self.enter(
                        UpgradeState::PodDeletionRequired,
                        NodePatch::default(),
                        verdict,
                    ));
                }
                Some(Verdict { reason: victims.failure(), ..verdict })
            }
            _ => Some(self.enter(self.first_emptying_state(), NodePatch::default(), gpu.verdict())),
        }
    }

    fn wait_for_jobs(&mut self, gpu: &Victims<'a>) -> Option<Verdict<'a>> {
        let policy = self.cx.policy;
        let awaited = |pod: &&Pod| {
            pod.phase != Phase::Finished
                && pod.driver.is_none()
                && policy.jobs.as_ref().is_some_and(|jobs| jobs.matches(&pod.labels))
        };
        let jobs: Vec<_> = self.member.pods.iter().filter(awaited).collect();
        let waiting = Verdict::wait(Reason::WaitingForJobs, format!("waiting for {} to finish", name(&jobs)));
        if !jobs.is_empty() && self.state == UpgradeState::CordonRequired {
            Some(self.enter(UpgradeState::WaitForJobsRequired, NodePatch::default(), waiting))
        } else if !jobs.is_empty() && !self.is_overdue(policy.jobs_timeout) {
            Some(Verdict { deadline: deadline(self.progress.since, policy.jobs_timeout), ..waiting })
        } else {
            (!gpu.pods.is_empty())
                .then(|| self.enter(UpgradeState::PodDeletionRequired, NodePatch::default(), gpu.verdict()))
        }
    }

    fn gpu_victims(&self) -> Victims<'a> {
        let pods: Vec<_> = self.cx.gpu_pods(self.member).collect();
        Victims {
            obstacle: eviction::screen(&pods, self.cx.policy.eviction, self.cx.fleet.budgets).err(),
            pods,
        }
    }

    /// What a drain evicts, and the GPU pods that it would leave behind, which keep their own rules.
    fn drain_victims(&self, drain: &Drain, gpu: &Victims<'a>) -> Victims<'a> {
        let budgets = self.cx.fleet.budgets;
        let drained: Vec<_> =
            self.member.pods.iter().filter(|pod| eviction::is_drained(pod, &drain.selector)).collect();
        let spared: Vec<_> =
            gpu.pods.iter().copied().filter(|pod| !eviction::is_drained(pod, &drain.selector)).collect();
        let screened = eviction::screen(&spared, self.cx.policy.eviction, budgets).and(eviction::screen(
            &drained,
            drain.rules,
            budgets,
        ));
        Victims { pods: [drained, spared].concat(), obstacle: screened.err() }
    }
}
