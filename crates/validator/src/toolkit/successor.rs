//! Asking the API server whether another toolkit will follow this one on the node.

use std::time::Duration;

use gpu_driver_api::keys::deploy::CONTAINER_TOOLKIT;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::{Api, Client};
use tracing::warn;

use crate::Connect;
use crate::rules::runtime::{takes_over, wants_toolkit};
use crate::rules::toolkit_options::Mode;
use crate::settings::variable;

/// A third of the pod's grace period.
const PATIENCE: Duration = Duration::from_secs(10);
const DAEMON_SETS: &str = "app=nvidia-container-toolkit-daemonset";

pub(super) async fn is_expected(mode: &Mode, connect: Connect<'_>) -> bool {
    let answer = async {
        let (node, namespace) =
            variable("NODE_NAME").zip(variable("OPERATOR_NAMESPACE")).ok_or("it is in no pod")?;
        match tokio::time::timeout(PATIENCE, ask(connect()?, &node, &namespace, mode)).await {
            Ok(Ok(answer)) => Ok(answer),
            // The account and its roles go with the DaemonSet.
            Ok(Err(kube::Error::Api(status))) if [401, 403, 404].contains(&status.code) => Ok(false),
            Ok(Err(error)) => Err(error.to_string()),
            Err(elapsed) => Err(elapsed.to_string()),
        }
    };
    // A node that shuts down loses its network, but nobody removes a toolkit without an API server.
    answer
        .await
        .inspect_err(|why| warn!("cannot ask whether the toolkit is being removed: {why}"))
        .unwrap_or(true)
}

async fn ask(client: Client, node: &str, namespace: &str, mode: &Mode) -> kube::Result<bool> {
    let labels = Api::<Node>::all(client.clone()).get(node).await?.metadata.labels.unwrap_or_default();
    if !wants_toolkit(labels.get(CONTAINER_TOOLKIT).map(String::as_str)) {
        return Ok(false);
    }
    let all = Api::<DaemonSet>::namespaced(client, namespace)
        .list(&ListParams::default().labels(DAEMON_SETS))
        .await?;
    let staying = all.into_iter().filter(|it| it.metadata.deletion_timestamp.is_none());
    // Whether `spec` is optional depends on the version of Kubernetes.
    let mut pods = staying.filter_map(|it| it.spec?.template.spec);
    Ok(pods.any(|pod| pod.containers.iter().any(|container| takes_over(container, mode))))
}
