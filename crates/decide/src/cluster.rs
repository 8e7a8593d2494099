//! Trimmed copies of everything that is watched, and what has been derived from them.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::{ClusterPolicy, GpuCluster, NvidiaDriver, keys};
use gpu_driver_model::{
    Claim, Claims, DaemonSetOutline, DisruptionBudget, Named, Node, Phase, Pod, is_newer,
};
use gpu_driver_placement::{Revision, workload_fingerprint};
use gpu_driver_render::{CompanionKind, Content, OpenShift, Site};
use jiff::Timestamp;

use crate::setup::Setup;
use crate::view::View;
use crate::{Object, Resource, Schema, Set};

/// What a watch has seen.
#[derive(Clone, Debug)]
pub enum Update<T> {
    /// Every object that exists.
    Listed(Vec<T>),
    /// An object was created or changed.
    Applied(T),
    /// An object was deleted.
    Deleted(T),
}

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
    /// Stands for a [`Write::Fence`](crate::Write::Fence): since a decision asked for it, another pod has
    /// been changed, and that change has come in through [`Input::Pods`].
    Fenced {
        /// The node of the pod that was to be marked.
        node: String,
        /// The mark.
        token: String,
    },
    /// All ResourceClaims.
    Claims(Update<Claim>),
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
    /// The CRD of one of those three.
    Schemas(Update<Schema>),
    /// The DaemonSets in the operator's namespace.
    Sets(Update<Set>),
    /// One of those as a write of ours returned it.
    SetReadBack(Set),
    /// The ControllerRevisions there.
    Revisions(Update<Revision>),
    /// The ConfigMaps there.
    ConfigMaps(Update<Content>),
    /// The Secrets there.
    Secrets(Update<Content>),
    /// The operator's namespace itself.
    Namespace(Update<Object>),
    /// The companions of one kind that the operator has written.
    Companions(CompanionKind, Update<Object>),
    /// OpenShift's ClusterVersion `version`.
    ClusterVersion(Update<Object>),
    /// OpenShift's Proxy `cluster`.
    Proxy(Update<Object>),
    /// OpenShift's ImageStream `driver-toolkit`.
    ImageStream(Update<Object>),
}

/// One node and its pods. Either may be seen before the other.
#[derive(Clone, Debug, Default)]
pub(crate) struct Entry {
    pub(crate) node: Option<Node>,
    pub(crate) pods: Vec<Pod>,
    /// Driver pods and pre-pull pods.
    pub(crate) own_pods: Vec<Pod>,
    /// See [`Input::Fenced`].
    pub(crate) passed_fence: Box<str>,
    /// Kept until the node, its pods or the setup change.
    pub(crate) view: Option<View>,
    /// Since when it has seemed to carry what a dead driver-manager left.
    pub(crate) abandoned_since: Option<Timestamp>,
}

/// Everything watched but nodes and pods.
#[derive(Clone, Debug, Default)]
pub(crate) struct Objects {
    pub(crate) site: Site,
    pub(crate) claims: Claims,
    pub(crate) budgets: Vec<DisruptionBudget>,
    pub(crate) outlines: Vec<DaemonSetOutline>,
    pub(crate) drivers: BTreeMap<String, Resource<NvidiaDriver>>,
    pub(crate) policies: BTreeMap<String, Resource<ClusterPolicy>>,
    pub(crate) gpu_clusters: BTreeMap<String, Resource<GpuCluster>>,
    pub(crate) schemas: BTreeMap<String, Schema>,
    pub(crate) sets: BTreeMap<String, Set>,
    /// Only those of another operator: our pods carry their fingerprints.
    pub(crate) revisions: BTreeMap<String, Revision>,
    pub(crate) namespace: Option<Object>,
    pub(crate) companions: BTreeMap<CompanionKind, BTreeMap<String, Object>>,
    pub(crate) cluster_version: Option<Object>,
    pub(crate) proxy: Option<Object>,
    pub(crate) image_stream: Option<Object>,
}

/// The cluster as last seen. Decide only once every watch has listed.
#[derive(Clone, Debug)]
pub struct Cluster {
    pub(crate) objects: Objects,
    pub(crate) entries: BTreeMap<String, Entry>,
    /// Kept until something changes that reaches beyond one NVIDIADriver.
    pub(crate) setup: Option<Setup>,
    /// The units in it that have been edited since the last decision.
    pub(crate) edited: BTreeSet<usize>,
    /// Whether any node was waiting at the last decision.
    pub(crate) busy: bool,
}

