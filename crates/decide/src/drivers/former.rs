//! The resource that a driver's DaemonSet was written for, whether or not that still exists.

use gpu_driver_api::keys;
use gpu_driver_model::pod_spec;
use k8s_openapi::api::apps::v1::DaemonSet;

use crate::objects::ownership::{MadeFor, made_for};
use crate::store::{ResourceId, ResourceKind};

/// Goes by name, so it also holds for a resource that has come back from a backup and has yet to adopt it.
pub(super) fn was_written_for(live: &DaemonSet, id: &ResourceId) -> bool {
    former_resource(live).is_some_and(|former| {
        former.kind == id.kind && (id.kind == ResourceKind::ClusterPolicy || former.name == id.name)
    })
}

/// Where its metadata does not say, its name or its selector does.
pub(super) fn former_resource(live: &DaemonSet) -> Option<ResourceId> {
    let name = live.metadata.name.as_deref()?;
    let is_of_policy =
        [keys::POLICY_DRIVER_APP, keys::POLICY_VGPU_MANAGER_APP].iter().any(|app| name.starts_with(app));
    let (kind, name) = match made_for(&live.metadata) {
        MadeFor::Resource(id) => return Some(id),
        MadeFor::SomethingElse => return None,
        MadeFor::SomeResource if is_of_policy => (ResourceKind::ClusterPolicy, ""),
        MadeFor::SomeResource => (ResourceKind::NvidiaDriver, selected_owner(live)?),
    };
    Some(ResourceId { kind, name: name.into() })
}

/// The value of the owner label that a DaemonSet selects on. During a takeover that is in its affinity.
fn selected_owner(live: &DaemonSet) -> Option<&str> {
    let spec = pod_spec(live)?;
    if let Some(name) = spec.node_selector.as_ref().and_then(|selector| selector.get(keys::OWNER)) {
        return Some(name);
    }
    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    let terms = &affinity.required_during_scheduling_ignored_during_execution.as_ref()?.node_selector_terms;
    let mut requirements = terms.iter().flat_map(|term| term.match_expressions.iter().flatten());
    let on_owner = requirements.find(|it| it.key == keys::OWNER && it.operator == "In")?;
    on_owner.values.as_ref()?.first().map(String::as_str)
}
