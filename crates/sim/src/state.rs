//! The cluster's state, and the changes to a node or a pod that its controllers share.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_decide::{Cluster, Decision, Feedback, Input, NodeReport, Site, Update};
use gpu_driver_model::{Node, Pod, Scheduling};
use jiff::Timestamp;

use crate::objects::Objects;

/// A cluster, and an operator whose watches are never behind.
#[derive(Clone, Debug)]
pub struct Sim {
    operator: Cluster,
    pub(crate) namespace: String,
    pub(crate) objects: Objects,
    /// For each DaemonSet that has been written, where its pods go and what they look like.
    pub(crate) templates: BTreeMap<String, (Scheduling, Pod)>,
    /// The nodes that the DaemonSet controller has yet to look at.
    pub(crate) changed: BTreeSet<String>,
    /// Whether it has yet to look at all of them.
    pub(crate) has_new_placement: bool,
    /// The nodes with a pod that is starting or ending.
    pub(crate) unsettled: BTreeSet<String>,
    /// Gives new pods their names and UIDs.
    pub(crate) serial: u64,
}

/// The resource version of an object's next copy. The operator ignores a copy that is older than the one it has.
pub(crate) fn version_after(version: &str) -> String {
    version.parse::<u128>().unwrap_or(0).saturating_add(1).to_string()
}

impl Sim {
    /// An empty cluster.
    pub fn new(site: Site) -> Self {
        Self {
            namespace: site.namespace.clone(),
            operator: Cluster::new(site),
            objects: Objects::default(),
            templates: BTreeMap::new(),
            changed: BTreeSet::new(),
            has_new_placement: false,
            unsettled: BTreeSet::new(),
            serial: 0,
        }
    }

    /// The operator's namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// What the cluster holds.
    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// Stores objects as they are, and says whether the decision may have changed. No controller acts on it.
    pub fn apply(&mut self, input: Input) -> bool {
        self.objects.apply(&input);
        self.operator.apply(input)
    }

    /// See [`Cluster::decide`].
    pub fn decide(&mut self, now: Timestamp, feedback: &Feedback) -> Decision {
        self.operator.decide(now, feedback)
    }

    /// See [`Cluster::explain`].
    pub fn explain(&mut self, now: Timestamp) -> Vec<NodeReport> {
        self.operator.explain(now)
    }

    /// See [`Cluster::forget_derived`].
    pub fn forget_derived(&mut self) {
        self.operator.forget_derived();
    }

    /// Changes a node. Returns whether there is one of that name.
    pub fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) -> bool {
        let Some(mut node) = self.objects.nodes.get(name).cloned() else { return false };
        edit(&mut node);
        node.resource_version = version_after(&node.resource_version);
        self.changed.insert(name.into());
        self.apply(Input::Nodes(Update::Applied(node)));
        true
    }

    /// Takes a pod away at once.
    pub fn remove_pod(&mut self, pod: Pod) {
        self.changed.insert(pod.node.clone());
        self.apply(Input::Pods(Update::Deleted(pod)));
    }

    pub(crate) fn put_pod(&mut self, mut pod: Pod) {
        pod.resource_version = version_after(&pod.resource_version);
        self.apply(Input::Pods(Update::Applied(pod)));
    }

    /// Only a driver pod takes time to end.
    pub(crate) fn delete_pod(&mut self, mut pod: Pod) {
        if !pod.is_driver() {
            return self.remove_pod(pod);
        }
        self.unsettled.insert(pod.node.clone());
        pod.terminating = true;
        self.put_pod(pod);
    }

    /// Copies of some pods of a node, to change them.
    pub(crate) fn pods_where(&self, node: &str, is_wanted: impl Fn(&Pod) -> bool) -> Vec<Pod> {
        self.objects.pods_on(node).filter(|pod| is_wanted(pod)).cloned().collect()
    }
}
