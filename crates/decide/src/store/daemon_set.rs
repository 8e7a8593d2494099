//! The DaemonSets in the operator's namespace, and their earlier templates.

use gpu_driver_api::{components, keys};
use gpu_driver_model::{Named, Scheduling};
use gpu_driver_placement::{Revision, is_observed};
use gpu_driver_render::{Currency, trial};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde::Deserialize;

/// A DaemonSet in the operator's namespace, without its managed fields. During a trial it has the new template.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "DaemonSet")]
pub struct WatchedDaemonSet(pub Box<DaemonSet>);

impl From<DaemonSet> for WatchedDaemonSet {
    fn from(mut daemon_set: DaemonSet) -> Self {
        daemon_set.metadata.managed_fields = None;
        Self(Box::new(trial::as_meant(daemon_set)))
    }
}

impl WatchedDaemonSet {
    /// Whether its pods are labelled as driver pods.
    pub fn runs_driver(&self) -> bool {
        let label = |key| {
            let template = &self.0.spec.as_ref()?.template;
            template.metadata.as_ref()?.labels.as_ref()?.get(key).map(String::as_str)
        };
        matches!(label(keys::COMPONENT), Some(keys::DRIVER_COMPONENT | keys::HOST_MANAGER_COMPONENT))
            || label(keys::APP) == Some(keys::POLICY_VGPU_MANAGER_APP)
    }

    /// Whether it is no driver's, and has a name that a component may want. It may be anyone's.
    pub(super) fn runs_component(&self) -> bool {
        let name = self.key().1;
        let is_in_table = components::ALL.iter().any(|component| component.daemon_set == Some(name));
        (is_in_table || name.starts_with("nvidia-")) && !self.runs_driver()
    }

    /// Where its pods go.
    pub fn scheduling(&self) -> Scheduling {
        Scheduling::from(&*self.0)
    }

    /// Whether two copies differ only in the counts in their status.
    pub(super) fn same_intent(&self, other: &Self) -> bool {
        let (one, two) = (&self.0.metadata, &other.0.metadata);
        one.uid == two.uid
            && one.generation == two.generation
            && one.deletion_timestamp == two.deletion_timestamp
            && one.labels == two.labels
            && one.annotations == two.annotations
            && one.owner_references == two.owner_references
            && is_observed(&self.0) == is_observed(&other.0)
    }
}

impl Named for WatchedDaemonSet {
    fn key(&self) -> (&str, &str) {
        ("", self.0.metadata.name.as_deref().unwrap_or_default())
    }

    fn resource_version(&self) -> &str {
        self.0.metadata.resource_version.as_deref().unwrap_or_default()
    }
}

/// Whether NVIDIA's operator or an earlier release wrote this template of a driver pod. Others need not be
/// kept, because their pods carry their fingerprints.
pub(super) fn is_inherited(revision: &Revision) -> bool {
    let mut init_containers =
        revision.template.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    Currency::needs(revision) && init_containers.any(|container| container.name == keys::MANAGER_CONTAINER)
}
