//! The rest of Kubernetes, in memory: the API server, the DaemonSet controller and the kubelets.
//!
//! Everything happens at once, except that a deleted driver pod stays until the forecast's next step. That
//! delay stands for a node's whole upgrade, and is what groups nodes into waves.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::keys;
use gpu_driver_decide::{Input, PodRef, Update, WatchedDaemonSet, Write};
use gpu_driver_model::{Controller, Labels, Phase, Pod, Scheduling, eviction};
use gpu_driver_render::{Companion, CompanionKind};
use gpu_driver_stack::PART_LABEL;
use gpu_driver_upgrade::Standing;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::Snapshot;
use crate::snapshot::version_after;

pub(super) struct World {
    pub(super) snapshot: Snapshot,
    /// For the DaemonSet of each driver and component, where its pods go and what they look like.
    pub(super) templates: BTreeMap<String, (Scheduling, Pod)>,
    /// The nodes that the DaemonSet controller has yet to look at.
    changed: BTreeSet<String>,
    /// The nodes with a pod that is starting or ending.
    unsettled: BTreeSet<String>,
    /// Gives new pods their names and UIDs.
    serial: u64,
}

fn owner(pod: &Pod) -> Option<&str> {
    pod.driver.as_ref().map(|driver| driver.owner_uid.as_str())
}

fn start(pod: &mut Pod) {
    (pod.phase, pod.ready, pod.runs_manager) = (Phase::Running, true, false);
    pod.driver.iter_mut().for_each(|driver| driver.pulled = true);
    if is_test(pod) {
        (pod.phase, pod.ready) = (Phase::Finished, false);
    }
}

/// Every test is assumed to pass.
fn is_test(pod: &Pod) -> bool {
    pod.driver.is_some() && pod.labels.contains(keys::TEST)
}

/// Whether this is a driver or pre-pull pod that is not ready yet but shows no trouble. Such a pod is assumed
/// to become ready.
fn is_starting(pod: &Pod) -> bool {
    (!pod.ready || is_test(pod))
        && pod.phase != Phase::Finished
        && pod.driver.as_ref().is_some_and(|driver| driver.trouble.is_empty())
}

impl World {
    pub(super) fn new(mut snapshot: Snapshot) -> Self {
        // The forecast assumes that the new driver passes validation. With no labels known of the pods of other
        // DaemonSets, no validator pod is waited for. Other people's plugins are still told by name and image.
        let mut outlines = std::mem::take(&mut snapshot.outlines);
        outlines.retain(|outline| !outline.pod_labels.contains("resource.nvidia.com/computeDomain"));
        outlines.iter_mut().for_each(|outline| outline.pod_labels = Labels::default());
        snapshot.apply(Input::Outlines(Update::Listed(outlines)));
        let is_ours = |set: &&WatchedDaemonSet| set.runs_driver() || set.0.labels().contains_key(PART_LABEL);
        let sets: Vec<_> = snapshot.sets.values().filter(is_ours).cloned().collect();
        let (changed, unsettled) = Default::default();
        let mut world = Self { snapshot, templates: BTreeMap::new(), changed, unsettled, serial: 0 };
        world.settle_component_pods();
        let passing = world.snapshot.pods.iter().filter(|pod| pod.terminating || is_starting(pod));
        world.unsettled = passing.map(|pod| pod.node.clone()).collect();
        sets.into_iter().for_each(|set| _ = world.write(Write::PutDaemonSet(set.0)));
        let nodes = world.snapshot.nodes.values().filter(|node| !Standing::of(node).is_failed());
        for node in nodes.map(|node| node.name.clone()).collect::<Vec<_>>() {
            world.return_gpus(&node);
        }
        world
    }

    /// A node in mid-upgrade is assumed to get back the GPUs that it had.
    fn return_gpus(&mut self, name: &str) {
        let Some(node) = self.snapshot.nodes.get(name) else { return };
        if let Some(before) =
            Standing::of(node).gpus_before().filter(|before| node.allocatable_gpus < *before)
        {
            let mut node = node.clone();
            node.allocatable_gpus = before;
            node.resource_version = version_after(&node.resource_version);
            self.snapshot.apply(Input::Nodes(Update::Applied(node)));
        }
    }

