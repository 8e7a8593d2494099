use gpu_driver_api::keys;
use gpu_driver_model::Named;
use k8s_openapi::api::apps::v1::ControllerRevision;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::Deserialize;

/// The label that ties a DaemonSet's pod to a [`Revision`].
pub const REVISION_LABEL: &str = "controller-revision-hash";

/// The fingerprint of what a template's pods run, from the annotation that this operator puts on its
/// templates. `None` for anyone else's template.
pub fn workload_fingerprint(template: &PodTemplateSpec) -> Option<&str> {
    template.metadata.as_ref()?.annotations.as_ref()?.get(keys::WORKLOAD_FINGERPRINT).map(String::as_str)
}

/// A pod template that a DaemonSet has or once had, read from a ControllerRevision.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "ControllerRevision")]
#[non_exhaustive]
pub struct Revision {
    /// The name of the ControllerRevision.
    pub name: String,
    /// The version of this copy.
    pub resource_version: String,
    /// The UID of the DaemonSet.
    pub owner_uid: String,
    /// The value of [`REVISION_LABEL`] on the pods that were made from it.
    pub hash: String,
    /// The template.
    pub template: PodTemplateSpec,
}

impl From<ControllerRevision> for Revision {
    fn from(ControllerRevision { metadata, data, .. }: ControllerRevision) -> Self {
        let owner =
            metadata.owner_references.into_iter().flatten().find(|owner| owner.controller == Some(true));
        Self {
            name: metadata.name.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            owner_uid: owner.map(|owner| owner.uid).unwrap_or_default(),
            hash: metadata.labels.and_then(|mut labels| labels.remove(REVISION_LABEL)).unwrap_or_default(),
            template: data
                .and_then(|data| PodTemplateSpec::deserialize(&data.0["spec"]["template"]).ok())
                .unwrap_or_default(),
        }
    }
}

impl Named for Revision {
    fn key(&self) -> (&str, &str) {
        ("", &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}
