//! Nodes, each with its pods.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::keys;
use gpu_driver_model::{Claims, GpuSlice, Named, Node, Phase, Pod, Update, is_newer};
use gpu_driver_placement::has_gpu;
use gpu_driver_render::Site;
use gpu_driver_render::components::Runtime;

use super::change::{Change, NodeName};
use super::others::is_others_driver;

/// One node and its pods. Either may be seen before the other.
#[derive(Clone, Debug)]
pub(crate) struct NodeEntry {
    pub(crate) name: NodeName,
    pub(crate) node: Option<Node>,
    /// Driver pods, pre-pull pods and test pods, by name.
    pub(crate) own_pods: Vec<Pod>,
    /// All its other pods, by namespace and name.
    pub(crate) pods: Vec<Pod>,
    /// The token of the last [`Input::Fenced`](super::Input::Fenced).
    pub(crate) passed_fence: Box<str>,
    pub(crate) slices: Vec<GpuSlice>,
    /// Its container runtime, if it has a GPU.
    pub(crate) runtime: Option<Runtime>,
}

impl NodeEntry {
    /// How many GPUs the node offers, as allocatable resources or in its ResourceSlices.
    pub(crate) fn gpus_offered(&self) -> u32 {
        let latest = self.slices.iter().map(|slice| slice.generation).max();
        let current = self.slices.iter().filter(|slice| Some(slice.generation) == latest);
        let in_slices = current.map(|slice| slice.devices).sum::<usize>().try_into().unwrap_or(u32::MAX);
        self.node.as_ref().map_or(0, |node| node.allocatable_gpus).max(in_slices)
    }

    /// How many of those the DRA plugin has tainted.
    pub(crate) fn gpus_tainted(&self) -> u32 {
        self.slices.iter().map(|slice| slice.unhealthy_devices).sum::<usize>().try_into().unwrap_or(u32::MAX)
    }

    /// Whether a pod has a GPU under any name, as a virtual machine does.
    pub(crate) fn has_machine(&self) -> bool {
        self.pods.iter().any(Pod::is_machine)
    }

    /// Whether a pod that is no component has a GPU. An upgrade policy may count more.
    pub(crate) fn has_gpu_pod(&self, claims: &Claims) -> bool {
        let mut jobs = self.pods.iter().filter(|pod| pod.occupies_node() && pod.component.is_none());
        jobs.any(|pod| pod.requests_gpu || pod.may_hold_gpu_claim(claims))
    }

    fn put_pod(&mut self, pod: Pod, is_kept: bool, own_namespace: &str) -> Change {
        let take =
            |pods: &mut Vec<Pod>| Some(pods.remove(pods.iter().position(|known| known.uid == pod.uid)?));
        let mut before = take(&mut self.own_pods).or_else(|| take(&mut self.pods));
        // A driver pod may be deleted on condition of its version. Of any other, a new version alone is no news.
        if let Some(before) = before.as_mut().filter(|known| known.driver.is_none()) {
            before.resource_version.clone_from(&pod.resource_version);
        }
        let is_ours = |pod: &Pod| pod.driver.is_some() || pod.component.is_some();
        let matters = |pod: &Pod| is_ours(pod) || is_others_driver(pod, own_namespace);
        let change = if before.as_ref() == is_kept.then_some(&pod) {
            Change::Nothing
        } else if matters(&pod) || before.as_ref().is_some_and(matters) {
            Change::Node(self.name.clone())
        } else {
            Change::OtherPod(self.name.clone())
        };
        if is_kept {
            let pods = if pod.driver.is_some() { &mut self.own_pods } else { &mut self.pods };
            pods.reserve_exact(1);
            pods.insert(pods.partition_point(|known| known.key() < pod.key()), pod);
        }
        change
    }

