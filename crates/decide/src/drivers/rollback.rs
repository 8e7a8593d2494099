//! The driver to roll back to: what healthy nodes ran when the rollout began.

use gpu_driver_api::LastReady;

use super::assessment::AssessedNode;
use super::facts::Facts;
use super::index::DriverIndex;
use super::upgrades::Upgrade;
use crate::decision::{Decision, Write};

/// Chooses the target when a rollout begins or, if no node was healthy then, as soon as one is. Under
/// `onFailure: Rollback`, none of the driver's nodes starts until status has it.
pub(super) fn choose_target(
    facts: Facts,
    index: DriverIndex,
    upgrade: &mut Upgrade,
    decision: &mut Decision,
) {
    let driver = &facts.catalog.drivers[index];
    let release = driver.release();
    if driver.spec_recipe.is_none() || upgrade.hold.is_some() || upgrade.waits.is_empty() {
        return;
    }
    let stored = release.stored.and_then(|rollout| rollout.last_ready.as_ref());
    let has_begun = release.stored.is_some_and(|it| it.revision.as_deref() == Some(release.revision));
    let is_in_spec = |target: &LastReady| target.revision.as_deref() == Some(release.revision);
    // After a revert, the driver that the spec has just left is no place to go back to.
    if stored.is_some_and(|stored| has_begun || is_in_spec(stored)) {
        return;
    }
    let Some(target) = most_common_driver(facts, index, &upgrade.nodes, stored) else { return };
    if Some(target) == stored || (stored.is_none() && is_in_spec(target)) {
        return;
    }
    upgrade.rollout.last_ready = Some(target.clone());
    if driver.policy.rolls_back() {
        let is_its_node = |name: &str| upgrade.nodes.iter().any(|assessed| assessed.node.name == name);
        decision.writes.retain(
            |write| !matches!(write, Write::PatchNode { name, takes_slot: true, .. } if is_its_node(name)),
        );
    }
}

/// The driver on the most healthy nodes. `stored` wins a tie, and stands for any that is not remembered.
fn most_common_driver<'a>(
    facts: Facts<'a>,
    index: DriverIndex,
    nodes: &[AssessedNode],
    stored: Option<&'a LastReady>,
) -> Option<&'a LastReady> {
    let mut counts: Vec<(&LastReady, usize)> = stored.map(|stored| (stored, 0)).into_iter().collect();
    for assessed in nodes {
        let Some(pod) = assessed.driver_pod().filter(|pod| pod.ready && !pod.terminating) else { continue };
        let source = facts.catalog.daemon_set_of_pod(pod).map(|it| &facts.catalog.daemon_sets[it]);
        let Some(source) = source.filter(|source| source.driver == Some(index)) else { continue };
        if assessed.node.not_ready || assessed.assessment.standing.is_admitted() {
            continue;
        }
        let remembered = pod.driver.as_deref().and_then(|pod| source.memory.driver_of(pod));
        let Some(runs) = remembered.or(stored) else { continue };
        match counts.iter_mut().find(|(known, _)| known.revision == runs.revision) {
            Some((_, count)) => *count += 1,
            None => counts.push((runs, 1)),
        }
    }
    // Of equals, `max_by_key` gives the last.
    counts.into_iter().rev().max_by_key(|(_, count)| *count).map(|(driver, _)| driver)
}
