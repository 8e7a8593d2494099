//! What an input changed in the store. The cache turns each of these into what must be worked out again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// Shared by all that is kept of the node.
pub(crate) type NodeName = Arc<str>;

/// Stands for a name in totals, which then hold no text.
pub(crate) fn id_of(name: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The input was old news, or touched no field that is kept.
    Nothing,
    /// A node, its ResourceSlices or its fence; or a pod on it of ours, or of someone else's driver.
    Node(NodeName),
    /// Any other pod on this node.
    OtherPod(NodeName),
    /// All nodes, pods, Jobs, ResourceClaims or ResourceSlices were listed again, or kured's lock has moved.
    AllNodes,
    /// The ResourceClaim or Job whose namespace and name have this [`id_of`].
    UsedByPods(u64),
    DisruptionBudget,
    /// The outline of a DaemonSet in any namespace, which tells where validators run.
    Outline,
    /// A NodeMaintenance, or kured's DaemonSet.
    OtherTool,
    /// Only the counts in the status of one of our DaemonSets.
    DaemonSetCounts,
    /// Only the counts, conditions or finalizers of the resource with this name.
    Status(String),
    /// The spec, annotations or stored rollout of the NVIDIADriver with this name.
    NvidiaDriver(String),
    /// The spec or metadata of the driver DaemonSet with this name.
    DaemonSet(String),
    ConfigMap(String),
    Secret(String),
    /// A ClusterPolicy, a GPUCluster, a CRD, our namespace, OpenShift's settings, a companion or an inherited ControllerRevision;
    /// the container runtimes in use, or other people's drivers, plugins and schedulers;
    /// or NVIDIADrivers, DaemonSets, ConfigMaps or Secrets were listed again.
    Configuration,
}
