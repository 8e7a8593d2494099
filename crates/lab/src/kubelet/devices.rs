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
    let whole = node.devices().count;
    let (mut allocatable, mut published) = ((!node.needs_plugin).then_some((whole, whole)), None);
    loop {
        let [has_device_plugin, has_dra_plugin] = [Service::DevicePlugin, Service::DraPlugin]
            .map(|plugin| services.borrow_and_update().has(plugin));
        let (all, found) = {
            let services = services.borrow();
            let all = whole * services.instances.unwrap_or(1);
            (all, all.saturating_sub(services.lost_gpus + u32::from(services.xid.is_some())))
        };
        let update = async {
            let offered = (has_device_plugin || !node.needs_plugin).then_some((found, all));
            if allocatable != offered {
                set_allocatable(&kubelet, &node, offered.unwrap_or((0, all))).await?;
                allocatable = offered;
            }
            let offered = has_dra_plugin.then_some(found);
            if published != offered {
                set_published(&kubelet, &node, offered).await?;
                published = offered;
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
async fn set_allocatable(kubelet: &Kubelet, node: &NodeSpec, (offered, all): (u32, u32)) -> Result<()> {
    let devices = node.devices();
    let amount = |count: u32| json!({devices.resource: count.to_string()});
    let patch = json!({"status": {"capacity": amount(all), "allocatable": amount(offered)}});
    send(kubelet, Method::PATCH, &format!("/api/v1/nodes/{}/status", node.name()), MERGE_PATCH, &patch).await
}

/// A real kubelet removes the slices of a plugin that has gone only after 30 s.
async fn set_published(kubelet: &Kubelet, node: &NodeSpec, offered: Option<u32>) -> Result<()> {
    let name = format!("{}-{}", node.name(), claims::DRIVER);
    let path = format!("/apis/resource.k8s.io/v1/resourceslices/{name}");
    if let Some(count) = offered {
        let devices = node.devices();
        let mut slice = claims::slice(&name, node.name(), devices.kind, count as usize);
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
