//! The build cache of each simulated node. It holds names only, and counts what would have been compiled.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;

use anyhow::Result;
use gpu_driver_api::keys;
use gpu_driver_model::build::{BUILD_CONTAINER, Entry, OFFERS, Offer, SETTINGS, Source, Start};
use http::Method;
use k8s_openapi::api::core::v1::{ConfigMap, Container, Node, Pod, PodSpec};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::Kubelet;
use crate::{Lab, locked};

#[derive(Default)]
pub(super) struct Builds {
    caches: Mutex<HashMap<String, Vec<Entry>>>,
    /// The node of each.
    compiles: Mutex<Vec<String>>,
}

impl Builds {
    pub(super) fn forget(&self, node: &str) {
        locked(&self.caches).remove(node);
    }
}

pub(super) fn container(spec: &PodSpec) -> Option<&Container> {
    spec.init_containers.iter().flatten().find(|container| container.name == BUILD_CONTAINER)
}

/// What a driver container does about its modules, if it has the cache.
pub(super) async fn start_driver(kubelet: &Kubelet, pod: &Pod, spec: &PodSpec) -> Result<()> {
    let has_cache = |it: &&Container| it.env.iter().flatten().any(|variable| variable.name == SETTINGS);
    let Some(driver) = spec.containers.first().filter(has_cache) else { return Ok(()) };
    let start =
        Start { pod: pod.uid().unwrap_or_default(), source: obtain(kubelet, pod, spec, driver).await?.1 };
    let patch = json!({"metadata": {"annotations": {keys::BUILD_CACHE: serde_json::to_string(&start)?}}});
    let path = format!("/api/v1/nodes/{}", spec.node_name.as_deref().unwrap_or_default());
    kubelet.cluster.send(Method::PATCH, &path, "application/merge-patch+json", &patch).await.map(drop)
}

pub(super) async fn obtain(
    kubelet: &Kubelet,
    pod: &Pod,
    spec: &PodSpec,
    of: &Container,
) -> Result<(Entry, Source)> {
    let (client, name) = (&kubelet.cluster.client, spec.node_name.clone().unwrap_or_default());
    let node = Api::<Node>::all(client.clone()).get(&name).await?;
    let key = digest((&of.image, node.status.and_then(|it| Some(it.node_info?.kernel_version))));
    let builds = &kubelet.builds;
    if let Some(entry) = locked(&builds.caches).get(&name).into_iter().flatten().find(|it| it.key == key) {
        return Ok((entry.clone(), Source::Cached));
    }
    let mount = of.volume_mounts.iter().flatten().find(|mount| mount.mount_path == OFFERS.0);
    let volume = spec.volumes.iter().flatten().find(|volume| mount.is_some_and(|it| it.name == volume.name));
    let mut offers = String::new();
    if let Some(source) = volume.and_then(|volume| volume.config_map.as_ref()) {
        let config_maps = Api::<ConfigMap>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
        offers.extend(config_maps.get_opt(&source.name).await?.and_then(|it| it.data?.remove(OFFERS.1)));
    }
    let (entry, source) = match offers.lines().filter_map(Offer::parse).find(|offer| offer.entry.key == key) {
        Some(offer) => (offer.entry, Source::Fetched),
        None => {
            locked(&builds.compiles).push(name.clone());
            (Entry { key, sha256: digest(&name) }, Source::Compiled("the cache had nothing".into()))
        }
    };
    locked(&builds.caches).entry(name).or_default().push(entry.clone());
    Ok((entry, source))
}

/// What a pod that runs once does to the cache.
pub(super) fn run_once(kubelet: &Kubelet, spec: &PodSpec) {
    if spec.containers.iter().flat_map(|it| it.command.iter().flatten()).any(|word| word == "purge") {
        kubelet.builds.forget(spec.node_name.as_deref().unwrap_or_default());
    }
}

fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:064x}", hasher.finish())
}

impl Lab {
    /// The node of each compile under the build cache since this was last called.
    pub fn take_compiles(&self) -> Vec<String> {
        std::mem::take(&mut locked(&self.kubelet.builds.compiles))
    }

    /// How many nodes have something in their build cache.
    pub fn nodes_with_builds(&self) -> usize {
        locked(&self.kubelet.builds.caches).len()
    }
}
