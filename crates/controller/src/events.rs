//! Events on nodes, under the source and reason that alerts for NVIDIA's operator look for.

use gpu_driver_api::UpgradeState;
use gpu_driver_node::send;
use gpu_driver_upgrade::Transition;
use jiff::Timestamp;
use kube::Client;
use kube::api::PostParams;
use kube::core::Request;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::requests::body;

pub(crate) struct Event {
    pub(crate) node: String,
    pub(crate) warning: bool,
    pub(crate) message: String,
}

impl Event {
    pub(crate) fn of(node: &str, transition: &Transition) -> Self {
        let warning = transition.state == UpgradeState::Failed;
        let cause = if warning { format!(": {}", transition.detail) } else { String::new() };
        Self {
            node: node.into(),
            warning,
            message: format!("Successfully updated node state label to {}{cause}", transition.state),
        }
    }

    /// Sends it once. An Event that is lost is not worth a retry.
    pub(crate) async fn send(self, client: &Client) {
        let now = k8s_openapi::apimachinery::pkg::apis::meta::v1::Time(Timestamp::now());
        let event = json!({
            "metadata": {"generateName": "gpu-driver-upgrade."},
            // `kubectl describe node` also finds Events by this UID, as the kubelet writes them.
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": self.node},
            "source": {"component": "nvidia-gpu-operator"},
            "reason": "GPUDriverUpgrade",
            "type": if self.warning { "Warning" } else { "Normal" },
            "message": self.message,
            "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        let request = body(&event).and_then(|event| {
            Request::new("/api/v1/namespaces/default/events").create(&PostParams::default(), event)
        });
        if let Err(error) = send::<IgnoredAny>(client, request).await {
            tracing::warn!(node = self.node, "cannot record an Event: {error}");
        }
    }
}
