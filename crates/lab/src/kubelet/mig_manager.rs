//! What NVIDIA's MIG manager does when it starts.

use anyhow::Result;
use gpu_driver_api::keys::{self, deploy};
use http::Method;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, PodSpec};
use kube::{Api, ResourceExt};
use serde_json::{Map, json};

use super::status::Startup;
use crate::cluster::Cluster;

const RESTARTED: [&str; 6] = [
    deploy::DEVICE_PLUGIN,
    deploy::GPU_FEATURE_DISCOVERY,
    deploy::DCGM,
    deploy::DCGM_EXPORTER,
    deploy::NVSM,
    deploy::CLIENT,
];

/// As under driver 535, whose GPUs name no profiles, it ends if it has no file of layouts.
pub(super) async fn start(cluster: &Cluster, pod: &Pod, spec: &PodSpec) -> Result<Startup> {
    let is_manager = pod.labels().get(keys::APP).is_some_and(|app| app == "nvidia-mig-manager");
    let Some(node) = spec.node_name.as_ref().filter(|_| is_manager) else { return Ok(Startup::Unfinished) };
    let config_maps =
        Api::<ConfigMap>::namespaced(cluster.client.clone(), &pod.namespace().unwrap_or_default());
    let layouts = spec.volumes.iter().flatten().find(|volume| volume.name == "mig-parted-config");
    if let Some(layouts) = layouts.and_then(|volume| volume.config_map.as_ref())
        && config_maps.get_opt(&layouts.name).await?.is_none()
    {
        return Ok(Startup::Failed("the GPUs name no MIG profile, and there is no file of layouts".into()));
    }
    restore_labels(cluster, node).await.map(|()| Startup::Unfinished)
}

/// On a node that names a layout, it sets each of those labels to `true` unless it is `false`, absent ones too.
async fn restore_labels(cluster: &Cluster, name: &str) -> Result<()> {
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
