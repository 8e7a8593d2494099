//! The two empty ClusterRoles by which a resource's objects outlast its deletion.
//!
//! Garbage collection spares an object that has a living owner, so a resource's *anchor* is the second owner
//! of its DaemonSets and companions. A foreground deletion and an orphaning one then both just strip the
//! resource from those. Its *witness* tells the two apart, however much later: the resource is its only
//! owner, so the first deletes it and the second leaves it with no owner.

use gpu_driver_api::keys;
use gpu_driver_render::CompanionKind;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use super::{Object, Resource, Store};

/// The finalizer by which Kubernetes has an object's dependents stay when it goes.
pub(crate) const ORPHAN_FINALIZER: &str = "orphan";
const ANCHOR_PREFIX: &str = "nvidia-driver-anchor-";

pub(crate) fn anchor_name(resource_uid: &str) -> String {
    format!("{ANCHOR_PREFIX}{resource_uid}")
}

pub(crate) fn witness_name(resource_uid: &str) -> String {
    format!("nvidia-driver-witness-{resource_uid}")
}

/// The UID of the resource that an owner is, or is the anchor of.
pub(crate) fn resource_behind(owner: &OwnerReference) -> &str {
    anchored_resource(owner).unwrap_or(&owner.uid)
}

/// If an owner is an anchor, the UID of its resource.
pub(crate) fn anchored_resource(owner: &OwnerReference) -> Option<&str> {
    owner.name.strip_prefix(ANCHOR_PREFIX).filter(|_| owner.kind == "ClusterRole")
}

impl Store {
    /// The metadata of every NVIDIADriver, ClusterPolicy and GPUCluster.
    pub(crate) fn resources(&self) -> impl Iterator<Item = &ObjectMeta> {
        let drivers = self.nvidia_drivers.values().map(Resource::meta);
        let policies = self.policies.values().map(Resource::meta);
        drivers.chain(policies).chain(self.gpu_clusters.values().map(Resource::meta))
    }

    pub(crate) fn anchor(&self, resource_uid: &str) -> Option<&Object> {
        self.companion(CompanionKind::ClusterRole, &anchor_name(resource_uid))
    }

    pub(crate) fn witness(&self, resource_uid: &str) -> Option<&Object> {
        self.companion(CompanionKind::ClusterRole, &witness_name(resource_uid))
    }

    /// The UIDs of the resources, also of former ones, that have a ClusterRole with this label.
    pub(crate) fn resources_with(&self, label: &'static str) -> impl Iterator<Item = &str> {
        let roles = self.companions.get(&CompanionKind::ClusterRole).into_iter().flat_map(|all| all.values());
        roles.filter_map(move |role| role.json()["metadata"]["labels"][label].as_str())
    }

    /// The reference that makes a resource's anchor an owner. `None` while it has none that is to stay.
    pub(crate) fn anchor_reference(&self, resource_uid: &str) -> Option<OwnerReference> {
        let anchor = self.anchor(resource_uid).filter(|anchor| !anchor.is_deleting())?;
        let uid = Some(anchor.text("/metadata/uid")).filter(|uid| !uid.is_empty())?;
        Some(OwnerReference {
            api_version: "rbac.authorization.k8s.io/v1".into(),
            kind: "ClusterRole".into(),
            name: anchor_name(resource_uid),
            uid: uid.into(),
            ..OwnerReference::default()
        })
    }

    /// Whether a resource that is being deleted, or is gone, was told to leave its objects running.
    pub(crate) fn leaves_orphans(&self, resource_uid: &str) -> bool {
        self.seen_orphaning.contains(resource_uid)
            || self.witness(resource_uid).is_some_and(|witness| witness.owners().is_empty())
            || self.anchor(resource_uid).is_some_and(|anchor| anchor.has_finalizer(ORPHAN_FINALIZER))
    }

    /// A resource has the finalizer `orphan` only for a moment, and the watch of its witness may be behind.
    pub(super) fn note_orphaning(&mut self) {
        let is_orphaning = |meta: &&ObjectMeta| {
            let has_finalizer = meta.finalizers.iter().flatten().any(|name| name == ORPHAN_FINALIZER);
            let was_seen = meta.uid.as_ref().is_some_and(|uid| self.seen_orphaning.contains(uid));
            meta.deletion_timestamp.is_some() && (has_finalizer || was_seen)
        };
        self.seen_orphaning =
            self.resources().filter(is_orphaning).filter_map(|meta| meta.uid.clone()).collect();
    }
}

/// Whether a resource has the operator's finalizer, without which nothing would remove its anchor in time.
pub(crate) fn has_finalizer(meta: &ObjectMeta) -> bool {
    meta.finalizers.iter().flatten().any(|name| name == keys::FINALIZER)
}
