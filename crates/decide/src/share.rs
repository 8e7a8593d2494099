//! The writes by which the operator takes turns with other tools.

use gpu_driver_model::{DaemonSetOutline, NodeMaintenance};
use serde_json::{Value, json};

/// The operator's ID in a NodeMaintenance.
pub(crate) const REQUESTOR: &str = "gpu-driver-operator.nvidia.com";

/// One write to an object that another tool acts on.
#[derive(Clone, Debug, PartialEq)]
pub enum Share {
    /// Set or remove the annotation that is kured's lock.
    KuredLock {
        /// kured's DaemonSet, which must still be at its version.
        daemon_set: DaemonSetOutline,
        /// The annotation.
        key: String,
        /// Its value.
        value: Option<String>,
    },
    /// Create a NodeMaintenance.
    Ask {
        /// Where.
        namespace: String,
        /// For which node.
        node: String,
    },
    /// Add the operator to the requestors of someone else's.
    Join(NodeMaintenance),
    /// Take it off them.
    Leave(NodeMaintenance),
    /// Delete the operator's own.
    Withdraw(NodeMaintenance),
}

impl Share {
    /// NVIDIA's operators all use this name, and so share one request for a node.
    pub(crate) fn name_for(node: &str) -> String {
        format!("nvidia-operator-{node}")
    }

    /// The namespace and the name of the object.
    pub fn object(&self) -> (&str, String) {
        match self {
            Self::KuredLock { daemon_set, .. } => (&daemon_set.namespace, daemon_set.name.clone()),
            Self::Ask { namespace, node } => (namespace, Self::name_for(node)),
            Self::Join(it) | Self::Leave(it) | Self::Withdraw(it) => (&it.namespace, it.name.clone()),
        }
    }

    /// The version of the object that it rests on. Empty for a new one.
    pub fn resource_version(&self) -> &str {
        match self {
            Self::KuredLock { daemon_set, .. } => &daemon_set.resource_version,
            Self::Ask { .. } => "",
            Self::Join(it) | Self::Leave(it) | Self::Withdraw(it) => &it.resource_version,
        }
    }

    /// The object to create, or the merge patch.
    pub fn body(&self) -> Value {
        let version = self.resource_version();
        match self {
            Self::KuredLock { key, value, .. } => {
                json!({"metadata": {"resourceVersion": version, "annotations": {key: value}}})
            }
            // It names no drain: the operator empties the node itself, by its own rules.
            Self::Ask { namespace, node } => json!({
                "apiVersion": format!("{}/{}", NodeMaintenance::API.0, NodeMaintenance::API.1),
                "kind": "NodeMaintenance",
                "metadata": {
                    "name": Self::name_for(node), "namespace": namespace,
                    // Otherwise it is deleted, and its node uncordoned, an hour after it is ready.
                    "annotations": {"maintenance.nvidia.com/garbage-collector.ignore": "true"},
                },
                "spec": {"requestorID": REQUESTOR, "nodeName": node},
            }),
            Self::Join(it) | Self::Leave(it) => {
                let others =
                    it.additional_requestors.iter().map(String::as_str).filter(|it| *it != REQUESTOR);
                let all: Vec<_> = others.chain(matches!(self, Self::Join(_)).then_some(REQUESTOR)).collect();
                json!({"metadata": {"resourceVersion": version}, "spec": {"additionalRequestors": all}})
            }
            Self::Withdraw(_) => Value::Null,
        }
    }
}
