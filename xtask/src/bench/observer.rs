//! The cluster as two watches show it, with the times of what matters. Cheap enough not to slow a run.

use std::collections::{BTreeMap, HashSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use futures::StreamExt;
use gpu_driver_model::{Node, Pod};
use gpu_driver_node::Change;
use k8s_openapi::api::core::v1;
use kube::Client;
use kube::api::ApiResource;
use tokio::sync::watch;
use tokio::task::JoinSet;

/// One node and its pods.
#[derive(Clone, Default)]
pub(super) struct Sight {
    pub(super) cordoned: bool,
    pub(super) offers_gpus: bool,
    pub(super) offered_gpus_at: Option<Instant>,
    pub(super) cordoned_at: Option<Instant>,
    pub(super) uncordoned_at: Option<Instant>,
    pub(super) pods: Vec<SeenPod>,
}

#[derive(Clone)]
pub(super) struct SeenPod {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) uses_gpu: bool,
    /// Only a driver pod has one.
    pub(super) driver_image: Option<String>,
    pub(super) ready_since: Option<Instant>,
}

impl Sight {
    pub(super) fn job(&self) -> Option<&SeenPod> {
        self.pods.iter().find(|pod| pod.uses_gpu)
    }

    pub(super) fn ready_driver(&self) -> Option<&SeenPod> {
        self.pods.iter().find(|pod| pod.driver_image.is_some() && pod.ready_since.is_some())
    }

    pub(super) fn ready_validator(&self) -> Option<&SeenPod> {
        self.pods.iter().find(|pod| pod.name.contains("validator") && pod.ready_since.is_some())
    }

    pub(super) fn ready_pods(&self) -> usize {
        self.pods.iter().filter(|pod| pod.ready_since.is_some()).count()
    }

    fn see_node(&mut self, node: &Node) {
        if !std::mem::replace(&mut self.offers_gpus, node.allocatable_gpus > 0) && self.offers_gpus {
            self.offered_gpus_at = Some(Instant::now());
        }
        match (std::mem::replace(&mut self.cordoned, node.unschedulable), node.unschedulable) {
            (false, true) => self.cordoned_at = Some(Instant::now()),
            (true, false) => self.uncordoned_at = Some(Instant::now()),
            _ => {}
        }
    }

    fn see_pod(&mut self, pod: Pod) {
        let was_ready = self.forget_pod(&pod).and_then(|known| known.ready_since);
        self.pods.push(SeenPod {
            ready_since: (pod.ready && !pod.terminating).then(|| was_ready.unwrap_or_else(Instant::now)),
            driver_image: pod.driver.as_ref().filter(|_| pod.is_driver()).map(|driver| driver.image.clone()),
            uses_gpu: pod.requests_gpu,
            namespace: pod.namespace,
            name: pod.name,
            uid: pod.uid,
        });
    }

    fn forget_pod(&mut self, pod: &Pod) -> Option<SeenPod> {
        self.pods.iter().position(|known| known.uid == pod.uid).map(|index| self.pods.swap_remove(index))
    }
}

/// A channel for each node, so that a change wakes only those who wait for that node.
type Sights = BTreeMap<String, watch::Sender<Sight>>;

pub(super) struct Observer {
    sights: Arc<Sights>,
    _watches: JoinSet<()>,
}

impl Observer {
    /// Watches these nodes, which need not exist yet, until dropped.
    pub(super) fn start(client: &Client, nodes: &[String]) -> Self {
        let sights: Arc<Sights> =
            Arc::new(nodes.iter().map(|node| (node.clone(), Default::default())).collect());
        let mut watches = JoinSet::new();
        watches.spawn(watch_nodes(client.clone(), sights.clone()));
        watches.spawn(watch_pods(client.clone(), sights.clone()));
        Self { sights, _watches: watches }
    }

    /// Every node, by name.
    pub(super) fn nodes(&self) -> impl Iterator<Item = (&str, &watch::Sender<Sight>)> {
        self.sights.iter().map(|(name, sight)| (name.as_str(), sight))
    }
}

fn update(sights: &Sights, node: &str, change: impl FnOnce(&mut Sight)) {
    if let Some(sight) = sights.get(node) {
        sight.send_modify(change);
    }
}

async fn watch_nodes(client: Client, sights: Arc<Sights>) {
    let mut changes =
        pin!(gpu_driver_node::watch(&client, &ApiResource::erase::<v1::Node>(&()), None, "", ""));
    let see = |node: &Node| update(&sights, &node.name, |sight| sight.see_node(node));
    while let Some(change) = changes.next().await {
        match change {
            Change::Listed(nodes) => nodes.iter().for_each(see),
            Change::Applied(node) => see(&node),
            Change::Deleted(_) => {}
            Change::Failed(error) => eprintln!("The benchmark's watch of nodes fell behind: {error}"),
        }
    }
}

async fn watch_pods(client: Client, sights: Arc<Sights>) {
    let kind = ApiResource::erase::<v1::Pod>(&());
    let mut changes = pin!(gpu_driver_node::watch::<Pod>(&client, &kind, None, "", ""));
    let see = |pod: Pod| update(&sights, &pod.node.clone(), |sight| sight.see_pod(pod));
    while let Some(change) = changes.next().await {
        match change {
            Change::Listed(pods) => {
                let listed: HashSet<_> = pods.iter().map(|pod| pod.uid.clone()).collect();
                for sight in sights.values() {
                    sight.send_modify(|sight| sight.pods.retain(|pod| listed.contains(&pod.uid)));
                }
                pods.into_iter().for_each(see);
            }
            Change::Applied(pod) => see(pod),
            Change::Deleted(pod) => update(&sights, &pod.node, |sight| drop(sight.forget_pod(&pod))),
            Change::Failed(error) => eprintln!("The benchmark's watch of pods fell behind: {error}"),
        }
    }
}
