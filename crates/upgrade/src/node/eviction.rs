//! Getting the jobs off a cordoned node: wait for them, evict the GPU pods, and drain if that fails.

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_model::eviction::{self, Obstacle, Rules};
use gpu_driver_model::{DisruptionBudget, Pod, Second};
use jiff::SignedDuration;

use super::state::NodeUpgrade;
use crate::context::Context;
use crate::fleet::Member;
use crate::next::{Next, name_pods};
use crate::outcome::Action;
use crate::policy::Drain;
use crate::progress::deadline;

/// Pods that must leave the node, and what keeps one of them from being evicted, if anything does.
struct Evictions<'a> {
    pods: Vec<&'a Pod>,
    /// Those whose turn it is.
    next: Vec<&'a Pod>,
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

    /// Asks for the next evictions, also those that a disruption budget is going to refuse: some applications'
    /// operators move a pod only when they see such a request.
    ///
    /// If waiting cannot help, nothing is evicted. The other pods would lose their work for nothing.
    fn ask(&self) -> Next<'a> {
        let next = match &self.obstacle {
            Some(obstacle) => Next::wait_with(obstacle.reason, obstacle.to_string()),
            None => Next::wait_with(Reason::Evicting, format!("waiting for {} to go", name_pods(&self.pods))),
        };
        if self.are_impossible() || self.next.is_empty() {
            return next;
        }
        next.doing(Action::Evict(self.next.clone()))
    }
}

impl Context<'_, '_> {
    /// Finds a pod that `rules` do not let go, whatever disruption budgets say.
    fn screen(&self, pods: &[&Pod], rules: Rules) -> Result<(), Obstacle> {
        eviction::screen(pods, rules, &[])?;
        let mut staying = pods.iter().filter(|pod| !rules.force && !pod.terminating && pod.occupies_node());
        staying.find_map(|pod| self.fleet.jobs?.obstacle(pod)).map_or(Ok(()), Err)
    }

    fn screen_budgets(&self, pods: &[&Pod]) -> Result<(), Obstacle> {
        eviction::screen(pods, Rules::new(true, true), self.fleet.budgets)
    }
}

/// The GPU pods to evict now. Those most likely to be refused go first, and the rest are spared until then.
/// A budget that allows one eviction may not allow the next, so any pod under a budget is in doubt.
fn most_doubtful<'a>(due: Vec<&'a Pod>, budgets: &[DisruptionBudget]) -> Vec<&'a Pod> {
    let (protected, others): (Vec<_>, Vec<_>) =
        due.into_iter().partition(|pod| eviction::is_protected(pod, budgets));
    let (covered, free): (Vec<_>, Vec<_>) =
        others.into_iter().partition(|pod| budgets.iter().any(|budget| budget.covers(pod)));
    [protected, covered, free].into_iter().find(|pods| !pods.is_empty()).unwrap_or_default()
}

/// The pod that is known to make emptying a node fail, if there is one.
pub(super) fn why_not_emptiable<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Next<'a>> {
    lasting_obstacle(cx, member).map(|obstacle| Next::wait_with(obstacle.reason, obstacle.to_string()))
}