    fn is_empty(&self) -> bool {
        self.node.is_none() && self.pods.is_empty() && self.own_pods.is_empty() && self.slices.is_empty()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Nodes {
    entries: BTreeMap<NodeName, NodeEntry>,
    /// How many GPU nodes have each container runtime.
    runtimes: BTreeMap<Runtime, usize>,
    /// The UIDs of the pods that show that a scheduler shares GPUs.
    sharing_pods: BTreeSet<String>,
    /// Those of the driver pods whose driver-manager has another image than the site's.
    other_managers: BTreeSet<String>,
}

impl Nodes {
    /// The nodes that exist, by name.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Node, &NodeEntry)> + Clone {
        self.entries.values().filter_map(|entry| Some((entry.node.as_ref()?, entry)))
    }

    /// The nodes that have a driver pod of the DaemonSet with this UID.
    pub(crate) fn with_driver_pod_of(&self, uid: &str) -> impl Iterator<Item = &Node> {
        let is_its = move |pod: &Pod| pod.driver.as_ref().is_some_and(|driver| driver.owner_uid == uid);
        self.iter().filter(move |(_, entry)| entry.own_pods.iter().any(is_its)).map(|(node, _)| node)
    }

    pub(crate) fn get(&self, name: &str) -> Option<(&Node, &NodeEntry)> {
        let entry = self.entries.get(name)?;
        Some((entry.node.as_ref()?, entry))
    }

    pub(crate) fn entry_of(&self, node: &str) -> Option<&NodeEntry> {
        self.entries.get(node)
    }

    /// The container runtimes of GPU nodes, each with how many have it.
    pub(crate) fn runtimes(&self) -> &BTreeMap<Runtime, usize> {
        &self.runtimes
    }

    pub(crate) fn has_sharing_scheduler(&self) -> bool {
        !self.sharing_pods.is_empty()
    }

    pub(super) fn runs_other_manager(&self) -> bool {
        !self.other_managers.is_empty()
    }

    fn entry(&mut self, name: &str) -> &mut NodeEntry {
        self.entries.entry(name.into()).or_insert_with_key(|name| NodeEntry {
            name: name.clone(),
            node: None,
            own_pods: Vec::new(),
            pods: Vec::new(),
            passed_fence: Box::default(),
            slices: Vec::new(),
            runtime: None,
        })
    }

    fn drop_if_empty(&mut self, name: &str) {
        if self.entries.get(name).is_some_and(NodeEntry::is_empty) {
            self.entries.remove(name);
        }
    }

    fn drop_all_empty(&mut self) {
        self.entries.retain(|_, entry| !entry.is_empty());
    }

    pub(super) fn update_nodes(&mut self, update: Update<Node>) -> Change {
        match update {
            Update::Applied(node) => self.put_node(node),
            Update::Deleted(node) => {
                self.entry(&node.name).node = None;
                let change = self.count_runtime(&node.name);
                self.drop_if_empty(&node.name);
                change
            }
            Update::Listed(nodes) => {
                let were_in_use = self.runtimes_in_use();
                let listed: BTreeSet<_> = nodes.iter().map(|node| node.name.as_str()).collect();
                let gone: Vec<_> =
                    self.entries.keys().filter(|it| !listed.contains(&***it)).cloned().collect();
                for name in gone {
                    self.entry(&name).node = None;
                    self.count_runtime(&name);
                }
                for node in nodes {
                    self.put_node(node);
                }
                self.drop_all_empty();
                if self.runtimes_in_use() == were_in_use { Change::AllNodes } else { Change::Configuration }
            }
        }
    }

    /// Takes in the answer to a request. It cannot bring back a node that the watch has seen deleted.
    pub(super) fn read_back(&mut self, node: Node) -> Change {
        let known = self.entries.get(&*node.name).and_then(|entry| entry.node.as_ref());
        if known.is_some_and(|known| known.uid == node.uid) { self.put_node(node) } else { Change::Nothing }
    }

    fn put_node(&mut self, node: Node) -> Change {
        let entry = self.entry(&node.name);
        if let Some(known) = entry.node.as_mut().filter(|known| known.uid == node.uid) {
            // The answer to a patch is taken in at once, so the watch can deliver older copies after it.
            if is_ahead(known, &node) {
                return Change::Nothing;
            }
            known.follow(&node);
            if *known == node {
                return Change::Nothing;
            }
        }
        let name = node.name.clone();
        entry.node = Some(node);
        self.count_runtime(&name)
    }

    /// Follows a change to a node. The first or the last node of a runtime changes the toolkit's DaemonSets.
    fn count_runtime(&mut self, name: &str) -> Change {
        let entry = self.entry(name);
        let (name, now) = (entry.name.clone(), entry.node.as_ref().and_then(runtime_of));
        let before = std::mem::replace(&mut entry.runtime, now);
        if before == now {
            return Change::Node(name);
        }
        let were_in_use = self.runtimes_in_use();
        if let Some(runtime) = now {
            *self.runtimes.entry(runtime).or_default() += 1;
        }
        self.runtimes.retain(|runtime, nodes| {
            *nodes -= usize::from(Some(*runtime) == before);
            *nodes > 0
        });
        if self.runtimes_in_use() == were_in_use { Change::Node(name) } else { Change::Configuration }
    }

    fn runtimes_in_use(&self) -> Vec<Runtime> {
        self.runtimes.keys().copied().collect()
    }

    pub(super) fn update_slices(&mut self, update: Update<GpuSlice>) -> Change {
        match update {
            Update::Listed(all) => {
                self.entries.values_mut().for_each(|entry| entry.slices.clear());
                all.into_iter().for_each(|slice| _ = self.update_slices(Update::Applied(slice)));
                self.drop_all_empty();
                Change::AllNodes
            }
            Update::Applied(ref slice) | Update::Deleted(ref slice) => {
                let node = slice.node.clone();
                let entry = self.entry(&node);
                update.fold_into(&mut entry.slices);
                let change = Change::Node(entry.name.clone());
                self.drop_if_empty(&node);
                change
            }
        }
    }

    pub(super) fn pass_fence(&mut self, node: &str, token: String) -> Change {
        let Some(entry) = self.entries.get_mut(node) else { return Change::Nothing };
        entry.passed_fence = token.into();
        Change::Node(entry.name.clone())
    }

    pub(super) fn update_pods(&mut self, update: Update<Pod>, site: &Site) -> Change {
        let signs = |nodes: &Self| (nodes.has_sharing_scheduler(), nodes.runs_other_manager());
        let before = signs(self);
        let change = match update {
            Update::Applied(pod) => self.put_pod(pod, true, site),
            Update::Deleted(pod) => self.put_pod(pod, false, site),
            Update::Listed(mut pods) => {
                self.sharing_pods.clear();
                self.other_managers.clear();
                for entry in self.entries.values_mut() {
                    entry.pods = Vec::new();
                    entry.own_pods = Vec::new();
                }
                // From the back, so that the list's memory is returned as the entries grow.
                while let Some(pod) = pods.pop() {
                    self.put_pod(pod, true, site);
                    if pods.len().is_multiple_of(1024) {
                        pods.shrink_to_fit();
                    }
                }
                self.drop_all_empty();
                Change::AllNodes
            }
        };
        if signs(self) == before { change } else { Change::Configuration }
    }

    fn put_pod(&mut self, mut pod: Pod, exists: bool, site: &Site) -> Change {
        if pod.node.is_empty() {
            return Change::Nothing;
        }
        // Anyone can label a pod as a driver; only those in our namespace are.
        pod.driver.take_if(|_| pod.namespace != site.namespace);
        pod.component.take_if(|_| pod.namespace != site.namespace);
        let is_kept = exists && is_worth_keeping(&pod);
        let manager = pod.driver.as_ref().filter(|_| pod.runs_manager).map(|it| &it.manager_image);
        note(
            &mut self.other_managers,
            &pod,
            is_kept && manager.is_some_and(|it| *it != site.validator_image),
        );
        note(&mut self.sharing_pods, &pod, exists && pod.shows_gpu_sharing);

        let node = pod.node.clone();
        let change = self.entry(&node).put_pod(pod, is_kept, &site.namespace);
        self.drop_if_empty(&node);
        change
    }
}

fn note(uids: &mut BTreeSet<String>, pod: &Pod, is_one: bool) {
    if is_one {
        uids.insert(pod.uid.clone());
    } else {
        uids.remove(&pod.uid);
    }
}

/// A kubelet that cannot reach its runtime reports no version. The node then keeps the runtime of its label.
fn runtime_of(node: &Node) -> Option<Runtime> {
    let reported = Runtime::of(&node.runtime, &node.kubelet_version, &node.labels);
    reported.or_else(|| Runtime::parse(node.labels.get(keys::RUNTIME)?)).filter(|_| has_gpu(node))
}

/// A finished pod matters only if it shows that a pre-pull or a test is done, may be a validator that has failed, or
/// has claims that are yet to be released.
fn is_worth_keeping(pod: &Pod) -> bool {
    let is_pre_pull_or_test = pod.driver.is_some() && !pod.is_driver();
    let may_be_failed_validator = pod.failed && pod.driver.is_none();
    pod.phase != Phase::Finished
        || is_pre_pull_or_test
        || may_be_failed_validator
        || (pod.terminating && !pod.claims.is_empty())
}

/// Whether `known` is certainly later than `other`. Versions that cannot be ordered are not.
pub(super) fn is_ahead<T: Named>(known: &T, other: &T) -> bool {
    let (known, other) = (known.resource_version(), other.resource_version());
    is_newer(known, other) && !is_newer(other, known)
}
