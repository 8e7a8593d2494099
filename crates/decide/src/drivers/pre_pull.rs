//! The pods that pull a new driver's images onto a node, and build its modules, before its turn.

use gpu_driver_model::build::Build;
use gpu_driver_model::{Phase, Pod};
use gpu_driver_render::PrePull;
use gpu_driver_upgrade::{Need, Pull};
use jiff::{SignedDuration, Timestamp};

use super::assessment::AssessedNode;
use super::builder_pods;
use super::daemon_set::DriverDaemonSet;
use super::facts::Facts;
use crate::decision::Write;

/// After this a pull or a build that hangs gives up its turn, so that other nodes can have theirs.
const PATIENCE: SignedDuration = SignedDuration::from_mins(30);

fn gives_up_at(pod: &Pod) -> Option<Timestamp> {
    pod.driver.as_ref()?.created?.checked_add(PATIENCE).ok()
}

/// Whether a node is prepared for `daemon_set`, and when that will have taken too long.
pub(super) fn state<'a>(
    assessed: AssessedNode<'a>,
    daemon_set: &DriverDaemonSet,
    now: Timestamp,
) -> (Pull<'a>, Option<Timestamp>) {
    let pod = assessed.pre_pull_pods().find(|pod| daemon_set.is_prepared_by(pod));
    let Some((pod, details)) = pod.and_then(|pod| Some((pod, pod.driver.as_deref()?))) else {
        return (Pull::NotStarted, None);
    };
    let deadline = assessed.pre_pull_pods().filter(|it| it.uid == pod.uid || !builder_pods::is_one(it));
    let deadline = deadline.filter_map(gives_up_at).min();
    let is_overdue = deadline.is_some_and(|deadline| deadline <= now);
    let state = match details.build.as_deref() {
        _ if details.pull_failed => Pull::Failed(&details.trouble),
        // A pod that the kubelet turned away proves nothing about the image, and must not block the node.
        _ if details.pulled || pod.phase == Phase::Finished => Pull::Done,
        Some(Build::Failed(last_lines)) => Pull::BuildFailed(&pod.name, last_lines),
        // Nor does a build that was killed, or that the node's jobs leave no time for.
        Some(Build::Skipped(_)) => Pull::Done,
        Some(Build::Running | Build::Built(_)) if is_overdue => Pull::Done,
        _ if is_overdue => Pull::Failed("the pre-pull pod has not started in 30 minutes"),
        _ => return (Pull::Pulling, deadline),
    };
    (state, None)
}

pub(super) fn create(facts: Facts, assessed: AssessedNode) -> Option<Write> {
    let destination = &facts.catalog.daemon_sets[assessed.assessment.destination.daemon_set()?];
    let (pods, node) = (PrePull(facts.store.daemon_set(&destination.name)?), &assessed.node.name);
    // A policy may refuse the pod that builds, which must not keep the node from its upgrade.
    let is_denied = facts.feedback.nodes.get(node).is_some_and(|failure| failure.is_denied);
    let pod = if is_denied { pods.pulling_pod(node) } else { pods.pod(node) };
    Some(Write::CreatePod(node.clone(), Box::new(pod)))
}

/// Deletes a pre-pull pod whose node has had its turn, or whose images are no longer wanted.
pub(super) fn delete_spent(facts: Facts, assessed: AssessedNode) -> Option<Write> {
    let (catalog, assessment) = (facts.catalog, assessed.assessment);
    let is_queued = assessment.need() != Need::None && !assessment.standing.is_admitted();
    let pre_pulls = assessment.upgraded_by.is_some_and(|driver| catalog.drivers[driver].policy.pre_pulls());
    let destination = assessment.destination.daemon_set().map(|index| &catalog.daemon_sets[index]);
    let is_wanted = |pod: &Pod| match destination {
        Some(it) if builder_pods::is_one(pod) => {
            assessment.is_due_pod && builder_pods::is_wanted(pod, assessed.node, it)
        }
        Some(it) => is_queued && pre_pulls && it.is_prepared_by(pod),
        None => false,
    };
    let spent = assessed.pre_pull_pods().find(|pod| !pod.terminating && !is_wanted(pod))?;
    Some(Write::delete_pod(spent))
}
