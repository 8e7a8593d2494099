//! Whether a resource that is not ready needs repair, or only time. Helm and Flux give up on the first at once.

use gpu_driver_api::{Reason, RolloutPhase};

use super::summary::Summary;
use super::verdict::Verdict;

/// The conditions that kstatus reads. Each is present only while it is true.
pub(super) const RECONCILING: &str = "Reconciling";
pub(super) const STALLED: &str = "Stalled";

/// What is wrong with a resource or with what it asks for. A missing ConfigMap, Secret or ClusterPolicy is not
/// here: the same sync may be about to create it.
const FAULTS: [Reason; 9] = [
    Reason::ReconcileFailed,
    Reason::ConflictingNodeSelector,
    Reason::FieldsLost,
    Reason::PodRefused,
    Reason::WriteUndone,
    Reason::RolledBack,
    Reason::ImagePullFailed,
    Reason::GroupTooLarge,
    Reason::NoCanary,
];

/// Why a resource that is not ready has stalled. `progress` is the reason of its `Progressing` condition.
pub(super) fn cause(summary: &Summary, verdict: &Verdict, progress: Option<Reason>) -> Option<Reason> {
    let nodes = summary.status.nodes.unwrap_or_default();
    if FAULTS.contains(&verdict.reason) {
        Some(verdict.reason)
    } else if summary.phase() == Some(RolloutPhase::Halted) {
        Some(Reason::Halted)
    } else if nodes.upgrading > 0 {
        None
    } else {
        let only_failures_are_left = nodes.failed > 0 && nodes.waiting == 0;
        progress.filter(|reason| FAULTS.contains(reason) || only_failures_are_left)
    }
}
