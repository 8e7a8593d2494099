//! Cordon and release in one call each, for programs that keep a cordon record of their own.

use std::time::Duration;

use gpu_driver_model::cordon::{cordon_under, release_under};
use gpu_driver_model::{Node, NodePatch};
use kube::Client;
use serde::Deserialize;
use serde_json::Value;

use crate::calls::get_node_as;
use crate::retry::with_retries;
use crate::{RequestError, patch_node};

/// How long conflicts and outages of the API server are retried.
const PATIENCE: Duration = Duration::from_secs(30);

/// Cordons a node, and records in the annotation `record_key` whether it was cordoned already. Returns the
/// node as it then is.
///
/// The key can be any annotation key that no other program writes. Cordon and record are one patch, so the
/// call is safe to repeat, also after a crash. Conflicts and outages are retried for 30 seconds.
pub async fn cordon(client: &Client, name: &str, record_key: &str) -> Result<Node, RequestError> {
    with_retries(PATIENCE, || read_and_patch(client, name, record_key, cordon_under)).await
}

/// Undoes [`cordon`]: removes the annotation `record_key`, and uncordons the node if that call cordoned it.
/// Returns the node as it then is.
///
/// A cordon that was there before stays. Without the annotation nothing is written. Conflicts and outages
/// are retried for 30 seconds.
pub async fn release(client: &Client, name: &str, record_key: &str) -> Result<Node, RequestError> {
    with_retries(PATIENCE, || read_and_patch(client, name, record_key, release_under)).await
}

async fn read_and_patch(
    client: &Client,
    name: &str,
    record_key: &str,
    rule: fn(&Node, &str, &mut NodePatch),
) -> Result<Node, RequestError> {
    let whole: Value = get_node_as(client, name).await?;
    let node = Node::deserialize(&whole).map_err(kube::Error::SerdeError)?;

    // A `Node` drops most annotations, and the caller's may be among them.
    let record = whole["metadata"]["annotations"][record_key].as_str();
    let mut with_record = node.clone();
    with_record.annotations = node.annotations.with(record_key, record);

    let mut patch = NodePatch::default();
    rule(&with_record, record_key, &mut patch);
    if patch.is_empty() {
        return Ok(node);
    }
    patch_node(client, name, &node.resource_version, &patch).await
}
