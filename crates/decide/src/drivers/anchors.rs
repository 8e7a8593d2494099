//! When a resource's anchor and witness are made, and when and how they go. `store/anchor.rs` says what they are.

use std::collections::BTreeSet;

use gpu_driver_api::keys;
use gpu_driver_model::{Claims, DriverUsers, Node, Pod};
use gpu_driver_render::{Companion, CompanionKind};
use gpu_driver_upgrade::Wait;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::rbac::v1::ClusterRole;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};

use super::facts::Facts;
use crate::decision::{Decision, Target, Write};
use crate::objects;
use crate::objects::ownership::is_owned_by;
use crate::store::{
    ORPHAN_FINALIZER, Object, ResourceId, ResourceKind, Store, anchor_name, has_finalizer, resource_behind,
    witness_name,
};

/// Adds the writes for all anchors and witnesses to `decision`. Returns whether some anchor is not yet as it will stay.
pub(super) fn write(facts: Facts, decision: &mut Decision) -> bool {
    let (store, writes) = (facts.store, &mut decision.writes);
    let before = writes.len();
    let mut existing = BTreeSet::new();
    for resource in store.resources() {
        let Some(uid) = resource.uid.as_deref() else { continue };
        let is_deleting = resource.deletion_timestamp.is_some();
        existing.insert(uid);
        match resource_to_anchor(facts, uid) {
            _ if is_deleting && store.leaves_orphans(uid) => writes.extend(let_go(store, uid)),
            None => writes.extend(store.anchor(uid).and_then(delete)),
            Some(id) if has_finalizer(resource) && !is_deleting => writes.extend(create(store, id, uid)),
            Some(_) => {}
        }
    }

    let has_vanished = |uid: &&str| !existing.contains(uid);
    for uid in store.resources_with(keys::ANCHOR).filter(has_vanished) {
        if store.leaves_orphans(uid) {
            writes.extend(let_go(store, uid));
        } else if !holds_daemon_set_in_use(facts, uid) && !holds_companion_in_use(facts, uid) {
            writes.extend(store.anchor(uid).and_then(delete));
        }
    }
    // Garbage collection takes a witness that still has its owner.
    for uid in store.resources_with(keys::WITNESS).filter(has_vanished) {
        let is_spent = |witness: &&Object| witness.owners().is_empty() && store.anchor(uid).is_none();
        writes.extend(store.witness(uid).filter(is_spent).and_then(delete));
    }
    writes.len() > before || store.resources_with(keys::ANCHOR).any(|uid| has_vanished(&uid))
}

/// Whether a resource that is being deleted must stay until its anchor has gone, or its orphans are free of it.
pub(crate) fn delays_deletion(store: &Store, uid: &str) -> bool {
    store.anchor(uid).is_some() || (store.leaves_orphans(uid) && held_by(store, uid).next().is_some())
}

/// Why the API server does not take the writes to a resource's anchor or witness.
pub(crate) fn refusal(facts: Facts, uid: &str) -> Option<Wait> {
    let targets =
        [anchor_name(uid), witness_name(uid)].map(|it| Target::Companion(CompanionKind::ClusterRole, it));
    targets.iter().find_map(|target| facts.feedback.refusal(target))
}

/// The resource with this UID, if it has DaemonSets that must outlast the start of its deletion: a driver's,
/// or a GPUCluster's, whose plugin pods with claims need in order to end.
fn resource_to_anchor(facts: Facts, uid: &str) -> Option<ResourceId> {
    let mut drivers = facts.catalog.drivers.iter().zip(&facts.catalog.daemon_sets_by_driver);
    if let Some((driver, _)) = drivers.find(|(driver, its_own)| driver.uid == uid && !its_own.is_empty()) {
        return Some(driver.id.clone());
    }
    let (name, _) = facts.store.gpu_clusters.iter().find(|(_, it)| it.meta().uid.as_deref() == Some(uid))?;
    held_by(facts.store, uid)
        .next()
        .map(|_| ResourceId { kind: ResourceKind::GpuCluster, name: name.clone() })
}

/// The DaemonSets that a resource or its anchor owns.
fn held_by<'a>(store: &'a Store, uid: &'a str) -> impl Iterator<Item = &'a DaemonSet> {
    let all = store.daemon_sets().chain(store.component_daemon_sets());
    all.filter(move |live| is_owned_by(&live.metadata, uid))
}

