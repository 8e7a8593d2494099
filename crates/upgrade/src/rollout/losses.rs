//! Remembering the nodes that vanish with the new driver on them. A cloud deletes a node that hangs, and with it
//! every sign of what hung it.

use std::collections::BTreeSet;

use gpu_driver_api::{NodeRef, Rollout};

use crate::entry::Entry;
use crate::roster::Roster;

/// Each change of the list is a write of status.
const MOST_ON_TRIAL: usize = 10;

/// Moves the nodes that have gone from `on_trial` to `lost`, and lists those that are on trial now.
pub(super) fn update(roster: Roster, rollout: &mut Rollout) {
    let before = rollout.on_trial.take().unwrap_or_default();
    if roster.release.is_retried() {
        rollout.lost = None;
    } else {
        for name in before.iter().filter(|node| is_gone(roster, node)).filter_map(|node| node.name.clone()) {
            rollout.lost.get_or_insert_default().push(name);
        }
    }
    if roster.release.running().is_none() {
        return;
    }
    let working_pools: BTreeSet<_> = roster.all().filter(|it| it.driver.is_well).map(|it| &it.pool).collect();
    let is_proven = |entry: &Entry| match roster.policy.canary {
        Some(_) => rollout.canaries_passed == Some(true),
        None => working_pools.contains(&entry.pool),
    };
    let is_listed = |entry: &Entry| before.iter().any(|node| node.name.as_deref() == Some(&*entry.name));
    let counts = |entry: &&Entry| {
        let driver = &entry.driver;
        let is_down = driver.is_down || driver.is_node_down;
        // Taking a working node away says nothing about the driver.
        let is_scaled_down = driver.is_set_aside && !(is_listed(entry) && (is_down || entry.has_slot()));
        let is_in_doubt = driver.was_given_new
            && (!is_proven(entry) || is_down)
            && !driver.was_faulty
            && !driver.is_skipped;
        (driver.is_to_blame && !roster.is_excused(entry)) || (is_in_doubt && !is_scaled_down)
    };
    let on_trial: Vec<_> = roster.all().filter(counts).take(MOST_ON_TRIAL).map(reference).collect();
    rollout.on_trial = (!on_trial.is_empty()).then_some(on_trial);
}

/// A cloud may give the next node the same name.
fn is_gone(roster: Roster, node: &NodeRef) -> bool {
    let name = node.name.as_deref().unwrap_or_default();
    match roster.find(name) {
        Some(found) => node.uid.as_deref() != Some(&*roster.entries[found].uid),
        None => !roster.release.surviving.contains(&name),
    }
}

fn reference(entry: &Entry) -> NodeRef {
    let mut node = NodeRef::default();
    (node.name, node.uid) = (Some(entry.name.to_string()), Some(entry.uid.to_string()));
    node
}
