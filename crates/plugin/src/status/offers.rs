//! How many GPUs the nodes offer, which no resource's status says.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_decide::ResourceKind;
use gpu_driver_model::{Claim, GpuSlice, Node};
use gpu_driver_node::send;
use gpu_driver_watch::api_resource;
use kube::Client;
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::core::Request;
use serde::de::IgnoredAny;

/// What one kind of plugin offers in the whole cluster.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub(super) nodes: usize,
    pub(super) devices: usize,
}

impl Offer {
    pub(super) fn of_device_plugins(nodes: &BTreeMap<String, Node>) -> Self {
        let counts = || nodes.values().map(|node| node.allocatable_gpus as usize).filter(|count| *count > 0);
        Self { nodes: counts().count(), devices: counts().sum() }
    }

    pub(super) fn of_dra_plugins(slices: &BTreeMap<String, GpuSlice>) -> Self {
        let filled = || slices.values().filter(|slice| slice.devices > 0);
        let nodes: BTreeSet<_> = filled().map(|slice| &slice.node).collect();
        Self { nodes: nodes.len(), devices: filled().map(|slice| slice.devices).sum() }
    }
}

/// The kind of object in which the plugin of such a resource offers GPUs, if the user may list it.
pub(super) async fn readable_kind(client: &Client, resource: ResourceKind) -> Option<ApiResource> {
    let candidates = match resource {
        ResourceKind::GpuCluster => {
            Claim::VERSIONS.iter().map(|it| api_resource("resource.k8s.io", it, "resourceslices")).collect()
        }
        _ => vec![api_resource("", "v1", "nodes")],
    };
    for kind in candidates {
        let requests = Request::new(<DynamicObject as kube::Resource>::url_path(&kind, None));
        if send::<IgnoredAny>(client, requests.list(&ListParams::default().limit(1))).await.is_ok() {
            return Some(kind);
        }
    }
    None
}
