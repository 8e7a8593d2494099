//! Records every change to nodes and pods, so that tests can assert what never happened.

mod history;

use std::collections::HashSet;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{CONTROL_PLANE_NODE, Lab, RETRY_PAUSE, WORKLOAD_NAMESPACE, locked};

use history::{Change, Sighting};
pub use history::{DriverDeletion, History};

/// Watches the cluster from [`Lab::monitor`] until dropped.
///
/// Changes made while the API server restarts are seen only by their result.
pub struct Monitor<'a> {
    lab: &'a Lab,
    nodes: Arc<Mutex<Journal>>,
    pods: Arc<Mutex<Journal>>,
    _watches: JoinSet<()>,
}

#[derive(Default)]
struct Journal {
    changes: Vec<Change>,
    listed: bool,
    /// The newest revision seen.
    revision: u64,
}

impl Lab {
    /// Starts recording, from the cluster's present state.
    pub async fn monitor(&self) -> Result<Monitor<'_>> {
        let (nodes, pods) = (Arc::<Mutex<Journal>>::default(), Arc::<Mutex<Journal>>::default());
        let mut watches = JoinSet::new();
        watches.spawn(record(Api::<Node>::all(self.client()), nodes.clone(), Sighting::of_node));
        watches.spawn(record(Api::<Pod>::all(self.client()), pods.clone(), Sighting::of_pod));
        self.eventually("the monitor has listed nodes and pods", || async {
            ensure!(locked(&nodes).listed && locked(&pods).listed, "it has not");
            Ok(())
        })
        .await?;
        Ok(Monitor { lab: self, nodes, pods, _watches: watches })
    }
}

impl Monitor<'_> {
    /// Waits until every earlier write has been seen, and returns what has happened.
    pub async fn sync(&self) -> Result<History> {
        // A watch is ordered, so seeing a write of our own means having seen all before it.
        let mark = format!("monitor-{:x}", fastrand::u64(..));
        let node_mark = json!({"metadata": {"annotations": {"lab.example/mark": mark}}});
        let node = self.lab.patch("Node", CONTROL_PLANE_NODE, node_mark).await?;
        let pod = self.lab.create(json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": mark, "namespace": WORKLOAD_NAMESPACE},
            "spec": {"schedulerName": "none", "containers": [{"name": "mark", "image": "none"}]},
        }));
        let pod = pod.await?;
        let revision = |object: &Value| revision_of(object["metadata"]["resourceVersion"].as_str());
        let caught_up = || async {
            ensure!(locked(&self.nodes).revision >= revision(&node), "its nodes are behind");
            ensure!(locked(&self.pods).revision >= revision(&pod), "its pods are behind");
            Ok(())
        };
        self.lab.eventually("the monitor has caught up", caught_up).await?;
        self.lab.delete("Pod", &format!("{WORKLOAD_NAMESPACE}/{mark}")).await?;

        // With one etcd, revisions order writes across kinds, however the two watches interleaved.
        let mut changes = locked(&self.nodes).changes.clone();
        changes.extend_from_slice(&locked(&self.pods).changes);
        changes.sort_by_key(|change| change.revision);
        Ok(History::replay(changes))
    }
}

fn revision_of(resource_version: Option<&str>) -> u64 {
    resource_version.and_then(|version| version.parse().ok()).unwrap_or_default()
}

async fn record<K>(api: Api<K>, journal: Arc<Mutex<Journal>>, sight: fn(&K) -> Option<Sighting>)
where
    K: Resource + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let mut events = pin!(watcher::watcher(api, watcher::Config::default()));
    let (mut present, mut listed) = (HashSet::new(), HashSet::new());
    while let Some(event) = events.next().await {
        let Ok(event) = event else {
            tokio::time::sleep(RETRY_PAUSE).await;
            continue;
        };
        let mut journal = locked(&journal);
        match &event {
            Event::Init => listed.clear(),
            Event::InitDone => {
                let revision = journal.revision;
                let vanished = present.difference(&listed).cloned();
                journal.changes.extend(vanished.map(|uid| Change { revision, uid, sighting: None }));
                present.clone_from(&listed);
                journal.listed = true;
            }
            Event::InitApply(object) | Event::Apply(object) | Event::Delete(object) => {
                let revision = revision_of(object.meta().resource_version.as_deref());
                let uid = object.uid().unwrap_or_default();
                journal.revision = journal.revision.max(revision);
                let sighting = match event {
                    Event::Delete(_) => None,
                    _ => sight(object),
                };
                match (&event, &sighting) {
                    (_, None) if !present.remove(&uid) => continue,
                    (_, None) => {}
                    (Event::InitApply(_), Some(_)) => drop(listed.insert(uid.clone())),
                    (_, Some(_)) => drop(present.insert(uid.clone())),
                }
                journal.changes.push(Change { revision, uid, sighting });
            }
        }
    }
}
