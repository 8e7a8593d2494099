//! The requests that only look: how far the storage has got, and what admission makes of a pod.

use gpu_driver_decide::Read;
use gpu_driver_node::{RequestError, send};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::Client;
use kube::api::{ListParams, PostParams};
use kube::core::Request;
use serde::Deserialize;

use crate::requests::{body, pods};

const PAGE: u32 = 250;
/// A list by name reads one key, and still carries the storage's revision. No object can have this name.
const NO_OBJECT: &str = "metadata.name=-";

#[derive(Deserialize)]
struct List {
    metadata: Metadata,
    items: Option<Vec<Item>>,
}

#[derive(Deserialize)]
struct Item {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    #[serde(default)]
    uid: String,
    resource_version: String,
    r#continue: Option<String>,
}

impl Metadata {
    /// A version that is no number is one that no watch reaches, so it proves nothing.
    fn version(&self) -> u64 {
        self.resource_version.parse().unwrap_or(u64::MAX)
    }
}

pub(crate) struct Found {
    pub(crate) version: u64,
    /// Of the objects that were listed.
    pub(crate) uids: Vec<String>,
}

pub(crate) async fn read(client: &Client, namespace: &str, read: &Read) -> Result<Found, RequestError> {
    let nodes = Request::new("/api/v1/nodes");
    match read {
        Read::NodeRevision => revision(client, &nodes).await,
        Read::PodRevision => revision(client, &pods(namespace)).await,
        Read::Nodes => newest(client, &nodes, ListParams::default()).await,
        Read::PodsOfNode(node) => {
            let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
            newest(client, &Request::new("/api/v1/pods"), on_node).await
        }
    }
}

async fn revision(client: &Client, collection: &Request) -> Result<Found, RequestError> {
    let list: List = send(client, collection.list_metadata(&ListParams::default().fields(NO_OBJECT))).await?;
    Ok(Found { version: list.metadata.version(), uids: Vec::new() })
}

async fn newest(client: &Client, collection: &Request, params: ListParams) -> Result<Found, RequestError> {
    let mut params = params.limit(PAGE);
    let mut found = Found { version: 0, uids: Vec::new() };
    loop {
        let page: List = send(client, collection.list_metadata(&params)).await?;
        for item in page.items.into_iter().flatten() {
            found.version = found.version.max(item.metadata.version());
            found.uids.push(item.metadata.uid);
        }
        params.continue_token = page.metadata.r#continue.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(found);
        }
    }
}

/// The pod as it would be stored. A template has all of a pod that matters here, and less to parse.
pub(crate) async fn dry_run(
    client: &Client,
    namespace: &str,
    pod: &PodTemplateSpec,
) -> Result<PodTemplateSpec, RequestError> {
    let params = PostParams { dry_run: true, ..PostParams::default() };
    send(client, body(pod).and_then(|pod| pods(namespace).create(&params, pod))).await
}
