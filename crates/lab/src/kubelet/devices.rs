//! What a node offers to the scheduler, which follows from the plugins that are ready on it.

use std::sync::Arc;

use anyhow::Result;
use http::Method;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::Kubelet;
use super::components::{Service, Services};
use crate::cluster::{JSON, MERGE_PATCH, status_code};
use crate::{NodeSpec, RETRY_PAUSE, claims};

/// Runs until the node is removed.
pub(crate) async fn offer(kubelet: Arc<Kubelet>, node: NodeSpec, mut services: watch::Receiver<Services>) {
    let (mut is_allocatable, mut is_published) = (false, false);
    loop {
        let [has_device_plugin, has_dra_plugin] = [Service::DevicePlugin, Service::DraPlugin]
            .map(|plugin| services.borrow_and_update().has(plugin));
        let update = async {
            if node.needs_plugin && is_allocatable != has_device_plugin {
                set_allocatable(&kubelet, &node, has_device_plugin).await?;
                is_allocatable = has_device_plugin;
            }
            if is_published != has_dra_plugin {
                set_published(&kubelet, &node, has_dra_plugin).await?;
                is_published = has_dra_plugin;
            }
            anyhow::Ok(())
        };
        let outcome = update.await;
        if let Err(error) = &outcome {
            tracing::warn!("the kubelet will retry the devices of {}: {error:#}", node.name());
        }
        tokio::select! {
            change = services.changed() => if change.is_err() {
                return;
            },
            () = tokio::time::sleep(RETRY_PAUSE), if outcome.is_err() => {}
        }
    }
}

/// As on a real node, the capacity outlasts the plugin.
async fn set_allocatable(kubelet: &Kubelet, node: &NodeSpec, is_offered: bool) -> Result<()> {
    let devices = node.devices();
    let amount = |count: u32| json!({devices.resource: count.to_string()});
    let allocatable = amount(if is_offered { devices.count } else { 0 });
    let patch = json!({"status": {"capacity": amount(devices.count), "allocatable": allocatable}});
    send(kubelet, Method::PATCH, &format!("/api/v1/nodes/{}/status", node.name()), MERGE_PATCH, &patch).await
}

/// A real kubelet removes the slices of a plugin that has gone only after 30 s.
async fn set_published(kubelet: &Kubelet, node: &NodeSpec, is_offered: bool) -> Result<()> {
    let name = format!("{}-{}", node.name(), claims::DRIVER);
    let path = format!("/apis/resource.k8s.io/v1/resourceslices/{name}");
    if is_offered {
        let devices = node.devices();
        let mut slice = claims::slice(&name, node.name(), devices.kind, devices.count as usize);
        // The slice goes with its node.
        let owner = kubelet.cluster.path("Node", node.name()).await?;
        let uid =
            kubelet.cluster.send(Method::GET, &owner, JSON, &Value::Null).await?["metadata"]["uid"].take();
        slice["metadata"]["ownerReferences"] =
            json!([{"apiVersion": "v1", "kind": "Node", "name": node.name(), "uid": uid}]);
        let path = format!("{path}?fieldManager=kubelet&force=true");
        return send(kubelet, Method::PATCH, &path, "application/apply-patch+yaml", &slice).await;
    }
    match send(kubelet, Method::DELETE, &path, JSON, &Value::Null).await {
        Err(error) if status_code(&error) == Some(404) => Ok(()),
        outcome => outcome,
    }
}

async fn send(kubelet: &Kubelet, method: Method, path: &str, media: &str, body: &Value) -> Result<()> {
    let _permit = kubelet.requests.acquire().await?;
    kubelet.cluster.send(method, path, media, body).await.map(drop)
}