/// How far an update reaches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Nothing,
    Decision,
    Setup,
}

impl Reach {
    fn when(self, condition: bool) -> Self {
        if condition { self } else { Self::Nothing }
    }
}

impl Cluster {
    /// An empty cluster.
    pub fn new(site: Site) -> Self {
        Self {
            objects: Objects { site, ..Objects::default() },
            entries: BTreeMap::new(),
            setup: None,
            edited: BTreeSet::new(),
            busy: true,
        }
    }

    /// Takes in what a watch has seen, and says whether the decision may have changed.
    pub fn apply(&mut self, input: Input) -> bool {
        let edited = self.setup.as_ref().and_then(|setup| setup.unit_edited_by(&input));
        let objects = &mut self.objects;
        let same_content =
            |one: &Content, other: &Content| one.fingerprint == other.fingerprint && one.keys == other.keys;
        let reach = match input {
            Input::Nodes(update) => self.update_nodes(update),
            Input::NodeReadBack(node) => {
                let known = self
                    .entries
                    .get(&node.name)
                    .and_then(|entry| entry.node.as_ref())
                    .is_some_and(|known| known.uid == node.uid);
                if known { self.put_node(node) } else { Reach::Nothing }
            }
            Input::Pods(update) => self.update_pods(update),
            Input::Fenced { node, token } => {
                self.entries.entry(node).and_modify(|entry| entry.passed_fence = token.into());
                Reach::Decision
            }
            Input::Claims(update) => self.update_claims(update),
            Input::Budgets(update) => {
                Reach::Decision.when(update_list(&mut objects.budgets, update) && self.busy)
            }
            Input::Outlines(update) => {
                Reach::Decision.when(update_list(&mut objects.outlines, update) && self.busy)
            }
            Input::Drivers(update) => {
                update_map(&mut objects.drivers, update, Resource::same_intent).max(Reach::Decision)
            }
            Input::Policies(update) => {
                update_map(&mut objects.policies, update, Resource::same_intent).max(Reach::Decision)
            }
            Input::GpuClusters(update) => {
                update_map(&mut objects.gpu_clusters, update, Resource::same_intent).max(Reach::Decision)
            }
            Input::Schemas(Update::Listed(schemas)) => {
                // Each CRD has a watch of its own.
                objects.schemas.extend(schemas.into_iter().map(|schema| (schema.key().1.into(), schema)));
                Reach::Decision
            }
            Input::Schemas(update) => {
                update_map(&mut objects.schemas, update, |_, _| false).min(Reach::Decision)
            }
            Input::Sets(update) => objects.update_sets(update),
            Input::SetReadBack(set) if objects.known_set(&set).is_some() => {
                objects.update_sets(Update::Applied(set))
            }
            Input::SetReadBack(_) => Reach::Nothing,
            Input::Revisions(update) => {
                update_map(&mut objects.revisions, only(update, is_inherited), |one, other| {
                    one.owner_uid == other.owner_uid
                })
            }
            Input::ConfigMaps(update) => update_map(&mut objects.site.config_maps, update, same_content),
            Input::Secrets(update) => update_map(&mut objects.site.secrets, update, same_content),
            Input::Companions(kind, update) => {
                update_map(objects.companions.entry(kind).or_default(), update, Object::eq)
            }
            Input::Namespace(update) => {
                objects.namespace = single(update);
                Reach::Decision
            }
            Input::ClusterVersion(update) => {
                objects.update_openshift(|objects| objects.cluster_version = single(update))
            }
            Input::Proxy(update) => objects.update_openshift(|objects| objects.proxy = single(update)),
            Input::ImageStream(update) => {
                objects.update_openshift(|objects| objects.image_stream = single(update))
            }
        };
        match (reach, edited) {
            (Reach::Setup, Some(unit)) => _ = self.edited.insert(unit),
            (Reach::Setup, None) => self.setup = None,
            _ => {}
        }
        reach > Reach::Nothing
    }

    /// Drops all that has been derived. The next decision is the same, but takes as long as the first.
    pub fn forget_derived(&mut self) {
        self.setup = None;
    }

