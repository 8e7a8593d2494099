//! What one node has to do with builders: its class, whether it could become one, and whether its pod still is.

use gpu_driver_api::keys;
use gpu_driver_model::build::{Build, Offer};
use gpu_driver_model::{Node, Phase, Pod};
use gpu_driver_render::fingerprint;
use gpu_driver_upgrade::Need;

use super::assessment::AssessedNode;
use super::daemon_set::DriverDaemonSet;

/// Stands for what a build's key depends on, as far as a Node shows it. Nodes of two classes may well share a key.
pub(super) type Class = Box<str>;

/// Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Fitness {
    /// Two on a node that shares its network with them would want the same port.
    has_other_builder: bool,
    must_compile: bool,
}

fn kernel_of(node: &Node) -> String {
    fingerprint(&(&node.kernel, node.labels.get(keys::ARCH)))
}

pub(super) fn class_of(node: &Node) -> Class {
    format!("{}-{}", kernel_of(node), fingerprint(&node.labels.get(keys::GPU_PRODUCT))).into()
}

pub(super) fn is_one(pod: &Pod) -> bool {
    pod.labels.contains(keys::BUILDER)
}

pub(super) fn pods(assessed: AssessedNode<'_>) -> impl Iterator<Item = &Pod> {
    assessed.pre_pull_pods().filter(|pod| is_one(pod))
}

/// `None` if it is not to become a builder. One whose driver is not ready may be compiling these very modules.
pub(super) fn fitness(assessed: AssessedNode, daemon_set: &DriverDaemonSet) -> Option<Fitness> {
    let AssessedNode { node, assessment, .. } = assessed;
    let driver = assessed.driver_pod().filter(|pod| pod.ready && !pod.terminating)?.driver.as_ref()?;
    let is_out = node.not_ready || node.unschedulable || node.is_being_removed() || node.sickness.is_some();
    let has_pod = assessed.pre_pull_pods().any(|pod| daemon_set.is_prepared_by(pod));
    (!is_out && !has_pod).then(|| Fitness {
        has_other_builder: pods(assessed).any(|pod| is_wanted(pod, node, daemon_set)),
        must_compile: assessment.need() != Need::None || !driver.has_build_cache,
    })
}

/// Whether a builder's pod is of any use on its node. During a trial, nodes that join still get the earlier driver.
pub(super) fn is_wanted(pod: &Pod, node: &Node, daemon_set: &DriverDaemonSet) -> bool {
    let serves_proven =
        pod.labels.get(keys::PRE_PULL) == daemon_set.proven_pre_pull_id.as_deref() && offer(pod).is_some();
    let has_same_kernel = pod.labels.get(keys::BUILDER).is_some_and(|it| it.starts_with(&kernel_of(node)));
    // Some pods may start others, with any labels, but never under the driver's account.
    let is_ours =
        pod.driver.as_ref().is_some_and(|it| Some(&*it.account) == daemon_set.service_account.as_deref());
    daemon_set.shares_builds
        && is_ours
        && has_same_kernel
        && (daemon_set.is_prepared_by(pod) || serves_proven)
}

pub(super) fn build(pod: &Pod) -> Option<&Build> {
    pod.driver.as_ref()?.build.as_deref()
}

pub(super) fn offer(pod: &Pod) -> Option<Offer> {
    let Build::Offered(entry, address) = build(pod)? else { return None };
    (pod.phase != Phase::Finished).then(|| Offer { address: *address, entry: entry.clone() })
}
