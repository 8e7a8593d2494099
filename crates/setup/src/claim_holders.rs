//! During an uninstall, keeping the DRA plugin for as long as pods need it in order to end.

use gpu_driver_api::keys::deploy;
use gpu_driver_model::{Claims, Pod};
use gpu_driver_node::watch;
use gpu_driver_watch::api_resource;
use kube::Client;

use crate::Error;
use crate::waiting::wait_until;

/// The nodes on which the DRA plugin of `namespace` runs. Fails if a user's pod holds a claim on one of them.
pub(crate) async fn nodes_of_idle_plugin(client: &Client, namespace: &str) -> Result<Vec<String>, Error> {
    let pods = |namespace| watch::<Pod>(client, &api_resource("", "v1", "pods"), namespace, "", "");
    let own = wait_until("the operator's pods are listed", pods(Some(namespace)), |_| true).await?;
    let is_plugin =
        |pod: &&Pod| pod.component.is_some() && pod.selects_on.iter().any(|key| key == deploy::DRA_DRIVER);
    let nodes: Vec<_> = own.iter().filter(is_plugin).map(|pod| pod.node.clone()).collect();
    if nodes.is_empty() {
        return Ok(nodes);
    }
    let all = wait_until("the pods of all namespaces are listed", pods(None), |_| true).await?;
    match all.iter().find(|pod| holds_claim(pod, &nodes) && !is_component(pod, namespace)) {
        Some(pod) => Err(Error::ClaimHeld(pod.path())),
        None => Ok(nodes),
    }
}

/// Waits until the components that hold claims have left these nodes.
pub(crate) async fn wait_for_components(
    client: &Client,
    namespace: &str,
    nodes: &[String],
) -> Result<(), Error> {
    let pods = watch::<Pod>(client, &api_resource("", "v1", "pods"), Some(namespace), "", "");
    let are_gone =
        |all: &[Pod]| !all.iter().any(|pod| holds_claim(pod, nodes) && is_component(pod, namespace));
    wait_until("the components that hold claims are gone", pods, are_gone).await.map(drop)
}

/// Claims are not read, so any counts.
fn holds_claim(pod: &Pod, nodes: &[String]) -> bool {
    pod.may_hold_gpu_claim(&Claims::default()) && nodes.contains(&pod.node)
}

fn is_component(pod: &Pod, namespace: &str) -> bool {
    pod.component.is_some() && pod.namespace == namespace
}
