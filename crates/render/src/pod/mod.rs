//! The builder of the pods of drivers and components.

mod container;
pub(crate) mod launcher;
mod mount;
pub(crate) mod placement;

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy, Deployment, DeploymentSpec,
};
use k8s_openapi::api::core::v1::{LocalObjectReference, PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) use self::container::{Container, NAMESPACE, NO_DEVICES, NODE_NAME, POD_NAME, Timing, exec};
pub(crate) use self::mount::{HOST_ROOT_VOLUME, Mount, VALIDATIONS_DIR};
use crate::lists::{non_empty, string_map, without_repeats};
use crate::meta::{Meta, labelled};
use crate::program::{Image, Program};

pub(crate) const PART_OF: &str = "app.kubernetes.io/part-of";
pub(crate) const APP_NAME: &str = "app.kubernetes.io/name";

/// The pods of one DaemonSet or Deployment, while they are being described.
#[derive(Default)]
pub(crate) struct Pod {
    /// That of the DaemonSet or Deployment.
    pub(crate) name: String,
    pub(crate) selector: BTreeMap<String, String>,
    /// Besides those of the selector. The DaemonSet or Deployment has both too.
    pub(crate) labels: BTreeMap<String, String>,
    /// They win over the user's.
    pub(crate) annotations: BTreeMap<String, String>,
    /// All but the containers, and the volumes and pull secrets that those bring.
    pub(crate) spec: PodSpec,
    pub(crate) init_containers: Vec<Container>,
    pub(crate) containers: Vec<Container>,
    /// What a component's fingerprint is made from.
    pub(crate) settings: BTreeMap<&'static str, Value>,
    /// The setting that ends in the fingerprint of a ConfigMap with profiles, and their description.
    pub(crate) profiles: Option<(&'static str, String)>,
}

impl Pod {
    /// Pods whose `app` is `name`.
    pub(crate) fn new(name: &str, account: &str) -> Self {
        let spec = PodSpec { service_account_name: Some(account.into()), ..PodSpec::default() };
        Self { name: name.into(), selector: string_map([(keys::APP, name)]), spec, ..Self::default() }
    }

    /// Has the pods replaced when this value changes. Give nothing, or `false`, for the default: those leave the
    /// fingerprint as it was before the setting existed. The names are stored, through the fingerprint.
    pub(crate) fn depends_on(&mut self, name: &'static str, value: impl Serialize) {
        self.settings.insert(name, json!(value));
    }

    /// Takes over what a section says of its pod as a whole.
    pub(crate) fn runs(&mut self, image: Option<&Image>, program: &Program) {
        self.depends_on("image", image.map(|image| &image.in_spec));
        self.depends_on("program", program.settings());
        self.use_host_network(program.host_network);
    }

    pub(crate) fn use_host_network(&mut self, is_on: bool) {
        self.spec.host_network = is_on.then_some(true);
        self.spec.dns_policy = is_on.then(|| "ClusterFirstWithHostNet".into());
    }

    /// Both it and its pods get the user's `annotations`.
    pub(crate) fn into_daemon_set(self, meta: &Meta, annotations: BTreeMap<String, String>) -> DaemonSet {
        let (metadata, selector, template) = self.finish(meta, annotations);
        let spec =
            DaemonSetSpec { selector, template, update_strategy: on_delete(), ..DaemonSetSpec::default() };
        // Whether `spec` is optional depends on the version of Kubernetes.
        DaemonSet { metadata, spec: spec.into(), status: None }
    }

    pub(crate) fn into_deployment(self, meta: &Meta, annotations: BTreeMap<String, String>) -> Deployment {
        let (metadata, selector, template) = self.finish(meta, annotations);
        let spec = DeploymentSpec { selector, template, replicas: Some(1), ..DeploymentSpec::default() };
        Deployment { metadata, spec: spec.into(), status: None }
    }

    fn finish(
        mut self,
        meta: &Meta,
        mut annotations: BTreeMap<String, String>,
    ) -> (ObjectMeta, LabelSelector, PodTemplateSpec) {
        let mut labels = std::mem::take(&mut self.labels);
        labels.extend(self.selector.clone());
        let mut metadata = labelled(meta.namespaced(&self.name), labels.clone());
        metadata.annotations = (!annotations.is_empty()).then(|| annotations.clone());
        annotations.append(&mut self.annotations);
        let of_pods =
            ObjectMeta { labels: Some(labels), annotations: Some(annotations), ..ObjectMeta::default() };
        let selector = LabelSelector { match_labels: Some(self.selector.clone()), match_expressions: None };
        (metadata, selector, PodTemplateSpec { metadata: Some(of_pods), spec: Some(self.into_spec()) })
    }

    pub(crate) fn into_spec(self) -> PodSpec {
        let all = || self.init_containers.iter().chain(&self.containers);
        let volumes = without_repeats(all().flat_map(|container| container.volumes.clone()));
        let secrets = all().flat_map(|container| container.pull_secrets.clone());
        let secrets = without_repeats(secrets.map(|name| LocalObjectReference { name }));
        PodSpec {
            volumes: non_empty(volumes),
            image_pull_secrets: non_empty(secrets),
            init_containers: non_empty(self.init_containers.into_iter().map(Container::finish).collect()),
            containers: self.containers.into_iter().map(Container::finish).collect(),
            ..self.spec
        }
    }
}

/// The operator chooses when a pod is replaced, so writing a template restarts nothing.
pub(crate) fn on_delete() -> Option<DaemonSetUpdateStrategy> {
    Some(DaemonSetUpdateStrategy { type_: Some("OnDelete".into()), rolling_update: None })
}
