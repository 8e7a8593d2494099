//! Whose an object is, who may adopt it, and which owners it then gets. The same for drivers and components.

use gpu_driver_api::keys;
use gpu_driver_render::components::PART_LABEL;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;

use crate::store::{Object, ResourceId, ResourceKind, Store, anchored_resource, resource_behind};

/// What an object was made for. A backup tool may have dropped its owner references, or kept stale ones.
pub(crate) enum MadeFor {
    /// A resource of this kind and name, which may have gone or come back since.
    Resource(ResourceId),
    /// This operator or NVIDIA's wrote it, but it does not say for which resource.
    SomeResource,
    /// Neither wrote it, or something else controls it.
    SomethingElse,
}

pub(crate) fn made_for(object: &ObjectMeta) -> MadeFor {
    let resource = |kind, name: &str| MadeFor::Resource(ResourceId { kind, name: name.into() });
    if let Some(owner) = controller(object) {
        let kind = ResourceKind::ALL.iter().find(|kind| kind.api().kind == owner.kind);
        let ours = kind.filter(|_| owner.api_version.starts_with("nvidia.com/"));
        return ours.map_or(MadeFor::SomethingElse, |kind| resource(*kind, &owner.name));
    }
    if let Some(name) = annotation(object, keys::DAEMON_SET_RESOURCE) {
        return match name.strip_prefix("clusterpolicy/") {
            Some(name) => resource(ResourceKind::ClusterPolicy, name),
            None => resource(ResourceKind::NvidiaDriver, name),
        };
    }
    // Of the objects of a component, only DaemonSets have a record.
    let is_marked = [keys::MANAGED.0, PART_LABEL].iter().all(|key| label(object, key).is_some())
        || [keys::DAEMON_SET_RECORD, keys::WRITTEN_BY_NVIDIA]
            .iter()
            .any(|key| annotation(object, key).is_some());
    if is_marked { MadeFor::SomeResource } else { MadeFor::SomethingElse }
}

pub(crate) fn metadata(object: &Object) -> ObjectMeta {
    ObjectMeta::deserialize(&object.json()["metadata"]).unwrap_or_default()
}

pub(crate) fn owners(object: &ObjectMeta) -> &[OwnerReference] {
    object.owner_references.as_deref().unwrap_or_default()
}

pub(crate) fn controller(object: &ObjectMeta) -> Option<&OwnerReference> {
    owners(object).iter().find(|owner| owner.controller == Some(true))
}

/// Whether the resource with this UID, or its anchor, is an owner of the object.
pub(crate) fn is_owned_by(object: &ObjectMeta, uid: &str) -> bool {
    owners(object).iter().any(|owner| resource_behind(owner) == uid)
}

/// Whether this operator or NVIDIA's wrote the object for a resource of this kind.
pub(crate) fn may_adopt(object: &ObjectMeta, resource: &ResourceId) -> bool {
    match made_for(object) {
        MadeFor::Resource(former) => former.kind == resource.kind,
        MadeFor::SomeResource => true,
        MadeFor::SomethingElse => false,
    }
}

/// Whether only a resource's anchor is left among these owners. The garbage collector has then stripped the
/// resource, whose deletion our watch has yet to show, and it must not be put back.
pub(super) fn was_stripped(present: &[OwnerReference], uid: &str) -> bool {
    present.iter().all(|owner| owner.uid != uid)
        && present.iter().any(|owner| anchored_resource(owner) == Some(uid))
}

/// The owners of a DaemonSet: the resource, then its anchor, then any owner that someone else has added.
pub(crate) fn wanted_owners(
    id: &ResourceId,
    uid: &str,
    live: Option<&ObjectMeta>,
    store: &Store,
) -> Vec<OwnerReference> {
    let present = live.map(owners).unwrap_or_default();
    if was_stripped(present, uid) {
        return present.to_vec();
    }
    let api = id.kind.api();
    let resource = OwnerReference {
        api_version: api.api_version,
        kind: api.kind,
        name: id.name.clone(),
        uid: uid.into(),
        controller: Some(true),
        block_owner_deletion: Some(true),
    };
    let is_others = |owner: &&OwnerReference| {
        owner.controller != Some(true) && owner.uid != uid && anchored_resource(owner).is_none()
    };
    let others = present.iter().filter(is_others).cloned();
    [resource].into_iter().chain(store.anchor_reference(uid)).chain(others).collect()
}

pub(crate) fn label<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    object.labels.as_ref()?.get(key).map(String::as_str)
}

pub(crate) fn annotation<'a>(object: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    object.annotations.as_ref()?.get(key).map(String::as_str)
}
