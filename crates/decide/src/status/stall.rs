//! Whether a resource that is not ready needs repair, or only time. Helm and Flux give up on the first at once.

use gpu_driver_api::{Reason, RolloutPhase, Status};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta};

use super::resource::StoredResource;
use super::summary::Summary;
use super::verdict::Verdict;
use crate::store::Store;

/// The conditions that kstatus reads. Each is present only while it is true.
pub(super) const RECONCILING: &str = "Reconciling";
pub(super) const STALLED: &str = "Stalled";

/// What is wrong with a resource or with what it asks for. A missing ConfigMap, Secret or ClusterPolicy is not
/// here: the same sync may be about to create it.
const FAULTS: [Reason; 11] = [
    Reason::ReconcileFailed,
    Reason::ConflictingNodeSelector,
    Reason::FieldsLost,
    Reason::PodRefused,
    Reason::WriteUndone,
    Reason::RolledBack,
    Reason::ImagePullFailed,
    Reason::BuildFailed,
    Reason::GroupTooLarge,
    Reason::NoCanary,
    Reason::CannotList,
];

/// Why a resource that is not ready has stalled. `progress` is the reason of its `Progressing` condition.
pub(super) fn cause(summary: &Summary, verdict: &Verdict, progress: Option<Reason>) -> Option<Reason> {
    let nodes = summary.status.nodes.unwrap_or_default();
    if FAULTS.contains(&verdict.reason) {
        Some(verdict.reason)
    } else if summary.phase() == Some(RolloutPhase::Halted) {
        Some(Reason::Halted)
    } else if summary.stack.as_ref().is_some_and(|stack| stack.never_came_up) {
        Some(Reason::ComponentNotReady)
    } else if nodes.upgrading > 0 || summary.report.reasons.contains_key(&Reason::PrePulling) {
        // A node that is being prepared may yet start, whatever has failed on another.
        None
    } else {
        let only_failures_are_left = nodes.failed > 0 && nodes.waiting == 0;
        progress.filter(|reason| FAULTS.contains(reason) || only_failures_are_left).or(summary.dead_end())
    }
}

/// The reason and message of an NVIDIADriver that has stalled with nodes still to go. A resource whose components wait
/// for those nodes must say so too: Helm keeps waiting while any resource of a release is reconciling.
pub(super) fn of_awaited_driver(store: &Store) -> Option<(Reason, String)> {
    store.nvidia_drivers.iter().find_map(|(name, driver)| {
        let status = driver.status.as_ref()?;
        status.nodes.filter(|nodes| nodes.failed + nodes.waiting > 0)?;
        let stalled = current(status, driver.meta())?;
        Some((
            Reason::parse(&stalled.reason)?,
            format!("NVIDIADriver {name} has stalled: {}", stalled.message),
        ))
    })
}

/// Whether its stored status says so of its present spec.
pub(super) fn was_stalled(resource: &StoredResource) -> bool {
    resource.status.is_some_and(|status| current(status, resource.meta).is_some())
}

fn current<'a>(status: &'a Status, meta: &ObjectMeta) -> Option<&'a Condition> {
    status.conditions.iter().find(|it| it.type_ == STALLED && it.observed_generation == meta.generation)
}
