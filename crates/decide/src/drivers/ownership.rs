//! Which resource a DaemonSet belongs to, and the metadata that says so.

use gpu_driver_api::keys;
use gpu_driver_model::pod_spec;
use gpu_driver_render::{Kind, Record};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use super::driver::Driver;
use super::index::{DriverIndex, PerDriver};
use super::memory::{Memory, annotation};
use crate::store::{ResourceId, ResourceKind, Store, anchored_resource, resource_behind};

/// NVIDIA's operator puts this annotation on what it writes.
const WRITTEN_BY_NVIDIA: &str = "nvidia.com/last-applied-hash";

pub(super) fn owners(daemon_set: &DaemonSet) -> &[OwnerReference] {
    daemon_set.metadata.owner_references.as_deref().unwrap_or_default()
}

fn controller(daemon_set: &DaemonSet) -> Option<&OwnerReference> {
    owners(daemon_set).iter().find(|owner| owner.controller == Some(true))
}

fn resource_meta<'a>(id: &ResourceId, store: &'a Store) -> Option<&'a ObjectMeta> {
    match id.kind {
        ResourceKind::ClusterPolicy => store.policies.get(&id.name).map(|policy| policy.meta()),
        _ => store.nvidia_drivers.get(&id.name).map(|driver| driver.meta()),
    }
}

fn is_deleting(driver: &Driver, store: &Store) -> bool {
    resource_meta(&driver.id, store).is_some_and(|meta| meta.deletion_timestamp.is_some())
}

/// The driver that a DaemonSet belongs to: the one whose resource or anchor owns it, or else the successor of
/// the resource that did. A resource that is deleted with `--cascade=orphan` has none.
pub(super) fn owner(live: &DaemonSet, drivers: &PerDriver<Driver>, store: &Store) -> Option<DriverIndex> {
    // A ClusterPolicy owns the DaemonSets of two drivers, which are told apart by name.
    let name = live.metadata.name.as_deref().unwrap_or_default();
    let is_vgpu_manager = name.starts_with(keys::POLICY_VGPU_MANAGER_APP);
    let fits = |driver: &Driver| {
        !driver.kind.is_policy() || (driver.kind == Kind::PolicyVgpuManager) == is_vgpu_manager
    };

    let uid =
        controller(live).map(|owner| &*owner.uid).or_else(|| owners(live).iter().find_map(anchored_resource));
    if let Some(index) = drivers.position(|driver| Some(&*driver.uid) == uid && fits(driver)) {
        let driver = &drivers[index];
        return (!(is_deleting(driver, store) && store.leaves_orphans(&driver.uid))).then_some(index);
    }

    let former = former_resource(live)?;
    let may_adopt = |driver: &Driver| {
        driver.id.kind == former.kind
            && fits(driver)
            && !is_deleting(driver, store)
            && driver.kind.is_vgpu_host() == (is_vgpu_manager || runs_vgpu_host(live))
    };
    // Only one ClusterPolicy is in force, and its DaemonSets have the same names whatever its own is.
    let succeeds = |driver: &Driver| {
        if driver.kind.is_policy() { !driver.is_retired() } else { driver.id.name == former.name }
    };
    let namesake = drivers.position(|driver| may_adopt(driver) && driver.id == former);
    namesake.or_else(|| drivers.position(|driver| may_adopt(driver) && succeeds(driver)))
}

/// Goes by name, so it also holds for a resource that has come back from a backup and has yet to adopt it.
pub(super) fn was_written_for(live: &DaemonSet, id: &ResourceId) -> bool {
    former_resource(live).is_some_and(|former| {
        former.kind == id.kind && (id.kind == ResourceKind::ClusterPolicy || former.name == id.name)
    })
}

fn runs_vgpu_host(live: &DaemonSet) -> bool {
    let labels = live.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref()?.labels.as_ref());
    labels.and_then(|labels| labels.get(keys::COMPONENT)).is_some_and(|it| it == keys::HOST_MANAGER_COMPONENT)
}

