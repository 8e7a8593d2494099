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
    resource_version: String,
    r#continue: Option<String>,
}

impl Metadata {
    /// A version that is no number is one that no watch reaches, so it proves nothing.
    fn version(&self) -> u64 {
        self.resource_version.parse().unwrap_or(u64::MAX)
    }
}

pub(crate) async fn read(client: &Client, namespace: &str, read: &Read) -> Result<u64, RequestError> {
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

async fn revision(client: &Client, collection: &Request) -> Result<u64, RequestError> {
    let list: List = send(client, collection.list_metadata(&ListParams::default().fields(NO_OBJECT))).await?;
    Ok(list.metadata.version())
}

async fn newest(client: &Client, collection: &Request, params: ListParams) -> Result<u64, RequestError> {
    let (mut params, mut newest) = (params.limit(PAGE), 0);
    loop {
        let page: List = send(client, collection.list_metadata(&params)).await?;
        newest = page.items.iter().flatten().map(|item| item.metadata.version()).fold(newest, u64::max);
        params.continue_token = page.metadata.r#continue.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(newest);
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
