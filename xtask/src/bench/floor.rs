//! The floor: a rollout by a script that does only the work itself, with no operator.

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use gpu_driver_node::{evict, send};
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::watch;
use tokio::time::timeout;

use super::fleet::{Contents, Fleet, STALL};
use super::observer::Sight;

/// Replaces the driver pod of every node. The next node starts as soon as one has finished.
pub(super) async fn roll_out(fleet: &Fleet, at_once: usize) -> Result<()> {
    let client = &fleet.lab.client();
    let upgrade = |(node, sight): (_, &watch::Sender<Sight>)| {
        let upgraded = timeout(STALL, upgrade(client, fleet.contents, node, sight.subscribe()));
        async move { upgraded.await.with_context(|| format!("the floor is stuck on {node}"))? }
    };
    stream::iter(fleet.observer.nodes()).map(Ok).try_for_each_concurrent(at_once, upgrade).await
}

async fn upgrade(
    client: &Client,
    contents: Contents,
    node: &str,
    mut sight: watch::Receiver<Sight>,
) -> Result<()> {
    let before = sight.borrow().clone();
    let (job, old) = before.job().zip(before.ready_driver()).context("a node lacks its job or its driver")?;

    set_cordoned(client, node, true).await?;
    evict(client, &job.namespace, &job.name, &job.uid).await?;
    sight.wait_for(|now| now.job().is_none()).await?;
    let pods = Request::new(format!("/api/v1/namespaces/{}/pods", old.namespace));
    send::<IgnoredAny>(client, pods.delete(&old.name, &DeleteParams::default())).await?;
    sight.wait_for(|now| now.ready_driver().is_some_and(|new| new.uid != old.uid)).await?;
    if contents == Contents::Stack {
        // driver-manager has stopped the components, and no job could run before they are back.
        let old = before.ready_validator().context("a node lacks its validator")?;
        sight
            .wait_for(|now| now.offers_gpus && now.ready_validator().is_some_and(|new| new.uid != old.uid))
            .await?;
    }
    set_cordoned(client, node, false).await
}

async fn set_cordoned(client: &Client, node: &str, cordoned: bool) -> Result<()> {
    let patch = Patch::Merge(json!({"spec": {"unschedulable": cordoned}}));
    send::<IgnoredAny>(client, Request::new("/api/v1/nodes").patch(node, &PatchParams::default(), &patch))
        .await?;
    Ok(())
}
