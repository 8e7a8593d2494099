use std::pin::pin;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use gpu_driver_model::{Node, NodePatch, is_newer};
use k8s_openapi::api::core::v1;
use kube::Client;
use kube::api::ApiResource;

use crate::retry::{Retries, is_transient, with_retries};
use crate::watch::{Start, watch_from};
use crate::{Change, RequestError, get_node, patch_node};

/// Patches one node. Each patch names the resource version that it was made from, and is made anew after a
/// conflict.
///
/// A call may be cancelled at any point: the next edit first waits for the patch that was under way.
pub struct NodeEditor {
    client: Client,
    patience: Duration,
    node: Node,
    /// Set after a failed patch, which the API server may have applied all the same.
    must_reread: bool,
    write: Option<BoxFuture<'static, Result<Node, RequestError>>>,
}

impl NodeEditor {
    /// Reads the node. This and every later call retries conflicts and outages for as long as `patience`.
    pub async fn open(client: &Client, name: &str, patience: Duration) -> Result<Self, RequestError> {
        let node = with_retries(patience, || get_node(client, name)).await?;
        Ok(Self { client: client.clone(), patience, node, must_reread: false, write: None })
    }

    /// The node as it was last seen.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// Makes the changes that `decide` asks for in one patch, and says whether there were any. If the
    /// node has changed meanwhile, it is read and `decide` is asked again.
    pub async fn edit(&mut self, decide: impl Fn(&Node, &mut NodePatch)) -> Result<bool, RequestError> {
        // A cancelled call may have left a patch under way. Nobody wants its result, but it may change the
        // node.
        self.finish_write().await.ok();
        let mut retries = Retries::new(self.patience);
        loop {
            match self.attempt(&decide).await {
                Ok(changed) => return Ok(changed),
                Err(error) => retries.wait_after(error).await?,
            }
        }
    }

    /// Watches the node until `done` holds, for as long as it takes.
    pub async fn wait_until(&mut self, done: impl Fn(&Node) -> bool) -> Result<(), RequestError> {
        let fields = format!("metadata.name={}", self.node.name);
        let kind = ApiResource::erase::<v1::Node>(&());
        let mut changes = pin!(watch_from::<Node>(Start::Cached, &self.client, &kind, None, "", &fields));
        while !done(&self.node) {
            match changes.next().await {
                Some(Change::Applied(node)) => self.keep_if_newer(node),
                Some(Change::Listed(mut nodes)) if !nodes.is_empty() => {
                    self.keep_if_newer(nodes.swap_remove(0))
                }
                Some(Change::Failed(error)) if is_transient(&error) => {
                    tracing::warn!("watching the node: {error}")
                }
                Some(Change::Failed(error)) => return Err(error),
                // The watch says that the node is gone. If it really is, reading it fails with a clear error.
                _ => {
                    let (client, name) = (&self.client, &self.node.name);
                    self.node = with_retries(self.patience, || get_node(client, name)).await?;
                }
            }
        }
        Ok(())
    }

    /// Ignores older copies: the watch starts from the API server's cache, which may lack our own patches.
    fn keep_if_newer(&mut self, node: Node) {
        if is_newer(&node.resource_version, &self.node.resource_version) {
            self.node = node;
        }
    }

    async fn attempt(&mut self, decide: impl Fn(&Node, &mut NodePatch)) -> Result<bool, RequestError> {
        if self.must_reread {
            self.node = get_node(&self.client, &self.node.name).await?;
            self.must_reread = false;
        }
        let mut patch = NodePatch::default();
        decide(&self.node, &mut patch);
        if patch.is_empty() {
            return Ok(false);
        }
        let client = self.client.clone();
        let name = self.node.name.clone();
        let version = self.node.resource_version.clone();
        self.write = Some(async move { patch_node(&client, &name, &version, &patch).await }.boxed());
        self.finish_write().await.map(|()| true)
    }

    async fn finish_write(&mut self) -> Result<(), RequestError> {
        let Some(write) = &mut self.write else { return Ok(()) };
        let result = write.await;
        self.write = None;
        self.must_reread = result.is_err();
        self.node = result?;
        Ok(())
    }
}
