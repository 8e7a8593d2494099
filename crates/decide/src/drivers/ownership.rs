//! Which of the drivers a DaemonSet belongs to, and the metadata that says so.

use gpu_driver_api::keys;
use gpu_driver_render::Kind;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use super::driver::Driver;
use super::former::former_resource;
use super::index::{DriverIndex, PerDriver};
use super::memory::{Memory, annotation};
use crate::objects::ownership::{controller, owners, wanted_owners};
use crate::store::{ResourceId, ResourceKind, Store, anchored_resource};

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

    let uid = controller(&live.metadata)
        .map(|owner| &*owner.uid)
        .or_else(|| owners(&live.metadata).iter().find_map(anchored_resource));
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

fn runs_vgpu_host(live: &DaemonSet) -> bool {
    let labels = live.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref()?.labels.as_ref());
    labels.and_then(|labels| labels.get(keys::COMPONENT)).is_some_and(|it| it == keys::HOST_MANAGER_COMPONENT)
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
            owners: wanted_owners(&driver.id, &driver.uid, live.map(|live| &live.metadata), store),
            resource: driver.id.to_string(),
            memory: memory(driver, live, rendered, store),
        })
    }

    pub(super) fn are_on(&self, live: &DaemonSet) -> bool {
        owners(&live.metadata) == self.owners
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

fn memory(
    driver: &Driver,
    live: Option<&DaemonSet>,
    rendered: Option<&DaemonSet>,
    store: &Store,
) -> Option<String> {
    if driver.kind == Kind::PolicyVgpuManager {
        return None;
    }
    let rendered = rendered.and_then(|rendered| Some((rendered, driver.in_force()?)));
    Memory::latest(&driver.id, store).next(
        driver.release().stored,
        driver.delegated_policy.clone(),
        live,
        rendered,
        store,
    )
}
