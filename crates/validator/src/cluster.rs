//! The little that is asked of the API server: this node, and the status and deletion of this pod.

use std::collections::BTreeMap;

use futures::{Stream, StreamExt};
use gpu_driver_model::Named;
use gpu_driver_node::{Change, send, watch};
use k8s_openapi::api::core::v1::Node;
use kube::Client;
use kube::api::{ApiResource, DeleteParams, Patch, PatchParams};
use kube::core::Request;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::settings::required;
use crate::{Error, Settings};

/// Makes a client, or says why not. Most components never call it, and so run without a cluster.
pub type Connect<'a> = &'a (dyn Fn() -> Result<Client, String> + Sync);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ThisNode {
    metadata: Metadata,
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
    labels: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    capacity: BTreeMap<String, String>,
    allocatable: BTreeMap<String, String>,
}

impl Named for ThisNode {
    fn key(&self) -> (&str, &str) {
        ("", &self.metadata.name)
    }

    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }
}

impl ThisNode {
    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.get(key).map(String::as_str)
    }

    pub(crate) fn capacity(&self) -> i64 {
        devices(&self.status.capacity)
    }

    /// The capacity outlasts a device plugin that has stopped. This does not.
    pub(crate) fn allocatable(&self) -> i64 {
        devices(&self.status.allocatable)
    }
}

fn devices(resources: &BTreeMap<String, String>) -> i64 {
    let is_gpu = |name: &str| name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-");
    // The API server shortens a round count of time-sliced GPUs.
    let count = |quantity: &str| quantity.replace('k', "000").parse::<i64>().ok();
    resources
        .iter()
        .filter(|(name, _)| is_gpu(name))
        .filter_map(|(_, quantity)| count(quantity))
        .fold(0, i64::saturating_add)
}

/// This node, at first and at every change. The watch outlasts its errors.
pub(crate) fn follow_node(
    settings: &Settings,
    connect: Connect<'_>,
) -> Result<impl Stream<Item = Result<ThisNode, Error>> + Unpin + Send + use<>, Error> {
    follow(required(&settings.node_name, "NODE_NAME")?.to_owned(), connect)
}

/// The node with this name, once it can be read.
pub(crate) async fn read_node(name: &str, connect: Connect<'_>) -> Result<ThisNode, Error> {
    let mut nodes = follow(name.into(), connect)?;
    loop {
        match nodes.next().await.ok_or_else(|| Error::Cluster("the watch of the node ended".into()))? {
            Ok(node) => return Ok(node),
            Err(error) => tracing::warn!("{error}"),
        }
    }
}

fn follow(
    name: String,
    connect: Connect<'_>,
) -> Result<impl Stream<Item = Result<ThisNode, Error>> + Unpin + Send + use<>, Error> {
    let client = connect().map_err(Error::Cluster)?;
    let escaped = name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
    let changes =
        watch(&client, &ApiResource::erase::<Node>(&()), None, "", &format!("metadata.name={escaped}"));
    Ok(Box::pin(changes.map(move |change| {
        let node = match change {
            Change::Listed(nodes) => nodes.into_iter().next(),
            Change::Applied(node) => Some(node),
            Change::Deleted(_) => None,
            Change::Failed(error) => return Err(Error::Cluster(error.to_string())),
        };
        node.ok_or_else(|| Error::Cluster(format!("there is no node {name:?}; check NODE_NAME")))
    })))
}

pub(crate) async fn delete_this_pod(settings: &Settings, connect: Connect<'_>) -> Result<(), Error> {
    let (pods, name) = this_pod(settings)?;
    let client = connect().map_err(Error::Cluster)?;
    let answer = send::<IgnoredAny>(&client, pods.delete(name, &DeleteParams::default())).await;
    answer.map(drop).map_err(|error| Error::Cluster(error.to_string()))
}

/// Gives this pod a condition of type `kind` with a status, reason and message, or takes that off. The kubelet keeps
/// conditions that are not its own.
pub(crate) async fn report(
    settings: &Settings,
    connect: Connect<'_>,
    kind: &str,
    condition: Option<[&str; 3]>,
) -> Result<(), Error> {
    let condition = match condition {
        Some([status, reason, message]) => {
            json!({"type": kind, "status": status, "reason": reason, "message": message})
        }
        None => json!({"type": kind, "$patch": "delete"}),
    };
    let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
    let (pods, name) = this_pod(settings)?;
    let client = connect().map_err(Error::Cluster)?;
    let request = pods.patch_subresource("status", name, &PatchParams::default(), &patch);
    send::<IgnoredAny>(&client, request).await.map(drop).map_err(|error| Error::Cluster(error.to_string()))
}

fn this_pod(settings: &Settings) -> Result<(Request, &str), Error> {
    let namespace = required(&settings.namespace, "OPERATOR_NAMESPACE")?;
    Ok((
        Request::new(format!("/api/v1/namespaces/{namespace}/pods")),
        required(&settings.pod_name, "POD_NAME")?,
    ))
}
