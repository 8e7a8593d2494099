//! What the store is fed.

use gpu_driver_api::{ClusterPolicy, GpuCluster, NvidiaDriver};
use gpu_driver_model::{
    BatchJob, Claim, DaemonSetOutline, DisruptionBudget, GpuSlice, Node, NodeMaintenance, Pod, Update,
};
use gpu_driver_placement::Revision;
use gpu_driver_render::{CompanionKind, Content};

use super::daemon_set::WatchedDaemonSet;
use super::object::Object;
use super::resource::Resource;
use super::schema::Schema;

/// An update of one kind of object.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(
    clippy::large_enum_variant,
    reason = "each is consumed at once; boxing would cost every watch event an allocation"
)]
pub enum Input {
    /// All nodes.
    Nodes(Update<Node>),
    /// A node as a request of ours returned it, which may be ahead of the watch or behind it.
    NodeReadBack(Node),
    /// All pods, from one watch.
    Pods(Update<Pod>),
    /// The pod watch is known to have caught up since a decision asked for this
    /// [`Write::Fence`](crate::Write::Fence), so the node need not wait for it.
    Fenced {
        /// The node of the pod that was to be marked.
        node: String,
        /// The mark.
        token: String,
    },
    /// All ResourceClaims.
    Claims(Update<Claim>),
    /// All Jobs.
    Jobs(Update<BatchJob>),
    /// The kind with this plural may not be listed, so what it holds is unknown until it is.
    Forbidden(String),
    /// All disruption budgets.
    Budgets(Update<DisruptionBudget>),
    /// All DaemonSets, in outline.
    Outlines(Update<DaemonSetOutline>),
    /// All NVIDIADrivers.
    Drivers(Update<Resource<NvidiaDriver>>),
    /// All ClusterPolicies.
    Policies(Update<Resource<ClusterPolicy>>),
    /// All GPUClusters.
    GpuClusters(Update<Resource<GpuCluster>>),
    /// The CRD of NVIDIADriver, ClusterPolicy or GPUCluster.
    Schemas(Update<Schema>),
    /// The DaemonSets in the operator's namespace.
    Sets(Update<WatchedDaemonSet>),
    /// A DaemonSet as a write of ours returned it.
    SetReadBack(WatchedDaemonSet),
    /// The ControllerRevisions in the operator's namespace.
    Revisions(Update<Revision>),
    /// The ConfigMaps in the operator's namespace.
    ConfigMaps(Update<Content>),
    /// The Secrets in the operator's namespace.
    Secrets(Update<Content>),
    /// The operator's namespace itself.
    Namespace(Update<Object>),
    /// The companions of one kind that the operator has written. Of the kinds that only components have, other
    /// people's objects too.
    Companions(CompanionKind, Update<Object>),
    /// OpenShift's ClusterVersion `version`.
    ClusterVersion(Update<Object>),
    /// OpenShift's Proxy `cluster`.
    Proxy(Update<Object>),
    /// OpenShift's ImageStream `driver-toolkit`.
    ImageStream(Update<Object>),
    /// The ResourceSlices of NVIDIA's DRA driver.
    Slices(Update<GpuSlice>),
    /// All NodeMaintenances, or `None` if the cluster does not have the kind.
    NodeMaintenances(Option<Update<NodeMaintenance>>),
    /// The best version of `resource.k8s.io` that the cluster serves.
    DraVersion(&'static str),
    /// The cluster does not have this kind, or no longer. A list of [`Input::Companions`] says that it has.
    NotServed(CompanionKind),
}

impl Input {
    /// Whether its decision can wait a moment for other news. Nothing goes on because a component's pod is on its
    /// way up or down, and such steps are most of an upgrade's events.
    pub fn can_wait(&self) -> bool {
        match self {
            Self::Pods(Update::Applied(pod)) => pod.component.is_some() && (!pod.ready || pod.terminating),
            Self::Pods(Update::Deleted(pod)) => pod.component.is_some(),
            _ => false,
        }
    }
}
