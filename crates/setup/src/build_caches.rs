//! Emptying the nodes' build caches, with one pod on each.

use futures::{StreamExt, stream};
use gpu_driver_api::keys;
use gpu_driver_model::{Node, Phase, Pod, build};
use gpu_driver_node::{send, watch};
use gpu_driver_render::{PURGE_APP, Site, purge_pod};
use gpu_driver_watch::api_resource;
use kube::Client;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::core::Request;
use serde::de::IgnoredAny;

use crate::removal::{NODES_AT_ONCE, name_some};
use crate::waiting::wait_until;
use crate::{Cleanup, Error};

/// Returns the nodes on which that has failed.
pub(crate) async fn purge(client: &Client, options: &Cleanup, nodes: &[Node]) -> Vec<String> {
    let with_cache = nodes.iter().filter(|node| node.annotations.contains(keys::BUILD_CACHE));
    let mut left: Vec<_> = with_cache.collect();
    if !left.is_empty() {
        run_pods(client, options, &mut left).await.inspect_err(|error| tracing::warn!("{error}")).ok();
    }
    let names: Vec<_> = left.iter().map(|node| node.name.clone()).collect();
    if !names.is_empty() {
        let hint = if options.image.is_empty() { ", since no image was given" } else { "" };
        tracing::warn!(
            "{} was not emptied on {}{hint}; delete it there",
            build::DIRECTORY,
            name_some(&names)
        );
    }
    names
}

/// Removes the nodes that are done from `left`.
async fn run_pods(client: &Client, options: &Cleanup, left: &mut Vec<&Node>) -> Result<(), Error> {
    let pods = Pods { client, namespace: &options.namespace };
    let purging = format!("{}={PURGE_APP}", keys::APP);
    // A build would write to the cache again, and a builder would stay for as long as its resource does.
    pods.delete(keys::PRE_PULL).await?;
    pods.delete(&purging).await?;

    let mut site = Site::new(&options.namespace, &options.image);
    site.validator_pull_secrets.clone_from(&options.pull_secrets);
    let reachable = left.iter().filter(|node| !node.not_ready && !options.image.is_empty());
    let creating = stream::iter(reachable).map(|node| pods.create(&node.name, &site));
    let created: Vec<_> = creating.buffer_unordered(NODES_AT_ONCE).collect().await;
    let count =
        created.iter().filter(|it| it.as_ref().inspect_err(|why| tracing::warn!("{why}")).is_ok()).count();

    let list = || watch::<Pod>(client, &api_resource("", "v1", "pods"), Some(pods.namespace), &purging, "");
    let have_ended = |all: &[Pod]| all.iter().filter(|pod| pod.phase == Phase::Finished).count() >= count;
    let seen = match wait_until("the build caches are empty", list(), have_ended).await {
        Err(Error::TimedOut(_)) => wait_until("their pods are listed", list(), |_| true).await?,
        seen => seen?,
    };
    let has_purged = |pod: &Pod| pod.phase == Phase::Finished && !pod.failed;
    left.retain(|node| !seen.iter().any(|pod| pod.node == node.name && has_purged(pod)));
    pods.delete(&purging).await
}

struct Pods<'a> {
    client: &'a Client,
    namespace: &'a str,
}

impl Pods<'_> {
    fn requests(&self) -> Request {
        Request::new(format!("/api/v1/namespaces/{}/pods", self.namespace))
    }

    async fn create(&self, node: &str, site: &Site) -> Result<(), String> {
        let body = serde_json::to_vec(&purge_pod(node, site)).map_err(|error| error.to_string())?;
        let answer =
            send::<IgnoredAny>(self.client, self.requests().create(&PostParams::default(), body)).await;
        answer.map(drop).map_err(|error| format!("cannot create a pod on node {node}: {error}"))
    }

    async fn delete(&self, selector: &str) -> Result<(), Error> {
        let request = self
            .requests()
            .delete_collection(&DeleteParams::default(), &ListParams::default().labels(selector));
        let answer = send::<IgnoredAny>(self.client, request).await;
        answer.map(drop).map_err(Error::while_trying_to(format!("delete the pods labelled {selector}")))
    }
}
