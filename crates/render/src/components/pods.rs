//! What the pods of all components get: their deploy label, the settings under `daemonsets`, and a fingerprint.

use std::collections::BTreeMap;

use gpu_driver_api::{FieldError, keys};
use gpu_driver_model::syntax;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use k8s_openapi::api::core::v1::{PodSecurityContext, Toleration};
use serde_json::Value;

use super::context::Context;
use super::profiles;
use crate::fields::{annotations, labels, priority_class};
use crate::fingerprint;
use crate::lists::{non_empty, without_repeats};
use crate::pod::placement::{gpu_toleration, toleration};
use crate::pod::{PART_OF, Pod};

/// What the operator's own labels and annotations start with.
const OWN_PREFIX: &str = "nvidia.com/gpu-driver.";

impl Context<'_> {
    pub(crate) fn daemon_set(&self, mut pod: Pod) -> Result<DaemonSet, FieldError> {
        let deploy_label = self.identity.deploy_label.map(|label| (label.into(), "true".into()));
        pod.spec.node_selector.get_or_insert_default().extend(deploy_label);
        let of_startup = self.shared.platform.startup_taints.iter().map(|key| toleration(key, None));
        pod.spec.tolerations.get_or_insert_default().extend(of_startup);
        let annotations = self.complete(&mut pod)?;
        Ok(pod.into_daemon_set(&self.meta, annotations))
    }

    pub(crate) fn deployment(&self, mut pod: Pod) -> Result<Deployment, FieldError> {
        let annotations = self.complete(&mut pod)?;
        Ok(pod.into_deployment(&self.meta, annotations))
    }

    /// Returns the user's annotations.
    fn complete(&self, pod: &mut Pod) -> Result<BTreeMap<String, String>, FieldError> {
        let given = &self.shared.daemon_sets;
        let users_labels = labels("spec.daemonsets.labels", &given.labels)?;
        for (key, value) in users_labels.into_iter().filter(|(key, _)| !is_reserved_label(key)) {
            pod.labels.entry(key).or_insert(value);
        }
        let mut users_annotations = annotations("spec.daemonsets.annotations", &given.annotations)?;
        users_annotations.retain(|key, _| !key.starts_with(OWN_PREFIX));
        self.apply_shared_settings(pod)?;

        pod.depends_on("part", self.identity.name);
        pod.annotations.insert(keys::WORKLOAD_FINGERPRINT.into(), fingerprint(&pod.settings));
        if let Some((setting, described)) = &pod.profiles {
            // The other settings are all of them, less the ConfigMap's contents.
            pod.settings.get_mut(setting).and_then(Value::as_array_mut).and_then(Vec::pop);
            pod.annotations
                .insert(keys::PROFILES.into(), profiles::annotation(&fingerprint(&pod.settings), described));
        }
        Ok(users_annotations)
    }

    fn apply_shared_settings(&self, pod: &mut Pod) -> Result<(), FieldError> {
        let given = &self.shared.daemon_sets;
        let priority = priority_class(&given.priority_class_name);
        if !syntax::is_object_name(priority) {
            let problem =
                format!("{priority:?} is not a PriorityClass's name; write one such as system-node-critical");
            return Err(FieldError::new("spec.daemonsets.priorityClassName", problem));
        }
        pod.spec.priority_class_name = Some(priority.into());

        let users = given.tolerations.clone().and_then(non_empty);
        let tolerations = users.unwrap_or_else(|| vec![gpu_toleration()]);
        let built_in = pod.spec.tolerations.take().unwrap_or_default();
        pod.spec.tolerations =
            Some(without_repeats(built_in.into_iter().chain(tolerations.into_iter().map(as_stored))));

        let mut security = given.pod_security_context.clone().unwrap_or_default();
        security.sysctls = security.sysctls.and_then(non_empty);
        security.supplemental_groups = security.supplemental_groups.and_then(non_empty);
        pod.spec.security_context = (security != PodSecurityContext::default()).then_some(security);
        pod.depends_on("podSecurityContext", pod.spec.security_context.clone());
        Ok(())
    }
}

/// Whether selectors or the operator depend on this label, so that `daemonsets.labels` cannot set it.
pub(crate) fn is_reserved_label(key: &str) -> bool {
    [keys::APP, PART_OF].contains(&key) || key.starts_with(OWN_PREFIX)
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
