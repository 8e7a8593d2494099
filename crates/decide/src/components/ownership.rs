//! Telling a resource's own objects from those that someone else has given the same name.

use gpu_driver_api::keys;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;

use crate::store::{Object, ResourceId, resource_behind};

/// NVIDIA's operator puts this annotation on what it writes.
const WRITTEN_BY_NVIDIA: &str = "nvidia.com/last-applied-hash";

pub(super) fn metadata(object: &Object) -> ObjectMeta {
    ObjectMeta::deserialize(&object.json()["metadata"]).unwrap_or_default()
}

fn owners(object: &ObjectMeta) -> &[OwnerReference] {
    object.owner_references.as_deref().unwrap_or_default()
}

/// Whether the resource with this UID, or its anchor, is an owner of the object.
pub(super) fn is_owned_by(object: &ObjectMeta, uid: &str) -> bool {
    owners(object).iter().any(|owner| resource_behind(owner) == uid)
}

/// Whether this operator or NVIDIA's wrote the object for a resource of this kind. A backup tool may have
/// dropped its owner references, or kept stale ones.
pub(super) fn may_adopt(object: &ObjectMeta, resource: &ResourceId) -> bool {
    match owners(object).iter().find(|owner| owner.controller == Some(true)) {
        Some(owner) => owner.api_version.starts_with("nvidia.com/") && owner.kind == resource.kind.api().kind,
        None => {
            label(object, keys::MANAGED.0).is_some()
                || object.annotations.as_ref().is_some_and(|all| all.contains_key(WRITTEN_BY_NVIDIA))
        }
    }
}

pub(super) fn label<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    object.labels.as_ref()?.get(key).map(String::as_str)
}

pub(super) fn annotation<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    object.annotations.as_ref()?.get(key).map(String::as_str)
}
