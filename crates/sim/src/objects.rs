//! The objects of a cluster, in a form that can be read back.

use std::collections::BTreeMap;

use gpu_driver_api::{ClusterPolicy, GpuCluster, NvidiaDriver};
use gpu_driver_decide::{Input, Object, PodRef, Resource, WatchedDaemonSet};
use gpu_driver_model::{DaemonSetOutline, DisruptionBudget, Mirror, Node, Pod};
use gpu_driver_render::CompanionKind;

/// The objects that writes change or depend on. Maps are by name.
#[derive(Clone, Debug, Default)]
pub struct Objects {
    /// All nodes.
    pub nodes: BTreeMap<String, Node>,
    pods: PodsByNode,
    /// The DaemonSets in the operator's namespace.
    pub sets: BTreeMap<String, WatchedDaemonSet>,
    /// The DaemonSets of all namespaces.
    pub outlines: Vec<DaemonSetOutline>,
    /// What goes with the DaemonSets.
    pub companions: BTreeMap<CompanionKind, BTreeMap<String, Object>>,
    /// All NVIDIADrivers.
    pub drivers: BTreeMap<String, Resource<NvidiaDriver>>,
    /// All ClusterPolicies.
    pub policies: BTreeMap<String, Resource<ClusterPolicy>>,
    /// All GPUClusters.
    pub gpu_clusters: BTreeMap<String, Resource<GpuCluster>>,
    pub(crate) budgets: Vec<DisruptionBudget>,
    pub(crate) namespace: Option<Object>,
}

impl Objects {
    /// The pods that are bound to a node.
    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.0.values().flatten()
    }

    /// The pods of one node, by namespace and name.
    pub fn pods_on(&self, node: &str) -> impl Iterator<Item = &Pod> + use<'_> {
        self.pods.0.get(node).into_iter().flatten()
    }

    /// The pod that a write means.
    pub fn pod(&self, pod: &PodRef) -> Option<&Pod> {
        self.pods_on(&pod.node).find(|known| known.namespace == pod.namespace && known.name == pod.name)
    }

    pub(crate) fn apply(&mut self, input: &Input) {
        match input {
            Input::Nodes(update) => update.clone().fold_into(&mut self.nodes),
            Input::Pods(update) => update.clone().fold_into(&mut self.pods),
            Input::Sets(update) => update.clone().fold_into(&mut self.sets),
            Input::Outlines(update) => update.clone().fold_into(&mut self.outlines),
            Input::Companions(kind, update) => {
                update.clone().fold_into(self.companions.entry(*kind).or_default())
            }
            Input::Drivers(update) => update.clone().fold_into(&mut self.drivers),
            Input::Policies(update) => update.clone().fold_into(&mut self.policies),
            Input::GpuClusters(update) => update.clone().fold_into(&mut self.gpu_clusters),
            Input::Budgets(update) => update.clone().fold_into(&mut self.budgets),
            Input::Namespace(update) => update.clone().fold_into(&mut self.namespace),
            _ => {}
        }
    }
}

#[derive(Clone, Debug, Default)]
struct PodsByNode(BTreeMap<String, Vec<Pod>>);

impl Mirror<Pod> for PodsByNode {
    fn copy_of(&self, pod: &Pod) -> Option<&Pod> {
        self.0.get(&pod.node)?.copy_of(pod)
    }

    fn put(&mut self, pod: Pod) {
        if !pod.node.is_empty() {
            self.0.entry(pod.node.clone()).or_default().put(pod);
        }
    }

    fn delete(&mut self, pod: &Pod) {
        if let Some(pods) = self.0.get_mut(&pod.node) {
            pods.delete(pod);
        }
    }

    fn replace_all(&mut self, all: Vec<Pod>) {
        self.0.clear();
        all.into_iter().for_each(|pod| self.put(pod));
    }
}