    fn update_nodes(&mut self, update: Update<Node>) -> Reach {
        match update {
            Update::Applied(node) => return self.put_node(node),
            Update::Deleted(node) => {
                self.entries.entry(node.name).and_modify(|entry| (entry.node, entry.view) = (None, None));
            }
            Update::Listed(nodes) => {
                let listed: BTreeSet<_> = nodes.iter().map(|node| node.name.as_str()).collect();
                for (_, entry) in self.entries.iter_mut().filter(|(name, _)| !listed.contains(name.as_str()))
                {
                    (entry.node, entry.view) = (None, None);
                }
                nodes.into_iter().for_each(|node| _ = self.put_node(node));
            }
        }
        self.drop_empty_entries();
        Reach::Decision
    }

    fn put_node(&mut self, node: Node) -> Reach {
        let entry = self.entries.entry(node.name.clone()).or_default();
        if let Some(known) = entry.node.as_mut().filter(|known| known.uid == node.uid) {
            // The answer to a patch is taken in at once, so the watch can deliver older copies after it.
            if is_ahead(known, &node) {
                return Reach::Nothing;
            }
            known.resource_version.clone_from(&node.resource_version);
            if *known == node {
                return Reach::Nothing;
            }
        }
        (entry.node, entry.view) = (Some(node), None);
        Reach::Decision
    }

    fn update_pods(&mut self, update: Update<Pod>) -> Reach {
        match update {
            Update::Applied(pod) => self.put_pod(pod, true),
            Update::Deleted(pod) => self.put_pod(pod, false),
            Update::Listed(pods) => {
                for entry in self.entries.values_mut() {
                    (entry.pods, entry.own_pods, entry.view) = (Vec::new(), Vec::new(), None);
                }
                // From the back, so that the list's memory is returned as the entries grow.
                let mut pods = pods;
                while let Some(pod) = pods.pop() {
                    self.put_pod(pod, true);
                    if pods.len().is_multiple_of(1024) {
                        pods.shrink_to_fit();
                    }
                }
                self.drop_empty_entries();
                Reach::Decision
            }
        }
    }

    fn put_pod(&mut self, mut pod: Pod, exists: bool) -> Reach {
        if pod.node.is_empty() {
            return Reach::Nothing;
        }
        // Anyone can label a pod as a driver; only those in our namespace are.
        pod.driver.take_if(|_| pod.namespace != self.objects.site.namespace);
        let is_own = pod.driver.is_some();
        let matters = pod.phase != Phase::Finished
            || (is_own && !pod.is_driver())
            || (pod.terminating && !pod.claims.is_empty());
        let name = pod.node.clone();
        let entry = self.entries.entry(name.clone()).or_default();
        let watched =
            entry.view.take().is_none_or(|view| view.watches_pods || (self.busy && view.fleet.is_some()));
        let was_own = entry.own_pods.iter().any(|known| known.uid == pod.uid);
        for pods in [&mut entry.pods, &mut entry.own_pods] {
            pods.retain(|known| known.uid != pod.uid);
        }
        if exists && matters {
            let pods = if is_own { &mut entry.own_pods } else { &mut entry.pods };
            pods.reserve_exact(1);
            pods.insert(pods.partition_point(|known| known.key() < pod.key()), pod);
        }
        if entry.is_empty() {
            self.entries.remove(&name);
        }
        Reach::Decision.when(is_own || was_own || watched)
    }

    fn update_claims(&mut self, update: Update<Claim>) -> Reach {
        match update {
            Update::Listed(claims) => self.objects.claims = claims.into_iter().collect(),
            Update::Applied(claim) => self.objects.claims.insert(claim),
            Update::Deleted(claim) => self.objects.claims.remove(&claim.namespace, &claim.name),
        }
        let forgotten = self
            .entries
            .values_mut()
            .filter_map(|entry| entry.view.take_if(|view| view.watches_pods))
            .count();
        Reach::Decision.when(self.busy || forgotten > 0)
    }

    fn drop_empty_entries(&mut self) {
        self.entries.retain(|_, entry| !entry.is_empty());
    }
}

impl Entry {
    fn is_empty(&self) -> bool {
        self.node.is_none() && self.pods.is_empty() && self.own_pods.is_empty()
    }
}

impl Objects {
    fn known_set(&self, set: &Set) -> Option<&Set> {
        self.sets.get(set.key().1).filter(|known| known.0.metadata.uid == set.0.metadata.uid)
    }