    /// Makes a write. Returns false if it is one that changes no decision.
    pub(super) fn write(&mut self, write: Write) -> bool {
        match write {
            Write::PatchNode { name, patch, .. } => {
                let Some(mut node) = self.snapshot.nodes.get(&name).cloned() else { return false };
                patch.apply(&mut node);
                node.resource_version = version_after(&node.resource_version);
                self.snapshot.apply(Input::Nodes(Update::Applied(node)));
                self.changed.insert(name);
            }
            Write::Fence(pod, token) => {
                let Some(mut pod) = self.find(&pod) else { return false };
                pod.driver.iter_mut().for_each(|driver| driver.fence.clone_from(&token));
                self.put(pod);
            }
            Write::Evict(pod) => match self.find(&pod) {
                Some(pod) if !pod.terminating => self.evict(pod),
                _ => return false,
            },
            Write::DeletePod { pod, .. } => match self.find(&pod) {
                Some(pod) if pod.is_driver() && !pod.terminating => self.end(pod),
                Some(pod) if !pod.terminating => self.remove(pod),
                _ => return false,
            },
            Write::CreatePod(node, pod) => {
                let Ok(pod) = serde_json::to_value(pod).and_then(serde_json::from_value) else {
                    return false;
                };
                // Here a DaemonSet has the template that is on trial, and so makes that pod itself.
                if Pod::is_driver(&pod) {
                    return false;
                }
                self.create(pod, &node);
            }
            Write::PutDaemonSet(set) => {
                let name = set.metadata.name.clone().unwrap_or_default();
                self.snapshot.put_set(set);
                self.templates
                    .extend(self.snapshot.sets.get(&name).and_then(template).map(|made| (name, made)));
                self.changed.extend(self.snapshot.nodes.keys().cloned());
            }
            Write::DeleteDaemonSet { name, .. } => {
                self.templates.remove(&name);
                let Some(set) = self.snapshot.sets.get(&name).cloned() else { return false };
                self.remove_component_pods(&set.0.uid().unwrap_or_default());
                self.snapshot.apply(Input::Sets(Update::Deleted(set)));
            }
            Write::ApplyCompanion(companion) => self.put_companion(companion),
            Write::DeleteCompanion(kind, name, _) => {
                let known = self.snapshot.companions.get(&kind).and_then(|all| all.get(&name));
                let Some(object) = known.filter(|it| it.json()["metadata"]["labels"][PART_LABEL].is_string())
                else {
                    return false;
                };
                self.snapshot.apply(Input::Companions(kind, Update::Deleted(object.clone())));
            }
            Write::LabelNamespace(labels) => {
                let Some(mut namespace) = self.snapshot.namespaces.first().map(|it| it.json().clone()) else {
                    return false;
                };
                for (key, value) in labels {
                    namespace["metadata"]["labels"][key] = value.into();
                }
                self.snapshot.apply(Input::Namespace(Update::Applied(namespace.into())));
            }
            Write::SetFinalizers { resource, finalizers, .. } => {
                self.snapshot.edit(&resource, |meta, _| meta.finalizers = Some(finalizers));
            }
            Write::SetStatus { resource, status, urgent, .. } => {
                self.snapshot.edit(&resource, |_, stored| *stored = Some(*status));
                return urgent;
            }
        }
        true
    }

