//! Keeping the ServiceAccounts, RBAC objects and ConfigMaps of the DaemonSets in place.

use gpu_driver_render::{Companion, CompanionKind, companions};
use serde_json::Value;

use crate::Write;
use crate::cluster::Objects;
use crate::sets::LiveSet;
use crate::units::Unit;

const OWNERS: &str = "/metadata/ownerReferences";

/// The writes that companions need. Marks the DaemonSets that lack one.
pub(crate) fn reconcile(units: &[Unit], sets: &mut [LiveSet], objects: &Objects) -> Vec<Write> {
    let served = sets
        .iter()
        .filter(|set| !set.deleting)
        .filter_map(|set| Some((units[set.unit?].driver.as_ref()?, &set.record.pool)));
    let wanted = companions(served, &objects.site);
    let mut writes = Vec::new();

    for (kind, name, live) in objects
        .companions
        .iter()
        .flat_map(|(kind, all)| all.iter().map(move |(name, live)| (*kind, name, live)))
    {
        let in_use = || sets.iter().any(|set| set.account.as_ref() == Some(name));
        let ours = units.iter().any(|unit| unit.uid == live.text("/metadata/ownerReferences/0/uid"));
        if kind != CompanionKind::ConfigMap
            && ours
            && !wanted.iter().any(|companion| companion.name == *name)
            && !in_use()
        {
            writes.push(Write::DeleteCompanion(kind, name.clone(), live.text("/metadata/uid").into()));
        }
    }
    for mut companion in wanted {
        let live = objects.companions.get(&companion.kind).and_then(|all| all.get(&companion.name));
        if live.is_some_and(|live| holds(&live.0, &companion.body, "")) {
            continue;
        }
        let live_owners = live.and_then(|live| live.0.pointer(OWNERS)?.as_array());
        if let Some(owners) = companion.body.pointer_mut(OWNERS).and_then(Value::as_array_mut) {
            for set in sets.iter_mut().filter(|_| live.is_none()) {
                set.lacks_companion |=
                    set.unit.is_some_and(|unit| owners.iter().any(|owner| owner["uid"] == units[unit].uid));
            }
            // A driver that cannot be rendered just now still needs what it shares.
            let still_there =
                |owner: &&Value| units.iter().any(|unit| owner["uid"] == unit.uid && unit.driver.is_none());
            let kept = live_owners
                .into_iter()
                .flatten()
                .filter(still_there)
                .filter(|kept| !owners.iter().any(|owner| owner["uid"] == kept["uid"]));
            owners.extend(kept.cloned().collect::<Vec<_>>());
        }
        if !lacks_role(&companion, objects) {
            writes.push(Write::ApplyCompanion(companion));
        }
    }
    writes
}

/// The API server refuses a binding to a role that does not exist yet.
fn lacks_role(binding: &Companion, objects: &Objects) -> bool {
    let role = match binding.kind {
        CompanionKind::RoleBinding => CompanionKind::Role,
        CompanionKind::ClusterRoleBinding => CompanionKind::ClusterRole,
        _ => return false,
    };
    objects.companions.get(&role).is_none_or(|all| !all.contains_key(&binding.name))
}

/// Whether `live` has everything that `wanted` sets.
fn holds(live: &Value, wanted: &Value, field: &str) -> bool {
    match (live, wanted) {
        // Items of a list come without these.
        _ if ["apiVersion", "kind"].contains(&field) && live.is_null() => true,
        (Value::Object(_), Value::Object(wanted)) => {
            wanted.iter().all(|(key, wanted)| holds(&live[key], wanted, key))
        }
        (Value::Array(live), Value::Array(wanted)) => {
            (live.len() == wanted.len() || field == "ownerReferences")
                && wanted.iter().all(|wanted| live.iter().any(|live| holds(live, wanted, "")))
        }
        _ => live == wanted,
    }
}
