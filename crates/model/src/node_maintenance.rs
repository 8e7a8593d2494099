use serde::Deserialize;

use crate::Named;
use crate::meta::Meta;

/// What decisions need of a request to NVIDIA's maintenance-operator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire")]
#[non_exhaustive]
pub struct NodeMaintenance {
    /// Its name.
    pub name: String,
    /// Its namespace.
    pub namespace: String,
    /// The version of this copy.
    pub resource_version: String,
    /// The node that it asks for.
    pub node: String,
    /// Who made it.
    pub requestor: String,
    /// Who else shares it.
    pub additional_requestors: Vec<String>,
    /// Whether the node may be worked on.
    pub is_ready: bool,
    /// The reason of its condition `Ready`, such as `Pending`.
    pub stage: String,
    /// Whether it is being deleted.
    pub deleting: bool,
}

impl NodeMaintenance {
    /// Its API group, version and plural.
    pub const API: (&str, &str, &str) = ("maintenance.nvidia.com", "v1alpha1", "nodemaintenances");
}

impl Named for NodeMaintenance {
    fn key(&self) -> (&str, &str) {
        (&self.namespace, &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}

wire_objects! {
    Wire { metadata: Meta, spec: Spec, status: Status }
    Status { conditions: Vec<Condition> }
    Condition { r#type: String, status: String, reason: String }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    #[serde(rename = "requestorID")]
    requestor_id: String,
    additional_requestors: Vec<String>,
}

impl From<Wire> for NodeMaintenance {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        let ready = status.conditions.into_iter().find(|it| it.r#type == "Ready").unwrap_or_default();
        Self {
            name: metadata.name,
            namespace: metadata.namespace,
            resource_version: metadata.resource_version,
            node: spec.node_name,
            requestor: spec.requestor_id,
            additional_requestors: spec.additional_requestors,
            is_ready: ready.status == "True",
            stage: ready.reason,
            deleting: metadata.deletion_timestamp.is_some(),
        }
    }
}
