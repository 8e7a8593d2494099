//! What NVIDIA's MIG manager does when it starts.

use anyhow::Result;
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_host::Host;
use http::Method;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod, PodSpec};
use kube::{Api, ResourceExt};
use serde_json::{Map, json};

use super::Kubelet;
use super::status::Startup;

const RESTARTED: [&str; 6] = [
    deploy::DEVICE_PLUGIN,
    deploy::GPU_FEATURE_DISCOVERY,
    deploy::DCGM,
    deploy::DCGM_EXPORTER,
    deploy::NVSM,
    deploy::CLIENT,
];

/// As under driver 535, whose GPUs name no profiles, it ends if it has no file of layouts.
pub(super) async fn start(kubelet: &Kubelet, pod: &Pod, spec: &PodSpec) -> Result<Startup> {
    let cluster = &kubelet.cluster;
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
    apply_layout(kubelet, node).await.map(|()| Startup::Unfinished)
}

/// On a node that names a layout, it sets each of those labels to `true` unless it is `false`, absent ones too.
/// Its launcher shows it the granted layout in place of the label. A job's GPU cannot be partitioned.
async fn apply_layout(kubelet: &Kubelet, name: &str) -> Result<()> {
    let cluster = &kubelet.cluster;
    let node = Api::<Node>::all(cluster.client.clone()).get(name).await?;
    let layout = node.annotations().get(keys::MIG_GRANTED).or(node.labels().get(keys::MIG_CONFIG));
    let Some(layout) = layout.filter(|it| !it.is_empty()) else { return Ok(()) };
    let instances =
        [("all-1g.", 7), ("all-3g.", 2)].into_iter().find(|(it, _)| layout.starts_with(it)).map(|it| it.1);
    let is_change = kubelet.services.watch(name).borrow().instances != instances;
    let has_job = kubelet.hosts.of(name).holders().iter().any(|it| it.device == "/dev/nvidia-uvm");
    let fails = (is_change && has_job) || kubelet.world.borrow().faults.fails_layout(layout);
    if is_change && !fails {
        kubelet.services.change(name, |services| services.instances = instances);
    }
    let (value, state) = if fails { ("paused-for-mig-change", "failed") } else { ("true", "success") };
    let is_off = |key: &&str| node.labels().get(*key).is_some_and(|value| value == "false");
    let mut labels: Map<_, _> =
        RESTARTED.into_iter().filter(|key| !is_off(key)).map(|key| (key.into(), value.into())).collect();
    labels.insert(keys::MIG_CONFIG_STATE.into(), state.into());
    let (path, patch) = (format!("/api/v1/nodes/{name}"), json!({"metadata": {"labels": labels}}));
    cluster.send(Method::PATCH, &path, "application/merge-patch+json", &patch).await.map(drop)
}
