//! A copy of the cluster that the operator's decision code can be asked about.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::{ClusterPolicy, GpuCluster, NvidiaDriver, Status};
use gpu_driver_decide::{
    Cluster, Input, Object, Resource, ResourceId, ResourceKind, Site, Update, WatchedDaemonSet,
};
use gpu_driver_model::{DaemonSetOutline, DisruptionBudget, Mirror, Node, Pod};
use gpu_driver_render::CompanionKind;
use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::drivers::Driver;

const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";

/// The cluster at one moment. Changing it changes nothing outside.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub(crate) cluster: Cluster,
    pub(crate) namespace: String,
    // Objects cannot be read back out of a `Cluster`, so those that a forecast changes are also kept here.
    pub(crate) nodes: BTreeMap<String, Node>,
    pub(crate) pods: PodsByNode,
    pub(crate) sets: BTreeMap<String, WatchedDaemonSet>,
    pub(crate) budgets: Vec<DisruptionBudget>,
    pub(crate) outlines: Vec<DaemonSetOutline>,
    pub(crate) companions: BTreeMap<CompanionKind, BTreeMap<String, Object>>,
    /// The operator's namespace itself, if it could be read.
    pub(crate) namespaces: Vec<Object>,
    drivers: BTreeMap<String, Resource<NvidiaDriver>>,
    policies: BTreeMap<String, Resource<ClusterPolicy>>,
    gpu_clusters: BTreeMap<String, Resource<GpuCluster>>,
    /// The plurals of the kinds that the user may not list.
    pub(crate) hidden: BTreeSet<String>,
    /// The operator's settings could not be read, and were taken from its DaemonSets.
    pub(crate) site_guessed: bool,
    /// What else could not be read, and what follows from that.
    pub(crate) notes: Vec<String>,
}

/// The pods that are bound to a node: by node, and there sorted by namespace and name.
#[derive(Clone, Debug, Default)]
pub(crate) struct PodsByNode(BTreeMap<String, Vec<Pod>>);

impl PodsByNode {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Pod> {
        self.0.values().flatten()
    }
}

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

/// The resource version of an object's next copy. The operator ignores a copy that is older than the one it has.
pub(crate) fn version_after(version: &str) -> String {
    version.parse::<u128>().unwrap_or(0).saturating_add(1).to_string()
}

/// Changes a copy of a resource. One that is being deleted goes with its last finalizer.
fn edited<T: kube::Resource + Clone>(
    resource: Option<&Resource<T>>,
    change: impl FnOnce(&mut ObjectMeta, &mut Option<Status>),
) -> Option<Update<Resource<T>>> {
    let mut resource = resource?.clone();
    change(resource.object.meta_mut(), &mut resource.status);
    let meta = resource.object.meta_mut();
    meta.resource_version = Some(version_after(meta.resource_version.as_deref().unwrap_or_default()));
    let gone = meta.deletion_timestamp.is_some() && meta.finalizers.as_ref().is_none_or(Vec::is_empty);
    Some(if gone { Update::Deleted(resource) } else { Update::Applied(resource) })
}

impl Snapshot {
    /// An empty cluster.
    pub fn new(site: Site) -> Self {
        Self {
            namespace: site.namespace.clone(),
            cluster: Cluster::new(site),
            nodes: BTreeMap::new(),
            pods: PodsByNode::default(),
            sets: BTreeMap::new(),
            budgets: Vec::new(),
            outlines: Vec::new(),
            companions: BTreeMap::new(),
            namespaces: Vec::new(),
            drivers: BTreeMap::new(),
            policies: BTreeMap::new(),
            gpu_clusters: BTreeMap::new(),
            hidden: BTreeSet::new(),
            site_guessed: false,
            notes: Vec::new(),
        }
    }

    /// Takes in what a watch has seen.
    pub fn apply(&mut self, input: Input) {
        match &input {
            Input::Nodes(update) => update.clone().fold_into(&mut self.nodes),
            Input::Sets(update) => update.clone().fold_into(&mut self.sets),
            Input::Budgets(update) => update.clone().fold_into(&mut self.budgets),
            Input::Drivers(update) => update.clone().fold_into(&mut self.drivers),
            Input::Policies(update) => update.clone().fold_into(&mut self.policies),
            Input::GpuClusters(update) => update.clone().fold_into(&mut self.gpu_clusters),
            Input::Pods(update) => update.clone().fold_into(&mut self.pods),
            Input::Outlines(update) => update.clone().fold_into(&mut self.outlines),
            Input::Companions(kind, update) => {
                update.clone().fold_into(self.companions.entry(*kind).or_default())
            }
            Input::Namespace(update) => update.clone().fold_into(&mut self.namespaces),
            _ => {}
        }
        self.cluster.apply(input);
    }