/// A pod that must go and that neither `podDeletion` nor a drain may evict.
///
/// A disruption budget is none: asking is what makes some applications give way. Nor is a pod that
/// `waitForCompletion` selects, which may finish by itself.
fn lasting_obstacle<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Obstacle> {
    if !cx.must_be_emptied(member) {
        return None;
    }
    let stays = |pod: &&Pod| !cx.policy.jobs.as_ref().is_some_and(|awaited| awaited.matches(&pod.labels));
    let mut gpu_pods = cx.device_pods(member).filter(stays);
    let obstacle = gpu_pods.find_map(|pod| {
        cx.screen(&[pod], cx.policy.eviction).err().map(|obstacle| with_remedy(obstacle, &[pod]))
    })?;
    let Some(drain) = &cx.policy.drain else { return Some(obstacle) };
    let upgrade = NodeUpgrade::new(cx, member);
    let drained = upgrade.drain_evictions(drain, &upgrade.gpu_evictions());
    drained.pods.into_iter().filter(stays).find_map(|pod| {
        let rules = if upgrade.is_drained(drain, pod) { drain.rules } else { cx.policy.eviction };
        cx.screen(&[pod], rules).err().map(|obstacle| with_remedy(obstacle, &[pod]))
    })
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
    pub(super) fn remove_jobs(&mut self) -> Option<Next<'a>> {
        let gpu = self.gpu_evictions();
        match (self.state, &self.cx.policy.drain) {
            (UpgradeState::CordonRequired | UpgradeState::WaitForJobsRequired, _) => self.wait_for_jobs(&gpu),
            (UpgradeState::DrainRequired, Some(drain)) => self.drain(drain, &gpu),
            _ if gpu.pods.is_empty() => None,
            (UpgradeState::PodDeletionRequired, _) => Some(self.evict_gpu_pods(&gpu)),
            (UpgradeState::Failed, _) if !self.progress.driver_failed() => Some(self.retry_eviction(gpu)),
            // The node has GPU pods in a later state, as when the spec changes again in mid-upgrade.
            _ => Some(self.enter(self.first_emptying_state(), gpu.ask())),
        }
    }

    /// Lets the pods that `waitForCompletion` selects finish, until its timeout. Then evictions begin.
    fn wait_for_jobs(&mut self, gpu: &Evictions<'a>) -> Option<Next<'a>> {
        let timeout = self.cx.policy.jobs_timeout;
        let jobs = self.awaited_jobs();
        if !jobs.is_empty() {
            let detail = format!("waiting for {} to finish", name_pods(&jobs));
            let waiting = Next::wait_with(Reason::WaitingForJobs, detail);
            if self.state == UpgradeState::CordonRequired {
                return Some(self.enter(UpgradeState::WaitForJobsRequired, waiting));
            }
            if !self.is_overdue(timeout) {
                return Some(Next { deadline: deadline(self.progress.since, timeout), ..waiting });
            }
        }
        if gpu.pods.is_empty() {
            return None;
        }
        Some(self.enter(UpgradeState::PodDeletionRequired, gpu.ask()))
    }

    fn awaited_jobs(&self) -> Vec<&'a Pod> {
        let Some(selector) = &self.cx.policy.jobs else { return Vec::new() };
        let is_awaited =
            |pod: &&Pod| pod.occupies_node() && pod.driver.is_none() && selector.matches(&pod.labels);
        self.member.pods.iter().filter(is_awaited).collect()
    }

    /// Evicts the GPU pods. If that is impossible or takes too long, the node is drained where the policy
    /// allows it, and otherwise fails.
    fn evict_gpu_pods(&mut self, gpu: &Evictions<'a>) -> Next<'a> {
        let policy = self.cx.policy;
        let gives_up = gpu.are_impossible() || self.is_overdue(policy.eviction_timeout);
        if gives_up && policy.drain.is_some() {
            return self.enter(UpgradeState::DrainRequired, gpu.ask());
        }
        self.evict_or_fail(gpu, policy.eviction_timeout)
    }

    fn drain(&mut self, drain: &Drain, gpu: &Evictions<'a>) -> Option<Next<'a>> {
        let all = self.drain_evictions(drain, gpu);
        (!all.pods.is_empty()).then(|| self.evict_or_fail(&all, drain.timeout))
    }

    fn evict_or_fail(&mut self, evictions: &Evictions<'a>, timeout: Option<SignedDuration>) -> Next<'a> {
        let next = evictions.ask();
        if evictions.are_impossible() {
            return self.fail(evictions.failure(), next.wait.detail);
        }
        self.fail_after(timeout, evictions.failure(), next)
    }

    /// A node that failed because it could not be emptied keeps trying. If an obstacle was the cause and has
    /// gone, the node leaves the failed state, with a slot and a deadline like any other.
    fn retry_eviction(&mut self, gpu: Evictions<'a>) -> Next<'a> {
        let mut evictions = match &self.cx.policy.drain {
            Some(drain) if gpu.obstacle.is_some() => self.drain_evictions(drain, &gpu),
            _ => gpu,
        };
        let has_had_its_time = match self.progress.failure {
            Some(Reason::EvictionTimedOut) => true,
            Some(Reason::DisruptionBudget) => evictions.obstacle.is_some(),
            _ => false,
        };
        if has_had_its_time {
            // Requests that will be refused end at the deadline. A change of the budget brings a new plan.
            evictions.next.retain(|pod| !eviction::is_protected(pod, self.cx.fleet.budgets));
        }
        let next = evictions.ask();
        if next.action.is_some() && !has_had_its_time {
            return self.enter(UpgradeState::PodDeletionRequired, next);
        }
        next.because(evictions.failure())
    }

    fn gpu_evictions(&self) -> Evictions<'a> {
        let budgets = self.cx.fleet.budgets;
        let pods: Vec<_> = self.cx.device_pods(self.member).collect();
        let obstacle =
            self.cx.screen(&pods, self.cx.policy.eviction).and_then(|()| self.cx.screen_budgets(&pods)).err();
        let obstacle = obstacle.map(|obstacle| with_remedy(obstacle, &pods));
        Evictions { next: most_doubtful(eviction::due(&pods), budgets), pods, obstacle }
    }

    /// The pods that a drain covers, under the drain's rules, and the other GPU pods, under `podDeletion`'s.
    ///
    /// All are asked for at once, as by `kubectl drain`: a storage pod's budget may be lifted only when the
    /// other pods have gone.
    fn drain_evictions(&self, drain: &Drain, gpu: &Evictions<'a>) -> Evictions<'a> {
        let policy = self.cx.policy;
        let is_drained = |pod: &Pod| self.is_drained(drain, pod);
        let drained: Vec<_> = self.member.pods.iter().filter(|pod| is_drained(pod)).collect();
        let other_gpu_pods: Vec<_> = gpu.pods.iter().copied().filter(|pod| !is_drained(pod)).collect();
        let pods = [&drained[..], &other_gpu_pods].concat();
        // Budgets come last, so that one does not hide a pod that may not be evicted at all.
        let screened = self
            .cx
            .screen(&other_gpu_pods, policy.eviction)
            .and_then(|()| self.cx.screen(&drained, drain.rules))
            .and_then(|()| self.cx.screen_budgets(&pods));
        let obstacle = screened.err().map(|obstacle| with_remedy(obstacle, &pods));
        Evictions { next: eviction::due(&pods), pods, obstacle }
    }

    fn is_drained(&self, drain: &Drain, pod: &Pod) -> bool {
        eviction::is_drained_unless(pod, &drain.selector, &self.cx.keys().drain_skip)
            && (self.cx.policy.holds_gpu(pod, self.cx.claims) || !self.has_come_back(pod))
    }

    /// Whether `pod` was created after the drain began. It ignores the cordon, and so would its successor.
    fn has_come_back(&self, pod: &Pod) -> bool {
        let is_draining = self.state == UpgradeState::DrainRequired;
        let began = if is_draining { Some(self.progress.since) } else { self.progress.started };
        let (Some(created), Some(began)) = (pod.created, began.and_then(Second::of)) else { return false };
        // Creation times are whole seconds. Within the first, a successor shows by the pod that it replaces.
        let is_predecessor =
            |other: &Pod| other.terminating && other.namespace == pod.namespace && other.labels == pod.labels;
        created > began
            || (created == began && !pod.terminating && self.member.pods.iter().any(is_predecessor))
    }
}

/// Adds the setting that lets an upgrade get past a DaemonSet's pod.
fn with_remedy(mut obstacle: Obstacle, pods: &[&Pod]) -> Obstacle {
    let blocker = pods.iter().find(|pod| pod.path() == obstacle.pod);
    if let Some(daemon_set) = blocker.and_then(|pod| pod.daemon_set()) {
        obstacle.cause += &format!("; to have it restarted, add {daemon_set} to podDeletion.daemonSets");
    }
    obstacle
}