    /// A Deployment rolls out at once.
    fn put_companion(&mut self, Companion { kind, mut body, .. }: Companion) {
        if kind == CompanionKind::Deployment {
            body["metadata"]["generation"] = json!(1);
            body["status"] =
                json!({"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "availableReplicas": 1});
        }
        self.snapshot.apply(Input::Companions(kind, Update::Applied(body.into())));
    }

    /// Gives nodes the pods that they lack, and ends those that no longer belong. Returns whether
    /// there was any.
    pub(super) fn run_daemon_sets(&mut self) -> bool {
        let (mut missing, mut misplaced) = (Vec::new(), Vec::new());
        let changed = std::mem::take(&mut self.changed);
        let mut any = false;
        for node in &changed {
            any |= self.place_component_pods(node);
        }
        for node in changed.iter().filter_map(|name| self.snapshot.nodes.get(name)) {
            let ours = |pod: &&Pod| pod.is_driver() && pod.namespace == self.snapshot.namespace;
            let present: Vec<_> = self.snapshot.pods_on(&node.name).filter(ours).collect();
            let mut vacant = present.iter().all(|pod| pod.phase == Phase::Finished);
            for (scheduling, template) in self.templates.values().filter(|(_, pod)| pod.is_driver()) {
                let own = present.iter().filter(|pod| owner(pod) == owner(template) && !pod.terminating);
                if !scheduling.selects(&node.name, &node.labels) {
                    misplaced.extend(own.map(|pod| (*pod).clone()));
                } else if vacant && !node.not_ready && scheduling.untolerated(node).is_none() {
                    missing.push((template.clone(), node.name.clone()));
                    vacant = false;
                }
            }
        }
        any |= !missing.is_empty() || !misplaced.is_empty();
        misplaced.into_iter().for_each(|pod| self.end(pod));
        for (template, node) in missing {
            // Pods on the node that were waiting for a driver, such as the validator, now become ready.
            let waiting =
                self.snapshot.pods_on(&node).filter(|pod| !pod.ready && pod.phase != Phase::Finished);
            for mut pod in waiting.cloned().collect::<Vec<_>>() {
                pod.ready = true;
                self.put(pod);
            }
            self.return_gpus(&node);
            self.create_from(template, &node);
        }
        any
    }

    /// Lets every pod that is starting or ending do so. Returns whether there was any.
    pub(super) fn run_kubelets(&mut self) -> bool {
        let nodes = std::mem::take(&mut self.unsettled);
        let up =
            nodes.iter().filter(|name| self.snapshot.nodes.get(*name).is_some_and(|node| !node.not_ready));
        let pods =
            up.flat_map(|node| self.snapshot.pods_on(node)).filter(|pod| pod.terminating || is_starting(pod));
        let pods: Vec<_> = pods.cloned().collect();
        let any = !pods.is_empty();
        for mut pod in pods {
            if pod.terminating {
                self.remove(pod);
            } else {
                start(&mut pod);
                self.put(pod);
            }
        }
        self.run_daemon_sets();
        any
    }

    /// Whether a disruption budget would make the API server refuse this write.
    pub(super) fn refuses(&self, write: &Write) -> bool {
        let Write::Evict(pod) = write else { return false };
        self.find(pod).is_some_and(|pod| eviction::is_protected(&pod, &self.snapshot.budgets))
    }

    /// A DaemonSet's pod is back at once. Any other goes, and takes the node's placeholders with it.
    fn evict(&mut self, mut pod: Pod) {
        if pod.controller == Controller::DaemonSet {
            pod.started = None;
            pod.ready_since = None;
            return self.put(pod);
        }
        let placeholders = self.snapshot.pods_on(&pod.node).filter(|other| other.is_placeholder());
        for placeholder in placeholders.cloned().collect::<Vec<_>>() {
            self.remove(placeholder);
        }
        self.remove(pod);
    }

    pub(super) fn remove(&mut self, pod: Pod) {
        self.changed.insert(pod.node.clone());
        self.snapshot.apply(Input::Pods(Update::Deleted(pod)));
    }

    fn find(&self, pod: &PodRef) -> Option<Pod> {
        self.snapshot
            .pods_on(&pod.node)
            .find(|known| known.namespace == pod.namespace && known.name == pod.name)
            .cloned()
    }

    pub(super) fn put(&mut self, mut pod: Pod) {
        pod.resource_version = version_after(&pod.resource_version);
        self.snapshot.apply(Input::Pods(Update::Applied(pod)));
    }

    pub(super) fn create_from(&mut self, mut template: Pod, node: &str) {
        template.name = format!("{}-{}", template.name, self.serial);
        self.create(template, node);
    }

    fn create(&mut self, mut pod: Pod, node: &str) {
        self.serial += 1;
        (pod.uid, pod.node) = (format!("planned-{}", self.serial), node.into());
        start(&mut pod);
        self.put(pod);
    }

    fn end(&mut self, mut pod: Pod) {
        self.unsettled.insert(pod.node.clone());
        pod.terminating = true;
        self.put(pod);
    }
}

fn template(WatchedDaemonSet(set): &WatchedDaemonSet) -> Option<(Scheduling, Pod)> {
    let template = &set.spec.as_ref()?.template;
    let mut metadata = template.metadata.clone()?;
    (metadata.name, metadata.namespace) = (set.metadata.name.clone(), set.metadata.namespace.clone());
    let mut pod: Value = json!({"metadata": metadata, "spec": template.spec});
    pod["metadata"]["ownerReferences"] =
        json!([{"kind": "DaemonSet", "uid": set.metadata.uid, "controller": true}]);
    Some((Scheduling::from(template.spec.as_ref()?), serde_json::from_value(pod).ok()?))
}
