//! The names of the labels, annotations and taint that one driver's upgrades use.

use gpu_driver_model::{Node, NodePatch};

/// Every key of a driver's upgrades. Each is the [`Profile`](crate::Profile)'s prefix followed by the
/// suffix shown here. NVIDIA's prefix is `nvidia.com/gpu-driver`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Keys {
    /// `-upgrade-state`, a node label: the [`UpgradeState`](gpu_driver_api::UpgradeState).
    pub state: String,
    /// `-upgrade.skip`, a node label: a person sets it to `true` to keep the node from starting an upgrade.
    pub skip: String,
    /// `.pool`, a node label: the caller sets it to `none` when a patch says to detach the node.
    pub pool: String,
    /// `-upgrade-enabled`, a node annotation: the caller may set it to tell driver pods that nodes are
    /// emptied for them. The planner only removes it, when it forgets a node.
    pub enabled: String,
    /// `-upgrade-requested`, a node annotation: a person sets it to `true` to have the node emptied and
    /// validated even though its driver is current.
    pub requested: String,
    /// `-upgrade.driver-wait-for-safe-load`, a node annotation: a driver pod sets it, and loads its
    /// modules once the planner has emptied the node and removed it.
    pub safe_load: String,
    /// `-upgrade.progress`, a node annotation: the planner's record of the upgrade, as JSON.
    pub progress: String,
    /// `-operator.node-initial-state.unschedulable`, a node annotation: whether the node was already
    /// cordoned when the planner cordoned it.
    pub cordon: String,
    /// `-upgrade.waiting-for-idle`, a node taint: steers new pods away from a busy node in the queue.
    pub waiting_for_idle: String,
    /// `-upgrade.outdated`, a node taint: steers new pods from the nodes in the queue to upgraded ones.
    pub outdated: String,
    /// `-upgrade-drain.skip`, a pod label: `true` exempts the pod from a full drain.
    pub drain_skip: String,
    /// `-upgrade.fence`, an annotation on the driver pod: see [`Action::Fence`](crate::Action::Fence).
    pub fence: String,
    /// `-upgrade.earlier-values`, a node annotation: what `whileUpgrading` has replaced, as JSON.
    pub earlier_values: String,
    /// `-upgrade.test`, a pod label: the caller gives it to each [`TestPod`](crate::TestPod), with the test's name.
    pub test: String,
    /// `-upgrade.next`, a node annotation: a person sets it to have the node go next, even in a pause.
    pub next: String,
    /// `-upgrade.last`, a node annotation: the [`LastUpgrade`](crate::LastUpgrade), as JSON.
    pub last: String,
    /// `-upgrade.group`, a node annotation: the `together` label that the node last had, as `key=value`.
    pub group: String,
    /// `-upgrade.pause`: the annotation that notes name for [`Release::pause`](crate::Release::pause).
    pub pause: String,
    /// `-upgrade.expedite`: the same for [`Release::expedite`](crate::Release::expedite).
    pub expedite: String,
    /// `-upgrade.abort`: the same for [`Release::abort`](crate::Release::abort).
    pub abort: String,
}

impl Keys {
    pub(crate) fn with_prefix(prefix: &str) -> Self {
        let key = |suffix| format!("{prefix}{suffix}");
        Self {
            state: key("-upgrade-state"),
            skip: key("-upgrade.skip"),
            pool: key(".pool"),
            enabled: key("-upgrade-enabled"),
            requested: key("-upgrade-requested"),
            safe_load: key("-upgrade.driver-wait-for-safe-load"),
            progress: key("-upgrade.progress"),
            cordon: key("-operator.node-initial-state.unschedulable"),
            waiting_for_idle: key("-upgrade.waiting-for-idle"),
            outdated: key("-upgrade.outdated"),
            drain_skip: key("-upgrade-drain.skip"),
            fence: key("-upgrade.fence"),
            earlier_values: key("-upgrade.earlier-values"),
            test: key("-upgrade.test"),
            next: key("-upgrade.next"),
            last: key("-upgrade.last"),
            group: key("-upgrade.group"),
            pause: key("-upgrade.pause"),
            expedite: key("-upgrade.expedite"),
            abort: key("-upgrade.abort"),
        }
    }

    /// A node annotation that the planner reads must be listed here, or another vendor's nodes lose it.
    pub(crate) fn node_annotations(&self) -> [&str; 9] {
        [
            &self.earlier_values,
            &self.enabled,
            &self.requested,
            &self.safe_load,
            &self.progress,
            &self.cordon,
            &self.next,
            &self.last,
            &self.group,
        ]
    }
}

/// Removes one of [`Keys::node_annotations`], and leaves `patch` empty if the node does not have it.
///
/// [`NodePatch::annotate`] always writes the removal of another vendor's key, in case the trimmed node
/// hides it. These keys are never hidden, and a patch that is never empty would be sent for ever.
pub(crate) fn remove_annotation(node: &Node, key: &str, patch: &mut NodePatch) {
    if Node::keeps_annotation(key) || node.annotations.contains(key) {
        patch.annotate(node, key, None);
    }
}
