//! The rules that the pods of all parts follow.

mod container;
mod helper;
mod mount;

use std::collections::BTreeMap;

use gpu_driver_api::{FieldError, keys};
use gpu_driver_model::syntax;
use gpu_driver_render::fingerprint;
use k8s_openapi::api::apps::v1::{
    DaemonSet, DaemonSetSpec, DaemonSetUpdateStrategy, Deployment, DeploymentSpec,
};
use k8s_openapi::api::core::v1::{
    Affinity, LocalObjectReference, NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm,
    PodResourceClaim, PodSecurityContext, PodSpec, PodTemplateSpec, Toleration,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) use self::container::{Container, NAMESPACE, NODE_NAME, POD_NAME, Timing};
pub(crate) use self::helper::{
    PROBE_TIMEOUT, UNTIL_READY, VALIDATOR, helper, launcher_probe, watcher, watcher_rules,
};
pub(crate) use self::mount::{Mount, VALIDATIONS_DIR};
use crate::claims::Claim;
use crate::context::{Context, labelled, non_empty, string_map, strings};
use crate::program::{Image, Program, annotations, labels, text};

pub(crate) const PART_OF: &str = "app.kubernetes.io/part-of";
pub(crate) const APP_NAME: &str = "app.kubernetes.io/name";
/// What the operator's own labels and annotations start with.
const OWN_PREFIX: &str = "nvidia.com/gpu-driver.";

/// The pods of one DaemonSet or Deployment, while they are being described.
pub(crate) struct Pod<'a> {
    context: &'a Context<'a>,
    /// That of the DaemonSet or Deployment.
    pub(crate) name: String,
    pub(crate) selector: BTreeMap<String, String>,
    /// Besides those of the selector.
    pub(crate) labels: BTreeMap<String, String>,
    /// They win over the user's.
    pub(crate) annotations: BTreeMap<String, String>,
    /// All but the containers and volumes.
    pub(crate) spec: PodSpec,
    pub(crate) init_containers: Vec<Container>,
    pub(crate) containers: Vec<Container>,
    /// Those of the ConfigMap in its setting `config`.
    pub(crate) profiles: Option<String>,
    /// What the fingerprint is made from.
    settings: BTreeMap<&'static str, Value>,
}

impl<'a> Pod<'a> {
    /// Pods whose `app` is `name`, on the nodes that have the part's deploy label.
    pub(crate) fn new(context: &'a Context<'a>, name: &str, account: &str) -> Self {
        let spec = PodSpec {
            service_account_name: Some(account.into()),
            node_selector: context.identity.deploy_label.map(|label| string_map([(label, "true")])),
            ..PodSpec::default()
        };
        Self {
            context,
            name: name.into(),
            selector: string_map([(keys::APP, name)]),
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
            spec,
            init_containers: Vec::new(),
            containers: Vec::new(),
            profiles: None,
            settings: [("part", context.identity.name.into())].into(),
        }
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
        if program.host_network {
            self.spec.host_network = Some(true);
            self.spec.dns_policy = Some("ClusterFirstWithHostNet".into());
        }
    }

    pub(crate) fn holds(&mut self, claim: Claim) {
        self.spec.resource_claims = Some(vec![PodResourceClaim {
            name: claim.name.into(),
            resource_claim_template_name: Some(claim.template.into()),
            ..PodResourceClaim::default()
        }]);
    }

    /// Keeps the pods to nodes that have at least one of these labels.
    pub(crate) fn needs_any_label(&mut self, labels: &[(&str, &str)]) {
        let term = |&(key, value): &(&str, &str)| NodeSelectorTerm {
            match_expressions: Some(vec![NodeSelectorRequirement {
                key: key.into(),
                operator: "In".into(),
                values: Some(strings(&[value])),
            }]),
            match_fields: None,
        };
        let required = NodeSelector { node_selector_terms: labels.iter().map(term).collect() };
        let nodes = NodeAffinity {
            required_during_scheduling_ignored_during_execution: Some(required),
            ..NodeAffinity::default()
        };
        self.spec.affinity = Some(Affinity { node_affinity: Some(nodes), ..Affinity::default() });
    }

    pub(crate) fn into_daemon_set(self) -> Result<DaemonSet, FieldError> {
        let (metadata, selector, template) = self.finish()?;
        let update_strategy =
            Some(DaemonSetUpdateStrategy { type_: Some("OnDelete".into()), rolling_update: None });
        let spec = DaemonSetSpec { selector, template, update_strategy, ..DaemonSetSpec::default() };
        // Whether `spec` is optional depends on the version of Kubernetes.
        Ok(DaemonSet { metadata, spec: spec.into(), status: None })
    }

