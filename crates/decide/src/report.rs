//! What a decision found, for metrics and for people.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_upgrade::{Need, Tally, Task};
use jiff::Timestamp;

use crate::store::{NodeName, ResourceId};

/// The cluster, in counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overview {
    /// Nodes with a GPU.
    pub gpu_nodes: usize,
    /// Whether any node has labels from Node Feature Discovery.
    pub has_discovery_labels: bool,
    /// Whether there is a ClusterPolicy or a GPUCluster.
    pub configured: bool,
    /// Whether OpenShift's Driver Toolkit is used, if any driver asks for it.
    pub toolkit: Option<bool>,
    /// Whether a node that needs the Driver Toolkit has no label for its RHCOS build.
    pub rhcos_label_missing: bool,
    /// Whether the Driver Toolkit lacks an image for some node's RHCOS build.
    pub rhcos_image_missing: bool,
    /// Whether the Driver Toolkit's ImageStream exists.
    pub has_image_stream: bool,
    /// Every resource that has a driver.
    pub drivers: BTreeMap<ResourceId, DriverReport>,
    /// Every component that is deployed.
    pub components: Vec<ComponentReport>,
    /// The GPUs of each node.
    pub gpus: Arc<GpuReport>,
}

/// One component, in counts.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ComponentReport {
    /// The ClusterPolicy or GPUCluster that it belongs to.
    pub resource: ResourceId,
    /// Its name, as in status.
    pub name: &'static str,
    /// Nodes that should run it.
    pub desired: usize,
    /// Nodes on which it is ready.
    pub ready: usize,
    /// Nodes on which it has the present settings.
    pub updated: usize,
    /// Whether it is refused, or is not ready somewhere though the node and all that it needs there work.
    pub is_failing: bool,
}

/// How many GPUs are offered, as a device plugin or the DRA driver counts them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuReport {
    pub(crate) drivers: Vec<ResourceId>,
    /// With the position of its driver.
    pub(crate) nodes: BTreeMap<NodeName, (Option<usize>, u32)>,
}

impl GpuReport {
    /// The name, the driver and the count of each GPU node, but for those whose upgrade is under way.
    pub fn by_node(&self) -> impl Iterator<Item = (&str, Option<&ResourceId>, u32)> {
        self.nodes.iter().map(|(name, (driver, gpus))| (&**name, driver.map(|it| &self.drivers[it]), *gpus))
    }
}

/// One driver, in counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DriverReport {
    /// Whether its state is `ready`. A `disabled` driver has `None`.
    pub ready: Option<bool>,
    /// Whether automatic upgrades are on.
    pub automatic: bool,
    /// Whether its rollout has halted or been rolled back.
    pub halted: bool,
    /// Its rollout.
    pub tally: Tally,
    /// The GPUs of its nodes that are not in an upgrade.
    pub gpus_in_service: usize,
    /// Those that the nodes in an upgrade, failed ones included, had when it began.
    pub gpus_out_of_service: usize,
    /// How many of its nodes have a sick GPU.
    pub unhealthy_nodes: usize,
    /// Its nodes by state label.
    pub states: BTreeMap<UpgradeState, usize>,
    /// Its nodes by the version of the driver that runs on them.
    pub versions: BTreeMap<String, usize>,
    /// Its unfinished nodes by what they wait for.
    pub reasons: BTreeMap<Reason, usize>,
    /// Those of the waits, and of its components', that need a person.
    pub need_attention: BTreeMap<Reason, usize>,
}

/// One node, in words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeReport {
    /// Its name.
    pub name: String,
    /// The resource whose driver belongs on it.
    pub owner: Option<ResourceId>,
    /// Why that one, or why none.
    pub because: String,
    /// The resource under whose policy it is upgraded.
    pub upgraded_by: Option<ResourceId>,
    /// The DaemonSet that it is in.
    pub daemon_set: Option<String>,
    /// The name and the image of its driver pod.
    pub driver_pod: Option<(String, String)>,
    /// Where that pod got its modules from and why, if the build cache is asked for.
    pub modules: Option<String>,
    /// Its state label.
    pub state: Option<UpgradeState>,
    /// What its driver lacks.
    pub need: Need,
    /// What it waits for, with the details.
    pub wait: Option<(Reason, String)>,
    /// What is wrong with it on the driver that it has, if anything.
    pub ailment: Option<String>,
    /// The driver whose policy and budget it has for maintenance. Without one, it gets none.
    pub maintained_by: Option<ResourceId>,
    /// Its maintenance: what is queued, under way, or has been done since its cordon.
    pub tasks: Vec<Task>,
    /// Since when, if that is recorded.
    pub since: Option<Timestamp>,
    /// What must work for it to offer GPUs, in the order of starting. Empty if no component is managed on it.
    pub chain: Vec<Link>,
    /// The pods, as `namespace/name`, that count on `NVIDIA_VISIBLE_DEVICES` while its toolkit ignores that.
    pub pods_in_vain: Vec<String>,
}

/// One step from a node's driver to its allocatable GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Link {
    /// `driver` first, then the name of each component, and `gpus` last.
    pub name: String,
    /// Whether it works, or is left to someone else.
    pub is_ready: bool,
    /// Whether its pod has earlier settings than the spec's.
    pub is_outdated: bool,
    /// What runs it, or what is wrong.
    pub detail: String,
}
