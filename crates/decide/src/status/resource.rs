//! What status needs of a resource, whichever of the three kinds it is.

use gpu_driver_api::Status;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::store::{Fields, Resource, ResourceId, ResourceKind, Store};

pub(super) struct StoredResource<'a> {
    pub(super) id: ResourceId,
    pub(super) meta: &'a ObjectMeta,
    pub(super) status: Option<&'a Status>,
    pub(super) fields: Fields,
}

impl<'a> StoredResource<'a> {
    pub(super) fn nvidia_driver(name: &str, store: &'a Store) -> Option<Self> {
        Some(Self::new(ResourceKind::NvidiaDriver, store.nvidia_drivers.get(name)?, store))
    }

    /// The ClusterPolicies and GPUClusters.
    pub(super) fn of_cluster(store: &'a Store) -> impl Iterator<Item = Self> {
        let policies = store.policies.values().map(|it| Self::new(ResourceKind::ClusterPolicy, it, store));
        policies.chain(store.gpu_clusters.values().map(|it| Self::new(ResourceKind::GpuCluster, it, store)))
    }

    fn new<T: kube::Resource>(kind: ResourceKind, resource: &'a Resource<T>, store: &Store) -> Self {
        let meta = resource.meta();
        let id = ResourceId { kind, name: meta.name.clone().unwrap_or_default() };
        Self { id, meta, status: resource.status.as_ref(), fields: store.fields_of(kind, resource) }
    }

    pub(super) fn is_deleting(&self) -> bool {
        self.meta.deletion_timestamp.is_some()
    }

    pub(super) fn is_policy(&self) -> bool {
        self.id.kind == ResourceKind::ClusterPolicy
    }

    pub(super) fn version(&self) -> String {
        self.meta.resource_version.clone().unwrap_or_default()
    }
}
