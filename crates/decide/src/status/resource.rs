//! What status needs of a resource, whichever of the three kinds it is.

use gpu_driver_api::Status;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::components;
use crate::store::{Resource, ResourceId, ResourceKind, Store};

pub(super) struct StoredResource<'a> {
    pub(super) id: ResourceId,
    pub(super) meta: &'a ObjectMeta,
    pub(super) status: Option<&'a Status>,
    /// Says which of the components that it asks for are not deployed.
    pub(super) not_deployed: Option<String>,
}

impl<'a> StoredResource<'a> {
    pub(super) fn all(store: &'a Store) -> impl Iterator<Item = Self> {
        let drivers = store.nvidia_drivers.values().map(|it| Self::new(ResourceKind::NvidiaDriver, it, None));
        let policies = store.policies.values().map(|it| {
            Self::new(ResourceKind::ClusterPolicy, it, components::not_deployed_for_policy(&it.object))
        });
        let gpu_clusters = store.gpu_clusters.values().map(|it| {
            Self::new(ResourceKind::GpuCluster, it, components::not_deployed_for_gpu_cluster(&it.object))
        });
        drivers.chain(policies).chain(gpu_clusters)
    }

    fn new<T: kube::Resource>(
        kind: ResourceKind,
        resource: &'a Resource<T>,
        not_deployed: Option<String>,
    ) -> Self {
        let meta = resource.meta();
        let id = ResourceId { kind, name: meta.name.clone().unwrap_or_default() };
        Self { id, meta, status: resource.status.as_ref(), not_deployed }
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
