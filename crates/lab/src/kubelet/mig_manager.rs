//! What NVIDIA's MIG manager does to its node's labels when it starts.

use anyhow::Result;
use gpu_driver_api::keys::{self, deploy};
use http::Method;
use k8s_openapi::api::core::v1::{Node, Pod, PodSpec};
use kube::{Api, ResourceExt};
use serde_json::{Map, json};

use crate::cluster::Cluster;

const RESTARTED: [&str; 6] = [
    deploy::DEVICE_PLUGIN,
    deploy::GPU_FEATURE_DISCOVERY,
    deploy::DCGM,
    deploy::DCGM_EXPORTER,
    deploy::NVSM,
    deploy::CLIENT,
];

/// On a node that names a layout, it sets each of those labels to `true` unless it is `false`, absent ones too.
pub(super) async fn start(cluster: &Cluster, pod: &Pod, spec: &PodSpec) -> Result<()> {
    let is_manager = pod.labels().get(keys::APP).is_some_and(|app| app == "nvidia-mig-manager");
    let Some(name) = spec.node_name.as_ref().filter(|_| is_manager) else { return Ok(()) };
    let node = Api::<Node>::all(cluster.client.clone()).get(name).await?;
    if node.labels().get(keys::MIG_CONFIG).is_none_or(String::is_empty) {
        return Ok(());
    }
    let is_off = |key: &&str| node.labels().get(*key).is_some_and(|value| value == "false");
    let mut labels: Map<_, _> =
        RESTARTED.into_iter().filter(|key| !is_off(key)).map(|key| (key.into(), "true".into())).collect();
    labels.insert("nvidia.com/mig.config.state".into(), "success".into());
    let (path, patch) = (format!("/api/v1/nodes/{name}"), json!({"metadata": {"labels": labels}}));
    cluster.send(Method::PATCH, &path, "application/merge-patch+json", &patch).await.map(drop)
}
