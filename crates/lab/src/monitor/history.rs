//! What a recorded sequence of node and pod changes amounts to.
//!
//! This judges the operator, so it deliberately shares no code with it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;

use crate::kubelet::components::has_admin_claim;
use crate::workloads::{COMPONENT_LABEL, DRIVER_COMPONENTS, OPENS_GPU};

const STATE_LABEL: &str = "nvidia.com/gpu-driver-upgrade-state";

/// What happened while a [`Monitor`](super::Monitor) watched.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The most nodes that were cordoned at once, by anyone.
    pub peak_cordoned: usize,
    /// The most nodes that were cordoned or not ready at once.
    pub peak_unavailable: usize,
    /// The most nodes at once in a state other than none, `upgrade-required` and `upgrade-done`.
    pub peak_in_progress: usize,
    /// The nodes that were ever seen cordoned, in the order in which they first were.
    pub ever_cordoned: Vec<String>,
    /// The nodes that went from cordoned to schedulable.
    pub ever_uncordoned: BTreeSet<String>,
    /// Each node's successive upgrade states; `""` is no label.
    pub states: BTreeMap<String, Vec<String>>,
    /// Every bound driver pod whose deletion began, in order.
    pub driver_deletions: Vec<DriverDeletion>,
    /// Every change to the images of a bound driver pod, in order. A real kubelet restarts the container then.
    pub driver_image_changes: Vec<DriverDeletion>,
    /// The nodes that ever had two driver pods bound to them, terminating ones included.
    pub nodes_with_two_drivers: BTreeSet<String>,
}

/// The start of a driver pod's deletion, or a change that restarts it.
#[derive(Clone, Debug)]
pub struct DriverDeletion {
    /// The node that it ran on.
    pub node: String,
    /// The pod's name.
    pub pod: String,
    /// Whether the node was cordoned then.
    pub cordoned: bool,
    /// Whether the pod was still pending, as it is while driver-manager waits: its driver had not started.
    pub pending: bool,
    /// The unfinished GPU pods on the node then, terminating ones included.
    pub gpu_pods: Vec<String>,
    /// Whether the node's next driver pod had the same `DRIVER_CONFIG_DIGEST`; false until there is one.
    pub same_digest: bool,
    digest: Option<String>,
}

#[derive(Clone)]
pub(super) struct Change {
    pub(super) revision: u64,
    pub(super) uid: String,
    /// `None` when the object is gone or has stopped mattering.
    pub(super) sighting: Option<Sighting>,
}

#[derive(Clone)]
pub(super) struct Sighting {
    name: String,
    node: String,
    pending: bool,
    role: Role,
}

#[derive(Clone)]
enum Role {
    Node { cordoned: bool, ready: bool, state: String },
    Driver { terminating: bool, digest: Option<String>, images: Vec<String> },
    GpuPod,
}

impl Sighting {
    pub(super) fn of_node(node: &Node) -> Option<Self> {
        let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let role = Role::Node {
            cordoned: node.spec.as_ref()?.unschedulable == Some(true),
            ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            state: node.labels().get(STATE_LABEL).cloned().unwrap_or_default(),
        };
        Some(Self { name: node.name_any(), node: node.name_any(), pending: false, role })
    }

    pub(super) fn of_pod(pod: &Pod) -> Option<Self> {
        let spec = pod.spec.as_ref()?;
        let containers = || spec.init_containers.iter().flatten().chain(&spec.containers);
        let component = pod.labels().get(COMPONENT_LABEL).map_or("", String::as_str);
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        let role = if DRIVER_COMPONENTS.contains(&component) {
            let mut env = containers().flat_map(|container| container.env.iter().flatten());
            let digest = env.find(|variable| variable.name == "DRIVER_CONFIG_DIGEST");
            let terminating = pod.metadata.deletion_timestamp.is_some();
            let images = spec.containers.iter().filter_map(|container| container.image.clone()).collect();
            Role::Driver { terminating, digest: digest.and_then(|variable| variable.value.clone()), images }
        } else {
            // The API server refuses a request for a GPU without an equal limit.
            let limits = containers().filter_map(|container| container.resources.as_ref()?.limits.as_ref());
            let mut resources = limits.flat_map(BTreeMap::keys);
            let holds_gpu = (spec.resource_claims.is_some() && !has_admin_claim(pod, spec))
                || pod.labels().get(OPENS_GPU).is_some_and(|role| role == "job")
                || resources
                    .any(|name| name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-"));
            (holds_gpu && !matches!(phase, Some("Succeeded" | "Failed"))).then_some(Role::GpuPod)?
        };
        Some(Self {
            name: pod.name_any(),
            node: spec.node_name.clone()?,
            pending: phase == Some("Pending"),
            role,
        })
    }

    /// Whether it counts as cordoned, as unavailable and as in progress.
    fn counts(&self) -> [bool; 3] {
        let Role::Node { cordoned, ready, state } = &self.role else { return [false; 3] };
        [*cordoned, *cordoned || !ready, !matches!(state.as_str(), "" | "upgrade-required" | "upgrade-done")]
    }
}

#[derive(Default)]
struct Replay {
    history: History,
    node_of: HashMap<String, String>,
    /// Each node and the pods that matter on it, by node name and then UID.
    on_node: HashMap<String, BTreeMap<String, Sighting>>,
    counts: [usize; 3],
    awaiting_replacement: HashMap<String, usize>,
}

impl History {
    /// The deletions that pulled a driver from under a GPU pod: all with one on the node, except restarts
    /// into the same digest, which keep the loaded modules.
    pub fn drivers_replaced_under_jobs(&self) -> Vec<&DriverDeletion> {
        self.driver_deletions.iter().filter(|gone| !gone.gpu_pods.is_empty() && !gone.same_digest).collect()
    }