/// The resource that a DaemonSet was written for. Backup tools drop owner references, or keep stale ones.
/// `None` if neither this operator nor NVIDIA's wrote it, or something else controls it.
fn former_resource(live: &DaemonSet) -> Option<ResourceId> {
    let driver = |name: &str| ResourceId { kind: ResourceKind::NvidiaDriver, name: name.into() };
    let policy = |name: &str| ResourceId { kind: ResourceKind::ClusterPolicy, name: name.into() };
    if let Some(owner) = controller(live) {
        return match owner.kind.as_str() {
            _ if !owner.api_version.starts_with("nvidia.com/") => None,
            "NVIDIADriver" => Some(driver(&owner.name)),
            "ClusterPolicy" => Some(policy(&owner.name)),
            _ => None,
        };
    }
    if let Some(resource) = annotation(live, keys::DAEMON_SET_RESOURCE) {
        return Some(resource.strip_prefix("clusterpolicy/").map_or_else(|| driver(resource), policy));
    }
    if Record::read(live).is_none() && annotation(live, WRITTEN_BY_NVIDIA).is_none() {
        return None;
    }
    let name = live.metadata.name.as_deref()?;
    let is_of_policy =
        [keys::POLICY_DRIVER_APP, keys::POLICY_VGPU_MANAGER_APP].iter().any(|app| name.starts_with(app));
    if is_of_policy { Some(policy("")) } else { selected_owner(live).map(driver) }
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

/// What a driver's DaemonSet carries besides its bundle. Writing it changes no pod, so no node waits for it.
#[derive(Clone, Debug)]
pub(super) struct Marks {
    owners: Vec<OwnerReference>,
    resource: String,
    memory: Option<String>,
}

impl Marks {
    /// The marks for a DaemonSet that is `live`, or has yet to be created, and is to be `rendered` from the
    /// driver's description. `None` if the resource is being deleted: the garbage collector then has the say.
    pub(super) fn new(
        driver: &Driver,
        live: Option<&DaemonSet>,
        rendered: Option<&DaemonSet>,
        store: &Store,
    ) -> Option<Self> {
        if is_deleting(driver, store) {
            return None;
        }
        Some(Self {
            owners: wanted_owners(driver, live.map(owners).unwrap_or_default(), store),
            resource: driver.id.to_string(),
            memory: Memory::to_keep(driver, live, rendered, store),
        })
    }

    pub(super) fn are_on(&self, live: &DaemonSet) -> bool {
        owners(live) == self.owners
            && annotation(live, keys::DAEMON_SET_RESOURCE) == Some(&self.resource)
            && annotation(live, keys::DAEMON_SET_MEMORY) == self.memory.as_deref()
    }

    pub(super) fn put_on(&self, daemon_set: &mut DaemonSet) {
        daemon_set.metadata.owner_references = Some(self.owners.clone());
        let annotations = daemon_set.metadata.annotations.get_or_insert_default();
        annotations.insert(keys::DAEMON_SET_RESOURCE.into(), self.resource.clone());
        annotations.remove(keys::DAEMON_SET_MEMORY);
        annotations.extend(self.memory.clone().map(|memory| (keys::DAEMON_SET_MEMORY.into(), memory)));
    }
}

/// The resource, then its anchor, then any owner that someone else has added.
fn wanted_owners(driver: &Driver, present: &[OwnerReference], store: &Store) -> Vec<OwnerReference> {
    let has_resource = present.iter().any(|owner| owner.uid == driver.uid);
    if !has_resource && present.iter().any(|owner| resource_behind(owner) == driver.uid) {
        // The garbage collector has stripped the resource, whose deletion our watch has yet to show.
        return present.to_vec();
    }
    let api = driver.id.kind.api();
    let resource = OwnerReference {
        api_version: api.api_version,
        kind: api.kind,
        name: driver.id.name.clone(),
        uid: driver.uid.clone(),
        controller: Some(true),
        block_owner_deletion: Some(true),
    };
    let is_others = |owner: &&OwnerReference| {
        owner.controller != Some(true) && owner.uid != driver.uid && anchored_resource(owner).is_none()
    };
    let others = present.iter().filter(is_others).cloned();
    [resource].into_iter().chain(store.anchor_reference(&driver.uid)).chain(others).collect()
}
