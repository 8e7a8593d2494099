//! The API server's part in what people write: the three resources, ConfigMaps and Secrets.

use gpu_driver_api::Status;
use gpu_driver_decide::{Input, Resource, ResourceId, ResourceKind, Update};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, from_value, json};

use crate::state::{Sim, version_after};

impl Sim {
    /// Stores an object of a manifest as a new generation, and names it if it is one of the three resources. Kinds
    /// other than those, ConfigMap and Secret are ignored.
    pub fn submit(&mut self, object: &Value, now: Timestamp) -> serde_json::Result<Option<ResourceId>> {
        let (kind, name) = (object["kind"].as_str().unwrap_or_default(), object["metadata"]["name"].as_str());
        let Some(name) = name else { return Ok(None) };
        if kind == "Node" {
            let given: gpu_driver_model::Node = from_value(object.clone())?;
            self.edit_node(name, |node| (node.labels, node.annotations) = (given.labels, given.annotations));
            return Ok(None);
        }
        let resource = ResourceKind::ALL.iter().find(|known| {
            let api = known.api();
            api.kind == kind && object["apiVersion"] == api.api_version
        });
        let id = resource.map(|kind| ResourceId { kind: *kind, name: name.into() });
        let (known, status) = id.as_ref().and_then(|id| self.resource(id)).unwrap_or_default();
        let mut object = object.clone();
        // Only the spec comes from the manifest. Status and identity stay, so that they agree with the nodes.
        object["status"] = json!(status);
        let meta = &mut object["metadata"];
        if id.is_some() {
            let given = meta["uid"].as_str().map(Into::into);
            meta["uid"] = json!(known.uid.or(given).unwrap_or(format!("planned-{kind}-{name}")));
            meta["resourceVersion"] = json!(version_after(&known.resource_version.unwrap_or_default()));
            meta["generation"] = json!(known.generation.unwrap_or(0).saturating_add(1));
            meta["creationTimestamp"] = json!(known.creation_timestamp.map_or(now, |time| time.0));
        }
        self.apply(match (resource, kind) {
            (Some(ResourceKind::NvidiaDriver), _) => Input::Drivers(Update::Applied(from_value(object)?)),
            (Some(ResourceKind::ClusterPolicy), _) => Input::Policies(Update::Applied(from_value(object)?)),
            (Some(_), _) => Input::GpuClusters(Update::Applied(from_value(object)?)),
            (None, "ConfigMap") => Input::ConfigMaps(Update::Applied(from_value(object)?)),
            (None, "Secret") => Input::Secrets(Update::Applied(from_value(object)?)),
            _ => return Ok(None),
        });
        Ok(id)
    }

    /// Changes the metadata or the status of a resource. One that is being deleted goes with its last finalizer.
    pub fn edit_resource(
        &mut self,
        id: &ResourceId,
        edit: impl FnOnce(&mut ObjectMeta, &mut Option<Status>),
    ) {
        let all = &self.objects;
        let input = match id.kind {
            ResourceKind::NvidiaDriver => edited(all.drivers.get(&id.name), edit).map(Input::Drivers),
            ResourceKind::ClusterPolicy => edited(all.policies.get(&id.name), edit).map(Input::Policies),
            _ => edited(all.gpu_clusters.get(&id.name), edit).map(Input::GpuClusters),
        };
        if let Some(input) = input {
            self.apply(input);
        }
    }

    fn resource(&self, id: &ResourceId) -> Option<(ObjectMeta, Option<Status>)> {
        match id.kind {
            ResourceKind::NvidiaDriver => self.objects.drivers.get(&id.name).map(without_spec),
            ResourceKind::ClusterPolicy => self.objects.policies.get(&id.name).map(without_spec),
            _ => self.objects.gpu_clusters.get(&id.name).map(without_spec),
        }
    }
}

fn without_spec<T: kube::Resource>(resource: &Resource<T>) -> (ObjectMeta, Option<Status>) {
    (resource.object.meta().clone(), resource.status.clone())
}

fn edited<T: kube::Resource + Clone>(
    resource: Option<&Resource<T>>,
    edit: impl FnOnce(&mut ObjectMeta, &mut Option<Status>),
) -> Option<Update<Resource<T>>> {
    let mut resource = resource?.clone();
    edit(resource.object.meta_mut(), &mut resource.status);
    let meta = resource.object.meta_mut();
    meta.resource_version = Some(version_after(meta.resource_version.as_deref().unwrap_or_default()));
    let gone = meta.deletion_timestamp.is_some() && meta.finalizers.as_ref().is_none_or(Vec::is_empty);
    Some(if gone { Update::Deleted(resource) } else { Update::Applied(resource) })
}
