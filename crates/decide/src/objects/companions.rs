//! Keeping the ServiceAccounts, RBAC objects, policies and ConfigMaps of DaemonSets in place.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::keys;
use gpu_driver_model::pod_spec;
use gpu_driver_render::components::PART_LABEL;
use gpu_driver_render::{Companion, CompanionKind};
use serde_json::{Value, json};

use super::ownership::was_stripped;
use super::subset::is_subset;
use crate::decision::Write;
use crate::store::{Object, Store, resource_behind};

const OWNERS: &str = "/metadata/ownerReferences";

/// A resource whose companions the operator manages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Owner<'a> {
    pub(crate) uid: &'a str,
    /// False while its spec cannot be turned into bundles. It then stays an owner of what it shares.
    pub(crate) is_rendered: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct CompanionWrites {
    pub(crate) writes: Vec<Write>,
    /// The UIDs of the owners that have a companion which does not exist yet.
    pub(crate) incomplete: BTreeSet<String>,
}

/// In the order of writing: each ServiceAccount with the RBAC objects of its name, then the ConfigMaps.
#[derive(Default)]
pub(super) struct WantedCompanions(BTreeMap<(bool, String), Vec<Companion>>);

impl WantedCompanions {
    pub(super) fn add(&mut self, companion: Companion) {
        let key = (companion.kind == CompanionKind::ConfigMap, companion.name.clone());
        let same_name = self.0.entry(key).or_default();
        match same_name.iter_mut().find(|known| known.kind == companion.kind) {
            None => same_name.push(companion),
            Some(known) if is_shared(&companion) => add_owners(known, owners(&companion.body)),
            Some(known) => *known = companion,
        }
    }

    pub(super) fn into_writes(self, managed: &[Owner], store: &Store) -> CompanionWrites {
        let mut result = CompanionWrites { writes: self.removals(managed, store), ..Default::default() };
        for mut companion in self.0.into_values().flatten() {
            let live = store.companion(companion.kind, &companion.name);
            add_anchors(&mut companion, live, store);
            match live {
                Some(live) if is_subset(&companion.body, live.json()) => continue,
                Some(live) => keep_unrendered_owners(&mut companion, live, managed),
                None => result.incomplete.extend(owner_uids(&companion).map(String::from)),
            }
            if !lacks_what_it_binds(&companion, store) {
                result.writes.push(Write::ApplyCompanion(companion));
            }
        }
        result
    }

    /// What drivers share goes by garbage collection with their last owner. Components remove their own objects.
    fn removals(&self, managed: &[Owner], store: &Store) -> Vec<Write> {
        let is_wanted =
            |name: &String| [false, true].iter().any(|&is_map| self.0.contains_key(&(is_map, name.clone())));
        let is_in_use = |name: &String| {
            store
                .daemon_sets()
                .chain(store.component_daemon_sets())
                .filter_map(pod_spec)
                .any(|pod| pod.service_account_name.as_ref() == Some(name))
        };
        let mut writes = Vec::new();
        for (kind, all) in store.companions.iter().filter(|(kind, _)| !serves_all_drivers(**kind)) {
            for (name, live) in all.iter().filter(|(name, _)| !is_wanted(name)) {
                let is_witness = live.label(keys::WITNESS).is_some();
                let is_managed = |uid: &str| managed.iter().any(|owner| owner.uid == uid);
                if !is_witness
                    && live.label(PART_LABEL).is_none()
                    && live.label(keys::MANAGED.0).is_some()
                    && live.owners().iter().map(resource_behind).any(is_managed)
                    && !is_in_use(name)
                {
                    writes.push(Write::DeleteCompanion(
                        *kind,
                        name.clone(),
                        live.text("/metadata/uid").into(),
                    ));
                }
            }
        }
        writes
    }
}

/// Whether a driver's companion of this kind is needed whatever account its pods have.
pub(crate) fn serves_all_drivers(kind: CompanionKind) -> bool {
    use CompanionKind::{ConfigMap, ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding};
    matches!(kind, ConfigMap | ValidatingAdmissionPolicy | ValidatingAdmissionPolicyBinding)
}

fn owners(object: &Value) -> &[Value] {
    object.pointer(OWNERS).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn uid(owner: &Value) -> &str {
    owner["uid"].as_str().unwrap_or_default()
}

pub(crate) fn owner_uids(companion: &Companion) -> impl Iterator<Item = &str> {
    owners(&companion.body).iter().map(uid)
}

/// An object with no controlling owner can belong to several bundles, and lasts as long as any does.
fn is_shared(companion: &Companion) -> bool {
    owners(&companion.body).iter().all(|owner| owner["controller"] != true)
}

/// Keeps the owners sorted by UID, so that the order of the bundles causes no write.
fn add_owners(companion: &mut Companion, more: &[Value]) {
    let Some(Value::Array(all)) = companion.body.pointer_mut(OWNERS) else { return };
    for owner in more {
        if let Err(position) = all.binary_search_by(|known| uid(known).cmp(uid(owner))) {
            all.insert(position, owner.clone());
        }
    }
}

/// The pods of an owner whose spec is faulty just now still need what it shares with others.
fn keep_unrendered_owners(companion: &mut Companion, live: &Object, managed: &[Owner]) {
    let Some(Value::Array(all)) = companion.body.pointer_mut(OWNERS) else { return };
    for owner in live.owners() {
        let is_unrendered =
            managed.iter().any(|known| known.uid == resource_behind(&owner) && !known.is_rendered);
        if is_unrendered && !all.iter().any(|known| uid(known) == owner.uid) {
            all.push(json!(owner));
        }
    }
}

/// Makes each owner's anchor an owner too.
fn add_anchors(companion: &mut Companion, live: Option<&Object>, store: &Store) {
    let Some(Value::Array(all)) = companion.body.pointer_mut(OWNERS) else { return };
    let anchors: Vec<_> = all.iter().filter_map(|owner| store.anchor_reference(uid(owner))).collect();
    let present = live.map(Object::owners).unwrap_or_default();
    all.retain(|owner| !was_stripped(&present, uid(owner)));
    all.extend(anchors.iter().map(|anchor| json!(anchor)));
}

/// The API server refuses a binding to a role that does not exist yet, and one with parameters to such a policy.
fn lacks_what_it_binds(binding: &Companion, store: &Store) -> bool {
    let bound = match binding.kind {
        CompanionKind::RoleBinding => CompanionKind::Role,
        CompanionKind::ClusterRoleBinding => CompanionKind::ClusterRole,
        CompanionKind::ValidatingAdmissionPolicyBinding => CompanionKind::ValidatingAdmissionPolicy,
        _ => return false,
    };
    store.companion(bound, &binding.name).is_none()
}
