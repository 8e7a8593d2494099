//! A record of every pod that starts or stops on a GPU node, however briefly it lives.

use std::collections::BTreeSet;
use std::pin::Pin;

use anyhow::{Context, Result};
use futures::{Stream, StreamExt};
use gpu_driver_lab::{CONTROL_PLANE_NODE, Lab, OPERATOR, WORKLOAD_NAMESPACE};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

type Events = Pin<Box<dyn Stream<Item = kube::Result<WatchEvent<Pod>>>>>;

pub(super) struct PodLog<'a> {
    lab: &'a Lab,
    /// Each running pod's UID and images: a kubelet restarts a container whose image changes.
    running: BTreeSet<(String, Vec<String>)>,
    revision: String,
    events: Events,
}

impl<'a> PodLog<'a> {
    pub(super) async fn start(lab: &'a Lab) -> Result<Self> {
        let pods = Api::<Pod>::all(lab.client()).list(&ListParams::default()).await?;
        let revision = pods.metadata.resource_version.clone().context("the list has no revision")?;
        // One that holds a claim may have been stopping since long before, and ends once the DRA plugin is back.
        let runs = |pod: &&Pod| gpu_node(pod).is_some() && pod.metadata.deletion_timestamp.is_none();
        let running = pods.iter().filter(runs).map(identity).collect();
        Ok(Self { lab, running, events: watch(lab, &revision).await?, revision })
    }

    /// What has happened since the last call, as sorted lines such as `gpu-1: driver starts`.
    pub(super) async fn changes(&mut self) -> Result<Vec<String>> {
        // A watch is ordered, so seeing a pod of our own means having seen all before it.
        let mark = self.lab.create(json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "mark-", "namespace": WORKLOAD_NAMESPACE},
            "spec": {"schedulerName": "none", "containers": [{"name": "mark", "image": "none"}]},
        }));
        let mark = mark.await?;
        let mut changes = Vec::new();
        loop {
            let (pod, is_gone) = match self.events.next().await.transpose()? {
                Some(WatchEvent::Added(pod) | WatchEvent::Modified(pod)) => (pod, false),
                Some(WatchEvent::Deleted(pod)) => (pod, true),
                Some(WatchEvent::Bookmark(_)) => continue,
                Some(WatchEvent::Error(error)) => anyhow::bail!("the watch of pods failed: {error:?}"),
                None => {
                    self.events = watch(self.lab, &self.revision).await?;
                    continue;
                }
            };
            self.revision = pod.resource_version().unwrap_or_default();
            if mark["metadata"]["name"] == pod.name_any() {
                changes.sort();
                return Ok(changes);
            }
            let Some(node) = gpu_node(&pod) else { continue };
            if is_gone || pod.metadata.deletion_timestamp.is_some() {
                if self.running.remove(&identity(&pod)) {
                    changes.push(format!("{node}: {} stops", role(&pod)));
                }
            } else if self.running.insert(identity(&pod)) {
                changes.push(format!("{node}: {} starts", role(&pod)));
            }
        }
    }
}

async fn watch(lab: &Lab, revision: &str) -> Result<Events> {
    Ok(Box::pin(Api::<Pod>::all(lab.client()).watch(&WatchParams::default(), revision).await?))
}

fn gpu_node(pod: &Pod) -> Option<&str> {
    let node = pod.spec.as_ref()?.node_name.as_deref()?;
    (node != CONTROL_PLANE_NODE && role(pod) != OPERATOR).then_some(node)
}

fn identity(pod: &Pod) -> (String, Vec<String>) {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    (pod.uid().unwrap_or_default(), containers.filter_map(|container| container.image.clone()).collect())
}

/// `driver`, `job`, or else the name of the pod's DaemonSet, or its `app` label.
fn role(pod: &Pod) -> &str {
    let label = |key: &str| pod.labels().get(key).map(String::as_str);
    if label("app.kubernetes.io/component") == Some("nvidia-driver") {
        "driver"
    } else if pod.metadata.namespace.as_deref() == Some(WORKLOAD_NAMESPACE) {
        "job"
    } else {
        let daemon_set = pod.owner_references().iter().find(|owner| owner.kind == "DaemonSet");
        daemon_set.map(|owner| owner.name.as_str()).or(label("app")).unwrap_or("a pod")
    }
}
