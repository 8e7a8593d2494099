use gpu_driver_api::keys;
use gpu_driver_model::{Node, NodePatch, Pod};
use kube::Client;
use kube::api::{GetParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;

use crate::{RequestError, send};

const NODES: &str = "/api/v1/nodes";

/// Reads a node as it is now.
pub async fn get_node(client: &Client, name: &str) -> Result<Node, RequestError> {
    get_node_as(client, name).await
}

pub(crate) async fn get_node_as<T: DeserializeOwned>(client: &Client, name: &str) -> Result<T, RequestError> {
    send(client, Request::new(NODES).get(name, &GetParams::default())).await
}

/// Makes all of a patch, or none of it with code 409 if the node has changed since `resource_version`.
pub async fn patch_node(
    client: &Client,
    name: &str,
    resource_version: &str,
    patch: &NodePatch,
) -> Result<Node, RequestError> {
    let (nodes, params, body) =
        (Request::new(NODES), PatchParams::default(), patch.to_json(resource_version));
    let request = match patch.sickness() {
        Some(_) => nodes.patch_subresource("status", name, &params, &Patch::Strategic(body)),
        None => nodes.patch(name, &params, &Patch::Merge(body)),
    };
    send(client, request).await
}

/// Asks the Eviction API to remove a pod, with its own grace period. A pod that is gone, or whose name
/// another pod has taken, is a success. A disruption budget refuses with code 429.
pub async fn evict(client: &Client, namespace: &str, name: &str, uid: &str) -> Result<(), RequestError> {
    post_eviction(client, [namespace, name, uid], false, &PostParams::default()).await
}

/// As [`evict`], for a caller that runs on the pod's node. The operator's policy lets driver pods evict only so.
pub async fn evict_on_node(client: &Client, pod: &Pod) -> Result<(), RequestError> {
    post_eviction(client, [&pod.namespace, &pod.name, &pod.uid], true, &PostParams::default()).await
}

/// Finds out with a dry run whether [`evict_on_node`] would succeed.
pub(crate) async fn could_evict(client: &Client, pod: &Pod) -> bool {
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    post_eviction(client, [&pod.namespace, &pod.name, &pod.uid], true, &dry_run).await.is_ok()
}

async fn post_eviction(
    client: &Client,
    [namespace, name, uid]: [&str; 3],
    is_from_node: bool,
    params: &PostParams,
) -> Result<(), RequestError> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name, "namespace": namespace, "labels": {keys::FROM_NODE: is_from_node.to_string()}},
        "deleteOptions": {"preconditions": {"uid": uid}},
    });
    let pods = Request::new(format!("/api/v1/namespaces/{namespace}/pods"));
    let request = pods.create_subresource("eviction", name, params, eviction.to_string().into());
    match send::<IgnoredAny>(client, request).await {
        Err(error)
            if error.code() == Some(404)
                || (error.code() == Some(409) && error.to_string().contains("UID")) =>
        {
            Ok(())
        }
        result => result.map(drop),
    }
}