    pub(crate) fn hides(&self, plural: &str) -> bool {
        self.hidden.contains(plural)
    }

    /// The status of each resource that can have components.
    pub(crate) fn stacks(&self) -> impl Iterator<Item = (ResourceId, &Status)> {
        let policies = self.policies.iter().map(|(name, it)| (ResourceKind::ClusterPolicy, name, &it.status));
        let clusters =
            self.gpu_clusters.iter().map(|(name, it)| (ResourceKind::GpuCluster, name, &it.status));
        let all = policies.chain(clusters);
        all.filter_map(|(kind, name, status)| {
            Some((ResourceId { kind, name: name.clone() }, status.as_ref()?))
        })
    }

    /// The metadata and status of a resource of any kind.
    pub(crate) fn resource(&self, id: &ResourceId) -> Option<(ObjectMeta, Option<Status>)> {
        match id.kind {
            ResourceKind::GpuCluster => {
                self.gpu_clusters.get(&id.name).map(|it| (it.object.metadata.clone(), it.status.clone()))
            }
            _ => self.driver(id).map(|driver| (driver.meta, driver.status)),
        }
    }

    pub(crate) fn pods_on(&self, node: &str) -> impl Iterator<Item = &Pod> {
        self.pods.0.get(node).into_iter().flatten()
    }

    pub(crate) fn drivers(&self) -> impl Iterator<Item = Driver> {
        let own = self.drivers.values().map(|it| Driver::of_nvidia_driver(it, self.policies.values()));
        own.chain(self.policies.values().map(Driver::from))
    }

    pub(crate) fn driver(&self, id: &ResourceId) -> Option<Driver> {
        match id.kind {
            ResourceKind::NvidiaDriver => {
                self.drivers.get(&id.name).map(|it| Driver::of_nvidia_driver(it, self.policies.values()))
            }
            ResourceKind::ClusterPolicy => self.policies.get(&id.name).map(Driver::from),
            _ => None,
        }
    }

    pub(crate) fn edit(
        &mut self,
        id: &ResourceId,
        change: impl FnOnce(&mut ObjectMeta, &mut Option<Status>),
    ) {
        let input = match id.kind {
            ResourceKind::NvidiaDriver => edited(self.drivers.get(&id.name), change).map(Input::Drivers),
            ResourceKind::ClusterPolicy => edited(self.policies.get(&id.name), change).map(Input::Policies),
            _ => edited(self.gpu_clusters.get(&id.name), change).map(Input::GpuClusters),
        };
        input.into_iter().for_each(|input| self.apply(input));
    }

    /// Stores a DaemonSet as the API server would, and as seen by the DaemonSet controller.
    pub(crate) fn put_set(&mut self, mut set: Box<DaemonSet>) {
        let name = set.metadata.name.clone().unwrap_or_default();
        let changes_spec = self.sets.get(&name).is_none_or(|before| before.0.spec != set.spec);
        let before = self.sets.get(&name).map(|set| &set.0.metadata);
        // The operator replaces a pod that fails before it has run once this has gone up.
        let templates = before.and_then(|meta| meta.annotations.as_ref()?.get(TEMPLATE_GENERATION));
        if let Some(count) = templates.filter(|_| changes_spec).map(|count| version_after(count)) {
            set.metadata.annotations.get_or_insert_default().insert(TEMPLATE_GENERATION.into(), count);
        }
        let generation = before.and_then(|meta| meta.generation).unwrap_or(0);
        let generation = Some(generation.saturating_add(changes_spec.into()));
        set.metadata.uid = before.and_then(|meta| meta.uid.clone()).or(Some(format!("planned-{name}")));
        set.metadata.generation = generation;
        let version = before.and_then(|meta| meta.resource_version.as_deref());
        set.metadata.resource_version = Some(version_after(version.unwrap_or_default()));
        set.status = Some(DaemonSetStatus { observed_generation: generation, ..DaemonSetStatus::default() });
        self.apply(Input::Sets(Update::Applied(WatchedDaemonSet(set))));
    }
}
