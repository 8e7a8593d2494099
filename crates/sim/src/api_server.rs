//! The API server: carrying out the operator's writes.

use gpu_driver_decide::{Input, Share, Update, WatchedDaemonSet, Write};
use gpu_driver_model::{Controller, DaemonSetOutline, Labels, Pod, eviction};
use gpu_driver_render::{Companion, CompanionKind, Offers};
use k8s_openapi::api::apps::v1::{DaemonSet, DaemonSetStatus};
use serde_json::json;

use crate::state::{Sim, version_after};

const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";

impl Sim {
    /// Makes a write. Returns false if it is refused, or is one that changes no decision.
    pub fn write(&mut self, write: Write) -> bool {
        if self.refuses(&write) {
            return false;
        }
        match write {
            Write::PatchNode { name, patch, .. } => return self.edit_node(&name, |node| patch.apply(node)),
            Write::Fence(pod, token) => _ = self.apply(Input::Fenced { node: pod.node, token }),
            Write::Evict(pod) => match self.objects.pod(&pod) {
                Some(pod) if !pod.terminating => self.evict(pod.clone()),
                _ => return false,
            },
            Write::DeletePod { pod, .. } => match self.objects.pod(&pod) {
                Some(pod) if !pod.terminating => self.delete_pod(pod.clone()),
                _ => return false,
            },
            Write::CreatePod(node, pod) => match serde_json::to_value(pod).and_then(serde_json::from_value) {
                // Here a DaemonSet has the template that is on trial, and so makes a driver pod itself.
                Ok(pod) if !Pod::is_driver(&pod) => self.run_pod(pod, &node),
                _ => return false,
            },
            Write::PutDaemonSet(set) => self.put_set(set),
            Write::DeleteDaemonSet { name, .. } => {
                let Some(set) = self.objects.sets.get(&name).cloned() else { return false };
                self.collect_pods_of(&name, set.0.metadata.uid.as_deref());
                self.show_outline(&set.0, Update::Deleted);
                self.apply(Input::Sets(Update::Deleted(set)));
            }
            Write::ApplyCompanion(companion) => self.put_companion(companion),
            Write::DeleteCompanion(kind, name, _) => {
                let known = self.objects.companions.get(&kind).and_then(|all| all.get(&name));
                let Some(object) = known.cloned() else { return false };
                self.apply(Input::Companions(kind, Update::Deleted(object)));
            }
            Write::LabelNamespace(labels) => {
                let Some(mut namespace) = self.objects.namespace.as_ref().map(|it| it.json().clone()) else {
                    return false;
                };
                for (key, value) in labels {
                    namespace["metadata"]["labels"][key] = value.into();
                }
                self.apply(Input::Namespace(Update::Applied(namespace.into())));
            }
            Write::Share(share) => self.share(*share),
            Write::SetFinalizers { resource, finalizers, .. } => {
                self.edit_resource(&resource, |meta, _| meta.finalizers = Some(finalizers));
            }
            Write::SetStatus { resource, status, urgent, .. } => {
                self.edit_resource(&resource, |_, stored| *stored = Some(*status));
                return urgent;
            }
        }
        true
    }

    /// Whether a disruption budget forbids this write.
    pub fn refuses(&self, write: &Write) -> bool {
        let Write::Evict(pod) = write else { return false };
        self.objects.pod(pod).is_some_and(|pod| eviction::is_protected(pod, &self.objects.budgets))
    }

    /// Other tools give way at once.
    fn share(&mut self, share: Share) {
        let asked = || {
            let mut request = share.body();
            request["status"] = json!({"conditions": [{"type": "Ready", "status": "True"}]});
            serde_json::from_value(request).unwrap_or_default()
        };
        let requestors = || {
            serde_json::from_value(share.body()["spec"]["additionalRequestors"].take()).unwrap_or_default()
        };
        let update = match share.clone() {
            Share::KuredLock { mut daemon_set, .. } => {
                daemon_set.kured = None;
                self.apply(Input::Outlines(Update::Applied(daemon_set)));
                return;
            }
            Share::Ask { .. } => Update::Applied(asked()),
            Share::Join(mut request) | Share::Leave(mut request) => {
                (request.additional_requestors, request.is_ready) = (requestors(), true);
                Update::Applied(request)
            }
            Share::Withdraw(request) => Update::Deleted(request),
        };
        self.apply(Input::NodeMaintenances(Some(update)));
    }

    /// A DaemonSet's pod is back at once. Any other goes, and takes the node's placeholders with it.
    fn evict(&mut self, mut pod: Pod) {
        if pod.controller == Controller::DaemonSet {
            self.remove_pod(pod.clone());
            (pod.started, pod.ready_since) = (None, None);
            let node = pod.node.clone();
            self.return_gpus(&node);
            return self.run_pod(pod, &node);
        }
        self.pods_where(&pod.node, Pod::is_placeholder).into_iter().for_each(|it| self.remove_pod(it));
        self.remove_pod(pod);
    }

    /// The DaemonSet controller sees it at once.
    fn put_set(&mut self, mut set: Box<DaemonSet>) {
        let name = set.metadata.name.clone().unwrap_or_default();
        let changes_spec = self.objects.sets.get(&name).is_none_or(|before| before.0.spec != set.spec);
        let before = self.objects.sets.get(&name).map(|set| &set.0.metadata);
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
        if changes_spec || !self.templates.contains_key(&name) {
            self.take_template(name, &set);
            self.show_outline(&set, Update::Applied);
        }
        self.apply(Input::Sets(Update::Applied(WatchedDaemonSet(set))));
    }

    /// The operator's DaemonSets are among those of all namespaces too. Here every driver passes validation, so
    /// the labels by which a validator is known are left out.
    fn show_outline(&mut self, set: &DaemonSet, update: fn(DaemonSetOutline) -> Update<DaemonSetOutline>) {
        if let Ok(mut outline) =
            serde_json::to_value(set).and_then(serde_json::from_value::<DaemonSetOutline>)
        {
            outline.pod_labels = Labels::default();
            self.apply(Input::Outlines(update(outline)));
        }
    }

    /// A Deployment rolls out at once.
    fn put_companion(&mut self, Companion { kind, name, mut body, .. }: Companion) {
        if kind == CompanionKind::Deployment {
            body["metadata"]["generation"] = json!(1);
            body["status"] =
                json!({"observedGeneration": 1, "replicas": 1, "updatedReplicas": 1, "availableReplicas": 1});
        }
        // The operator reads the contents of no other ConfigMap that it writes.
        if kind == CompanionKind::ConfigMap
            && Offers::daemon_set(&name).is_some()
            && let Ok(content) = serde_json::from_value(body.clone())
        {
            self.apply(Input::ConfigMaps(Update::Applied(content)));
        }
        self.apply(Input::Companions(kind, Update::Applied(body.into())));
    }
}