/// The witness comes first: with an anchor alone, an orphaning deletion would look like a foreground one.
fn create(store: &Store, id: ResourceId, uid: &str) -> Option<Write> {
    if store.witness(uid).is_none() {
        let api = id.kind.api();
        let resource = OwnerReference {
            api_version: api.api_version,
            kind: api.kind,
            name: id.name,
            uid: uid.into(),
            ..OwnerReference::default()
        };
        let witness = metadata(witness_name(uid), keys::WITNESS, uid);
        return Some(apply(ObjectMeta { owner_references: Some(vec![resource]), ..witness }));
    }
    store.anchor(uid).is_none().then(|| apply(metadata(anchor_name(uid), keys::ANCHOR, uid)))
}

/// Removes an anchor so that all it owns stays. The DaemonSets are freed first, and the garbage collector
/// frees the companions, as the finalizer tells it to.
fn let_go(store: &Store, uid: &str) -> Vec<Write> {
    let free = |live: &DaemonSet| {
        let mut freed = objects::writable_copy(live);
        freed.metadata.owner_references.get_or_insert_default().retain(|owner| resource_behind(owner) != uid);
        Write::PutDaemonSet(freed)
    };
    let freeing: Vec<_> = held_by(store, uid).map(free).collect();
    match store.anchor(uid).filter(|_| freeing.is_empty()) {
        None => freeing,
        Some(anchor) if anchor.has_finalizer(ORPHAN_FINALIZER) || anchor.is_deleting() => {
            delete(anchor).into_iter().collect()
        }
        Some(_) => {
            let anchor = metadata(anchor_name(uid), keys::ANCHOR, uid);
            vec![apply(ObjectMeta { finalizers: Some(vec![ORPHAN_FINALIZER.into()]), ..anchor })]
        }
    }
}

/// A resource whose finalizer was taken off by hand leaves its anchor behind. Its DaemonSets go with that,
/// but not from under a job, and not while a successor is adopting them.
fn holds_daemon_set_in_use(facts: Facts, uid: &str) -> bool {
    let catalog = facts.catalog;
    held_by(facts.store, uid).filter_map(|live| catalog.daemon_set_named(live.metadata.name.as_ref()?)).any(
        |index| {
            let has_its_pod =
                |pods: &[Pod]| pods.iter().any(|pod| catalog.daemon_set_of_pod(pod) == Some(index));
            let mut its_nodes = facts.all_nodes().filter(|assessed| has_its_pod(&assessed.entry.own_pods));
            catalog.daemon_sets[index].driver.is_some()
                || its_nodes.any(|it| has_job(it.node, &it.entry.pods, &facts.store.claims))
        },
    )
}

/// The resource's `podDeletion` went with it, but the node has a copy. Virtual machines count too.
fn has_job(node: &Node, pods: &[Pod], claims: &Claims) -> bool {
    let named = node.annotations.get(keys::DRIVER_USERS);
    let users = named.and_then(|text| DriverUsers::from_annotation(text).ok()).unwrap_or_default();
    let is_vm = |pod: &Pod| pod.requests_nvidia_device && pod.occupies_node() && !users.restarts(pod);
    pods.iter().any(|pod| users.is_gpu_pod(pod, claims) || is_vm(pod))
}

/// Whether the anchor is the last living owner of a companion that an adopted DaemonSet may need.
fn holds_companion_in_use(facts: Facts, uid: &str) -> bool {
    let adopted = || facts.catalog.daemon_sets.iter().filter(|daemon_set| daemon_set.driver.is_some());
    let exists = |uid: &str| facts.catalog.drivers.iter().any(|driver| driver.uid == uid);
    facts.store.companions.iter().any(|(kind, all)| {
        all.iter().any(|(name, live)| {
            let is_in_use = adopted()
                .any(|it| objects::serves_all_drivers(*kind) || it.service_account.as_ref() == Some(name));
            let owners = live.owners();
            let resources = || owners.iter().map(resource_behind);
            is_in_use && resources().any(|owner| owner == uid) && !resources().any(exists)
        })
    })
}

fn metadata(name: String, label: &str, uid: &str) -> ObjectMeta {
    let labels = [keys::MANAGED, (label, uid)].map(|(key, value)| (key.into(), value.into()));
    ObjectMeta { name: Some(name), labels: Some(labels.into()), ..ObjectMeta::default() }
}

fn apply(metadata: ObjectMeta) -> Write {
    let name = metadata.name.clone().unwrap_or_default();
    let role = ClusterRole { metadata, ..ClusterRole::default() };
    Write::ApplyCompanion(Companion::new(CompanionKind::ClusterRole, &name, &role))
}

/// `None` if it is being deleted already.
fn delete(role: &Object) -> Option<Write> {
    let [name, uid] = ["/metadata/name", "/metadata/uid"].map(|field| role.text(field).into());
    (!role.is_deleting()).then_some(Write::DeleteCompanion(CompanionKind::ClusterRole, name, uid))
}
