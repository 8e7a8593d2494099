use k8s_openapi::api::core::v1::{Affinity, PodSpec, Toleration};
use serde::Deserialize;

use crate::device_list::DeviceLists;
use crate::meta::Meta;
use crate::{Labels, Named, Scheduling};

/// The pod labels and placement of a DaemonSet, with only the images of its containers. It is small enough to keep for every
/// DaemonSet in the cluster, which shows on which nodes a validator pod is to be expected.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Wire")]
#[non_exhaustive]
pub struct DaemonSetOutline {
    /// Its name.
    pub name: String,
    /// Its namespace.
    pub namespace: String,
    /// The version of this copy.
    pub resource_version: String,
    /// The labels of its pods.
    pub pod_labels: Labels,
    /// Where its pods go.
    pub scheduling: Scheduling,
    /// The images of its regular containers.
    pub images: Vec<String>,
    /// How it hands GPUs out, if it is a device plugin.
    pub device_lists: DeviceLists,
    /// If it is kured's, the nodes that its lock names.
    pub rebooting: Vec<String>,
}

impl Named for DaemonSetOutline {
    fn key(&self) -> (&str, &str) {
        (&self.namespace, &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}

wire_objects! {
    Wire { metadata: Meta, spec: Spec }
    Spec { template: Template }
    Template { metadata: Meta, spec: Placement }
    Placement {
        node_selector: Option<std::collections::BTreeMap<String, String>>,
        affinity: Option<Affinity>,
        tolerations: Option<Vec<Toleration>>,
        host_network: Option<bool>,
        containers: Vec<Container>,
    }
    Container { image: String, env: Vec<Env> }
    Env { name: String, value: String }
}

/// One lock or, with `--concurrency`, several.
#[derive(Default, Deserialize)]
#[serde(default)]
struct KuredLock {
    #[serde(rename = "nodeID")]
    node: Option<String>,
    locks: Option<Vec<KuredLock>>,
}

fn rebooting(annotations: &Labels) -> Vec<String> {
    let lock =
        annotations.get(gpu_driver_api::keys::KURED_LOCK).and_then(|text| serde_json::from_str(text).ok());
    let KuredLock { node, locks } = lock.unwrap_or_default();
    locks.into_iter().flatten().filter_map(|it| it.node).chain(node).collect()
}

impl From<Wire> for DaemonSetOutline {
    fn from(Wire { metadata, spec: Spec { template } }: Wire) -> Self {
        let Placement { node_selector, affinity, tolerations, host_network, containers } = template.spec;
        let env = containers.iter().flat_map(|container| &container.env);
        Self {
            device_lists: DeviceLists::of(env.map(|it| (it.name.as_str(), it.value.as_str()))),
            rebooting: rebooting(&metadata.annotations),
            name: metadata.name,
            namespace: metadata.namespace,
            resource_version: metadata.resource_version,
            images: containers.into_iter().map(|container| container.image).collect(),
            pod_labels: template.metadata.labels,
            scheduling: Scheduling::from(&PodSpec {
                node_selector,
                affinity,
                tolerations,
                host_network,
                ..PodSpec::default()
            }),
        }
    }
}