    /// Every deletion or image change with a GPU pod on the node. Even a restart that keeps the modules stops
    /// the driver's daemons, such as Fabric Manager.
    pub fn drivers_restarted_under_jobs(&self) -> Vec<&DriverDeletion> {
        let restarts = self.driver_deletions.iter().chain(&self.driver_image_changes);
        restarts.filter(|restart| !restart.gpu_pods.is_empty()).collect()
    }

    pub(super) fn replay(changes: Vec<Change>) -> Self {
        let mut replay = Replay::default();
        changes.into_iter().for_each(|change| replay.apply(change));
        replay.history
    }
}

impl Replay {
    fn apply(&mut self, Change { uid, sighting: after, .. }: Change) {
        let before = self.node_of.get(&uid).and_then(|node| self.on_node.get_mut(node)?.remove(&uid));
        let counted =
            |sighting: &Option<Sighting>| sighting.as_ref().map(Sighting::counts).unwrap_or_default();
        let (was, is) = (counted(&before), counted(&after));
        let history = &mut self.history;
        let peaks =
            [&mut history.peak_cordoned, &mut history.peak_unavailable, &mut history.peak_in_progress];
        for (index, peak) in peaks.into_iter().enumerate() {
            self.counts[index] = self.counts[index] + usize::from(is[index]) - usize::from(was[index]);
            *peak = self.counts[index].max(*peak);
        }

        if let Some(pod @ Sighting { role: Role::Driver { terminating: false, digest, images }, .. }) =
            &before
        {
            match after.as_ref().map(|after| &after.role) {
                Some(Role::Driver { terminating: false, images: now, .. }) if now == images => {}
                Some(Role::Driver { terminating: false, .. }) => {
                    let change = self.restart_of(pod, digest.clone());
                    self.history.driver_image_changes.push(change);
                }
                _ => self.driver_deleted(pod, digest.clone()),
            }
        }
        let Some(after) = after else { return };
        match &after.role {
            Role::Node { cordoned, state, .. } => self.node_seen(&after.name, was[0], *cordoned, state),
            Role::Driver { digest, .. } if before.is_none() => {
                self.driver_arrived(&after.node, digest.as_ref())
            }
            Role::Driver { .. } | Role::GpuPod => {}
        }
        self.node_of.insert(uid.clone(), after.node.clone());
        self.on_node.entry(after.node.clone()).or_default().insert(uid, after);
    }

    fn node_seen(&mut self, name: &str, was_cordoned: bool, cordoned: bool, state: &str) {
        if cordoned && !was_cordoned && !self.history.ever_cordoned.iter().any(|node| node == name) {
            self.history.ever_cordoned.push(name.into());
        }
        if was_cordoned && !cordoned {
            self.history.ever_uncordoned.insert(name.into());
        }
        let states = self.history.states.entry(name.into()).or_default();
        if states.last().is_none_or(|last| last != state) {
            states.push(state.into());
        }
    }

    fn sightings_on(&self, node: &str) -> impl Iterator<Item = &Sighting> {
        self.on_node.get(node).into_iter().flat_map(BTreeMap::values)
    }

    fn restart_of(&self, pod: &Sighting, digest: Option<String>) -> DriverDeletion {
        let gpu_pods = self.sightings_on(&pod.node).filter(|other| matches!(other.role, Role::GpuPod));
        DriverDeletion {
            node: pod.node.clone(),
            pod: pod.name.clone(),
            cordoned: self.sightings_on(&pod.node).any(|other| other.counts()[0]),
            pending: pod.pending,
            gpu_pods: gpu_pods.map(|other| other.name.clone()).collect(),
            same_digest: false,
            digest,
        }
    }

    fn driver_deleted(&mut self, pod: &Sighting, digest: Option<String>) {
        let deletion = self.restart_of(pod, digest);
        self.awaiting_replacement.insert(pod.node.clone(), self.history.driver_deletions.len());
        self.history.driver_deletions.push(deletion);
    }

    fn driver_arrived(&mut self, node: &str, digest: Option<&String>) {
        if self.sightings_on(node).any(|other| matches!(other.role, Role::Driver { .. })) {
            self.history.nodes_with_two_drivers.insert(node.into());
        }
        if let Some(index) = self.awaiting_replacement.remove(node) {
            let deletion = &mut self.history.driver_deletions[index];
            deletion.same_digest = digest.is_some() && deletion.digest.as_ref() == digest;
        }
    }
}
