//! The pods that pull a new driver's images onto a node before its turn.

use gpu_driver_api::keys;
use gpu_driver_model::{Phase, Pod};
use gpu_driver_render::PrePull;
use gpu_driver_upgrade::{Need, Pull};
use jiff::{SignedDuration, Timestamp};

use super::assessment::AssessedNode;
use super::daemon_set::DriverDaemonSet;
use super::facts::Facts;
use crate::decision::Write;

/// After this a pull that hangs gives up its turn, so that other nodes can have theirs.
const PATIENCE: SignedDuration = SignedDuration::from_mins(30);

/// Whether the images of `daemon_set` are on a node, and when a pull will have taken too long.
pub(super) fn state<'a>(
    assessed: AssessedNode<'a>,
    daemon_set: &DriverDaemonSet,
    now: Timestamp,
) -> (Pull<'a>, Option<Timestamp>) {
    let pulls_these = |pod: &&Pod| pod.labels.get(keys::PRE_PULL) == Some(&daemon_set.pre_pull_id);
    let Some(pod) = assessed.pre_pull_pods().find(pulls_these) else { return (Pull::NotStarted, None) };
    match pod.driver.as_deref() {
        Some(details) if details.pull_failed => return (Pull::Failed(&details.trouble), None),
        // A pod that the kubelet turned away proves nothing about the image, and must not block the node.
        Some(details) if details.pulled || pod.phase == Phase::Finished => return (Pull::Done, None),
        _ => {}
    }
    let started = assessed.pre_pull_pods().filter_map(|pod| pod.driver.as_ref()?.created).min();
    let deadline = started.and_then(|started| started.checked_add(PATIENCE).ok());
    if deadline.is_some_and(|deadline| deadline <= now) {
        return (Pull::Failed("the pre-pull pod has not started in 30 minutes"), None);
    }
    (Pull::Pulling, deadline)
}

pub(super) fn create(facts: Facts, assessed: AssessedNode) -> Option<Write> {
    let destination = &facts.catalog.daemon_sets[assessed.assessment.destination.daemon_set()?];
    let pod = PrePull(facts.store.daemon_set(&destination.name)?).pod(&assessed.node.name);
    Some(Write::CreatePod(assessed.node.name.clone(), Box::new(pod)))
}

/// Deletes a pre-pull pod whose node has had its turn, or whose images are no longer wanted.
pub(super) fn delete_spent(facts: Facts, assessed: AssessedNode) -> Option<Write> {
    let (catalog, assessment) = (facts.catalog, assessed.assessment);
    let is_queued = assessment.need() != Need::None && !assessment.standing.is_admitted();
    let pre_pulls = assessment.upgraded_by.is_some_and(|driver| catalog.drivers[driver].policy.pre_pulls());
    let destination = assessment.destination.daemon_set().filter(|_| is_queued && pre_pulls);
    let wanted = destination.map(|index| catalog.daemon_sets[index].pre_pull_id.as_str());
    let spent =
        assessed.pre_pull_pods().find(|pod| !pod.terminating && pod.labels.get(keys::PRE_PULL) != wanted)?;
    Some(Write::delete_pod(spent))
}