    /// Keeps the later of two copies. Behind our own write, an old template could look like the wanted one.
    fn update_sets(&mut self, update: Update<Set>) -> Reach {
        let latest = |set: Set| {
            let ahead = self.known_set(&set).filter(|known| is_ahead(*known, &set));
            ahead.cloned().unwrap_or(set)
        };
        let update = match only(update, Set::runs_driver) {
            Update::Listed(all) => Update::Listed(all.into_iter().map(latest).collect()),
            Update::Applied(set) => Update::Applied(latest(set)),
            deleted @ Update::Deleted(_) => deleted,
        };
        update_map(&mut self.sets, update, Set::same_intent).max(Reach::Decision)
    }

    fn update_openshift(&mut self, change: impl FnOnce(&mut Self)) -> Reach {
        change(self);
        let openshift = self.cluster_version.as_ref().map(|cluster_version| {
            let mut openshift = OpenShift::default();
            let items = |object: &'_ Object, pointer| {
                object.0.pointer(pointer).and_then(|list| list.as_array().cloned()).unwrap_or_default()
            };
            let completed = items(cluster_version, "/status/history")
                .into_iter()
                .find(|entry| entry["state"] == "Completed")
                .unwrap_or_default();
            openshift.version = completed["version"]
                .as_str()
                .unwrap_or_default()
                .split('.')
                .take(2)
                .collect::<Vec<_>>()
                .join(".");
            for tag in self.image_stream.iter().flat_map(|stream| items(stream, "/spec/tags")) {
                if let Some((name, image)) = tag["name"]
                    .as_str()
                    .filter(|name| !["", "latest"].contains(name))
                    .zip(tag["from"]["name"].as_str())
                {
                    openshift.toolkit_images.insert(name.into(), image.into());
                }
            }
            let setting =
                |field| self.proxy.as_ref().map(|proxy| proxy.text(field).to_owned()).unwrap_or_default();
            openshift.proxy.http = setting("/spec/httpProxy");
            openshift.proxy.https = setting("/spec/httpsProxy");
            openshift.proxy.no_proxy = setting("/spec/noProxy");
            openshift.proxy.trusted_ca = setting("/spec/trustedCA/name");
            openshift
        });
        Reach::Setup.when(std::mem::replace(&mut self.site.openshift, openshift) != self.site.openshift)
    }
}

/// Whether `known` is certainly later than `other`. Versions that cannot be ordered are not.
fn is_ahead<T: Named>(known: &T, other: &T) -> bool {
    let (known, other) = (known.resource_version(), other.resource_version());
    is_newer(known, other) && !is_newer(other, known)
}

fn is_inherited(revision: &Revision) -> bool {
    let mut init_containers =
        revision.template.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    workload_fingerprint(&revision.template).is_none()
        && init_containers.any(|container| container.name == keys::MANAGER_CONTAINER)
}

/// Treats the objects that are not wanted as absent.
fn only<T>(update: Update<T>, wanted: fn(&T) -> bool) -> Update<T> {
    match update {
        Update::Listed(all) => Update::Listed(all.into_iter().filter(wanted).collect()),
        Update::Applied(object) if !wanted(&object) => Update::Deleted(object),
        other => other,
    }
}

fn single(update: Update<Object>) -> Option<Object> {
    match update {
        Update::Listed(all) => all.into_iter().next(),
        Update::Applied(object) => Some(object),
        Update::Deleted(_) => None,
    }
}

fn update_map<T: Named>(map: &mut BTreeMap<String, T>, update: Update<T>, same: fn(&T, &T) -> bool) -> Reach {
    let changed = match update {
        Update::Listed(all) => {
            *map = all.into_iter().map(|object| (object.key().1.into(), object)).collect();
            true
        }
        Update::Applied(object) => {
            let changed = !map.get(object.key().1).is_some_and(|known| same(known, &object));
            map.insert(object.key().1.into(), object);
            changed
        }
        Update::Deleted(object) => map.remove(object.key().1).is_some(),
    };
    Reach::Setup.when(changed)
}

/// Keeps a list sorted by namespace and name, and says whether anything was stored or removed.
fn update_list<T: Named>(list: &mut Vec<T>, update: Update<T>) -> bool {
    let find = |list: &[T], object: &T| list.binary_search_by(|known| known.key().cmp(&object.key()));
    match update {
        Update::Listed(all) => {
            *list = all;
            list.sort_by(|one, other| one.key().cmp(&other.key()));
        }
        Update::Applied(object) => match find(list, &object) {
            Ok(index) => list[index] = object,
            Err(index) => list.insert(index, object),
        },
        Update::Deleted(object) => return find(list, &object).map(|index| list.remove(index)).is_ok(),
    }
    true
}
