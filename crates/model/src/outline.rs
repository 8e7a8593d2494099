use gpu_driver_api::keys::KURED_LOCK;
use k8s_openapi::api::core::v1::{Affinity, PodSpec, Toleration};
use serde::Deserialize;

use crate::device_list::DeviceLists;
use crate::meta::Meta;
use crate::{KuredLock, Labels, Named, Scheduling};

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
    /// Its lock, if it is kured's.
    pub kured: Option<Box<KuredLock>>,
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
    Container { image: String, command: Vec<String>, args: Vec<String>, env: Vec<Env> }
    Env { name: String, value: String }
}

impl Container {
    /// The value of a flag of kured's, which it also takes from the environment.
    fn kured_flag(&self, name: &str) -> Option<&str> {
        let (flag, variable) =
            (format!("--{name}"), format!("KURED_{}", name.replace('-', "_").to_uppercase()));
        let mut words = self.command.iter().chain(&self.args).flat_map(|word| word.splitn(2, '='));
        let given = words.find(|word| *word == flag).and_then(|_| words.next());
        given.or_else(|| Some(&self.env.iter().find(|it| it.name == variable)?.value))
    }
}

fn kured_lock(annotations: &Labels, containers: &[Container]) -> Option<Box<KuredLock>> {
    let is_kured = |it: &&Container| {
        it.image.rsplit('/').next().and_then(|it| it.split([':', '@']).next()) == Some("kured")
    };
    let kured = containers.iter().find(is_kured);
    let key = kured.and_then(|it| it.kured_flag("lock-annotation")).unwrap_or(KURED_LOCK);
    let places = kured.and_then(|it| it.kured_flag("concurrency")?.parse().ok()).unwrap_or(1);
    (kured.is_some() || annotations.contains(key))
        .then(|| Box::new(KuredLock::read(key, places, annotations.get(key))))
}

impl From<Wire> for DaemonSetOutline {
    fn from(Wire { metadata, spec: Spec { template } }: Wire) -> Self {
        let Placement { node_selector, affinity, tolerations, host_network, containers } = template.spec;
        let env = containers.iter().flat_map(|container| &container.env);
        Self {
            device_lists: DeviceLists::of(env.map(|it| (it.name.as_str(), it.value.as_str()))),
            kured: kured_lock(&metadata.annotations, &containers),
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
