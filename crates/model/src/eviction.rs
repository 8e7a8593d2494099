//! Whether a set of pods can be evicted, decided before any of them is.

use std::fmt;

use gpu_driver_api::{Reason, keys};

use crate::{Controller, DisruptionBudget, Phase, Pod, Selector};

/// What an eviction may destroy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rules {
    /// Pods that would not come back, or that ask not to be disrupted.
    pub force: bool,
    /// The contents of emptyDir volumes on disk.
    pub delete_empty_dir: bool,
    /// Whether those in memory count too, as they do in a rollout that an earlier release began.
    pub counts_memory: bool,
}

impl Rules {
    /// Rules with these two permissions.
    pub const fn new(force: bool, delete_empty_dir: bool) -> Self {
        Self { force, delete_empty_dir, counts_memory: false }
    }
}

/// A pod that cannot be evicted, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Obstacle {
    /// The pod, as `namespace/name`.
    pub pod: String,
    /// The kind of cause.
    pub reason: Reason,
    /// The cause, as the end of a sentence about the pod.
    pub cause: String,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod {} {}", self.pod, self.cause)
    }
}

impl std::error::Error for Obstacle {}

/// Finds a pod that cannot be evicted. Pods that have finished or are going are no obstacle, nor are
/// placeholders. A disruption budget is reported last, because it alone tends to clear by itself.
pub fn screen(pods: &[&Pod], rules: Rules, budgets: &[DisruptionBudget]) -> Result<(), Obstacle> {
    let staying =
        || pods.iter().filter(|pod| !pod.terminating && pod.occupies_node() && !pod.is_placeholder());
    let obstacle = |pod: &Pod, reason, cause: String| Obstacle { pod: pod.path(), reason, cause };
    for pod in staying() {
        let (reason, cause) = match pod.controller {
            Controller::DaemonSet => (Reason::DaemonSetPod, "belongs to a DaemonSet"),
            Controller::Kubelet => (Reason::DaemonSetPod, "is a static pod"),
            Controller::None if !rules.force => (Reason::UnmanagedPod, "has no controller"),
            _ if pod.asks_to_stay && !rules.force => (Reason::DoNotDisrupt, "asks not to be disrupted"),
            _ if !rules.delete_empty_dir
                && (pod.has_empty_dir || (pod.has_memory_dir && rules.counts_memory)) =>
            {
                (Reason::EmptyDirPod, "has an emptyDir volume")
            }
            _ => continue,
        };
        return Err(obstacle(pod, reason, cause.into()));
    }
    for pod in staying() {
        if let Some(cause) = budget_refusal(pod, budgets) {
            return Err(obstacle(pod, Reason::DisruptionBudget, cause));
        }
    }
    Ok(())
}

/// Whether disruption budgets, as they are now, make the API server refuse to evict `pod`.
pub fn is_protected(pod: &Pod, budgets: &[DisruptionBudget]) -> bool {
    budget_refusal(pod, budgets).is_some()
}

fn budget_refusal(pod: &Pod, budgets: &[DisruptionBudget]) -> Option<String> {
    let covering: Vec<_> = budgets.iter().filter(|budget| budget.covers(pod)).collect();
    match covering[..] {
        [] => None,
        [only] if only.allows_ready || (only.allows_unready && !pod.ready) => None,
        [only] => Some(format!("is protected by PodDisruptionBudget {}", only.name)),
        [first, second, ..] => Some(format!(
            "is under two PodDisruptionBudgets, {} and {}, which Kubernetes refuses",
            first.name, second.name
        )),
    }
}

/// Of the pods that must leave a node, those that may be asked to now.
///
/// Placeholders are left to go with the pods that they serve. One that outlasts them is evicted too, unless a
/// DaemonSet would only put it back.
pub fn due<'a>(pods: &[&'a Pod]) -> Vec<&'a Pod> {
    let only_placeholders_are_left = pods.iter().all(|pod| pod.is_placeholder());
    let is_due = |pod: &&Pod| {
        !pod.is_placeholder() || (only_placeholders_are_left && pod.controller != Controller::DaemonSet)
    };
    pods.iter().copied().filter(|pod| !pod.terminating).filter(is_due).collect()
}

/// Whether a full drain limited to `selector` evicts `pod`.
pub fn is_drained(pod: &Pod, selector: &Selector) -> bool {
    is_drained_unless(pod, selector, keys::DRAIN_SKIP)
}

/// [`is_drained`], where a pod opts out by setting the label `skip_label` to `true`.
pub fn is_drained_unless(pod: &Pod, selector: &Selector, skip_label: &str) -> bool {
    matches!(pod.controller, Controller::None | Controller::Workload)
        && pod.phase != Phase::Finished
        && pod.driver.is_none()
        && !pod.labels.is_true(skip_label)
        && selector.matches(&pod.labels)
}
