//! What an input changed in the store. The cache turns each of these into what must be worked out again.

/// Stands for one node's name while anything is known of that node. It is used again afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeIndex(pub(crate) usize);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The input was old news, or touched no field that is kept.
    Nothing,
    /// A node, or one of its ResourceSlices, was added, edited or deleted.
    Node(NodeIndex),
    /// A driver pod, ours or someone else's, a component's pod or a pre-pull pod on this node.
    OwnPod(NodeIndex),
    /// Any other pod on this node.
    OtherPod(NodeIndex),
    /// All pods, or all ResourceSlices, were listed again.
    AllNodes,
    /// The pod watch has caught up with a node's cordon.
    Fence,
    Claim,
    DisruptionBudget,
    /// The outline of a DaemonSet in any namespace, which tells where validators run.
    Outline,
    /// Only counts and conditions, in the status of a resource or of a driver DaemonSet.
    Status,
    Crd,
    Namespace,
    /// The spec, annotations or stored rollout of the NVIDIADriver with this name.
    NvidiaDriver(String),
    /// The spec or metadata of the driver DaemonSet with this name.
    DaemonSet(String),
    ConfigMap(String),
    Secret(String),
    /// A ClusterPolicy, a GPUCluster, OpenShift's settings, a companion or an inherited ControllerRevision;
    /// the container runtimes in use, or other people's drivers, plugins and schedulers;
    /// or nodes, NVIDIADrivers, DaemonSets, ConfigMaps or Secrets were listed again.
    Configuration,
}