    pub(crate) fn into_deployment(self) -> Result<Deployment, FieldError> {
        let (metadata, selector, template) = self.finish()?;
        let spec = DeploymentSpec { selector, template, replicas: Some(1), ..DeploymentSpec::default() };
        Ok(Deployment { metadata, spec: spec.into(), status: None })
    }

    fn finish(mut self) -> Result<(ObjectMeta, LabelSelector, PodTemplateSpec), FieldError> {
        let given = &self.context.shared.daemon_sets;
        let mut users_labels = labels("spec.daemonsets.labels", &given.labels)?;
        users_labels.retain(|key, _| !is_reserved_label(key));
        let mut users_annotations = annotations("spec.daemonsets.annotations", &given.annotations)?;
        users_annotations.retain(|key, _| !key.starts_with(OWN_PREFIX));
        self.apply_shared_settings()?;

        let mut pod_labels = users_labels;
        pod_labels.extend(self.labels.clone().into_iter().chain(self.selector.clone()));
        let mut pod_annotations = users_annotations.clone();
        pod_annotations.append(&mut self.annotations);
        pod_annotations.insert(keys::WORKLOAD_FINGERPRINT.into(), fingerprint(&self.settings));
        if let Some(profiles) = &self.profiles {
            // The pod mounts the ConfigMap by name, and is told the default once.
            self.settings.entry("config").and_modify(|config| *config = json!([config[0], config[1]]));
            let annotation = crate::profiles::annotation(&fingerprint(&self.settings), profiles);
            pod_annotations.insert(keys::PROFILES.into(), annotation);
        }

        let mut metadata = labelled(self.context.meta(&self.name), pod_labels.clone());
        metadata.annotations = (!users_annotations.is_empty()).then_some(users_annotations);
        let pod_metadata = ObjectMeta {
            labels: Some(pod_labels),
            annotations: Some(pod_annotations),
            ..ObjectMeta::default()
        };
        let selector = LabelSelector { match_labels: Some(self.selector.clone()), match_expressions: None };
        Ok((
            metadata,
            selector,
            PodTemplateSpec { metadata: Some(pod_metadata), spec: Some(self.into_spec()) },
        ))
    }

    fn apply_shared_settings(&mut self) -> Result<(), FieldError> {
        let given = &self.context.shared.daemon_sets;
        let priority = Some(text(&given.priority_class_name))
            .filter(|it| !it.is_empty())
            .unwrap_or("system-node-critical");
        if !syntax::is_object_name(priority) {
            let problem =
                format!("{priority:?} is not a PriorityClass's name; write one such as system-node-critical");
            return Err(FieldError::new("spec.daemonsets.priorityClassName", problem));
        }
        self.spec.priority_class_name = Some(priority.into());

        let users = given.tolerations.clone().and_then(non_empty);
        let tolerations = users.unwrap_or_else(|| vec![toleration("nvidia.com/gpu", Some("NoSchedule"))]);
        let built_in = self.spec.tolerations.take().unwrap_or_default();
        self.spec.tolerations =
            Some(without_repeats(built_in.into_iter().chain(tolerations.into_iter().map(as_stored))));

        let mut security = given.pod_security_context.clone().unwrap_or_default();
        security.sysctls = security.sysctls.and_then(non_empty);
        security.supplemental_groups = security.supplemental_groups.and_then(non_empty);
        self.spec.security_context = (security != PodSecurityContext::default()).then_some(security);
        self.depends_on("podSecurityContext", self.spec.security_context.clone());
        Ok(())
    }

    fn into_spec(self) -> PodSpec {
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

/// Whether selectors or the operator depend on this label, so that `daemonsets.labels` cannot set it.
pub(crate) fn is_reserved_label(key: &str) -> bool {
    [keys::APP, PART_OF].contains(&key) || key.starts_with(OWN_PREFIX)
}

pub(crate) fn toleration(key: &str, effect: Option<&str>) -> Toleration {
    Toleration {
        key: Some(key.into()),
        operator: Some("Exists".into()),
        effect: effect.map(Into::into),
        ..Toleration::default()
    }
}

/// The API server drops empty strings.
fn as_stored(mut toleration: Toleration) -> Toleration {
    for field in
        [&mut toleration.key, &mut toleration.operator, &mut toleration.value, &mut toleration.effect]
    {
        field.take_if(|text| text.is_empty());
    }
    toleration
}

fn without_repeats<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
