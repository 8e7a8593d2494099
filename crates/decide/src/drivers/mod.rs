//! Drivers: from resources to each node's owner, pool and upgrade.
//!
//! | File | Answers |
//! |---|---|
//! | `driver`, `selection` | What does each resource ask for, on which nodes, and is that usable? |
//! | `ownership`, `daemon_set` | Whose is each DaemonSet, and is it as it should be? |
//! | `asked` | What has a person asked of its rollout? |
//! | `memory` | What do the DaemonSets remember of a rollout? |
//! | `catalog` | All of those, with the ways to look them up |
//! | `assessment/` | For one node: which driver, which DaemonSet, what is missing, which labels? |
//! | `counts` | How many nodes has each driver and DaemonSet? |
//! | `pools` | Which DaemonSets are created, replaced, or deleted as stale? |
//! | `upgrades`, `pre_pull`, `test_pods` | What does the state machine do next with each driver's nodes? |
//! | `rollback` | Which driver would a rollback return to? |
//! | `trial` | Is a pool's driver still to be proven, and which nodes get it meanwhile? |
//! | `anchors` | What keeps a deleted resource's objects from the garbage collector, and for how long? |
//! | `new_pods` | Would admission let a node's next driver pod in? |
//! | `upkeep` | Which labels and repairs do the other nodes need? |

pub(crate) mod anchors;
mod asked;
mod assessment;
mod catalog;
mod counts;
mod daemon_set;
mod driver;
mod facts;
mod index;
mod memory;
mod new_pods;
mod ownership;
mod pools;
mod pre_pull;
mod rollback;
mod selection;
mod test_pods;
mod trial;
mod upgrades;
mod upkeep;

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_upgrade::{Hold, Wait};

pub(crate) use self::assessment::{AssessedNode, Assessment, assess, id_of};
pub(crate) use self::catalog::Catalog;
pub(crate) use self::counts::Counts;
pub(crate) use self::driver::{Driver, Source};
pub(crate) use self::facts::Facts;
pub(crate) use self::index::{DriverIndex, PerDriver};
pub(crate) use self::memory::spec_as_target;
pub(crate) use self::new_pods::dry_run_pod;
pub(crate) use self::upgrades::Upgrade;
use crate::decision::Decision;

/// What one decision found out about the drivers, for status.
pub(crate) struct Outcome<'a> {
    pub(crate) counts: Counts<'a>,
    pub(crate) upgrades: PerDriver<Upgrade<'a>>,
    /// What is wrong with each driver or with one of its objects.
    pub(crate) faults: BTreeMap<DriverIndex, Hold>,
}

/// Adds the writes for DaemonSets, companions, nodes and pods to `decision`.
pub(crate) fn decide<'a>(facts: Facts<'a>, decision: &mut Decision) -> Outcome<'a> {
    let catalog = facts.catalog;
    let mut counts = Counts::new(catalog);
    let mut nodes_by_driver: PerDriver<Vec<_>> = catalog.drivers.iter().map(|_| Vec::new()).collect();
    let mut needing_upkeep = Vec::new();
    let mut with_other_driver = Vec::new();
    // One loop, because on thousands of nodes the time goes into fetching them from memory.
    for &node in facts.nodes {
        counts.add(node, catalog);
        if let Some(driver) = node.assessment.upgraded_by {
            nodes_by_driver[driver].push(node);
        }
        if node.assessment.has_other_driver && node.assessment.is_due_pod {
            with_other_driver.push(node);
        }
        if upkeep::is_needed(node) {
            needing_upkeep.push(node);
        }
    }

    let mut faults = pools::write_objects(facts, &counts, decision);
    anchors::write(facts, decision);
    decision.writes.extend(facts.config.pod_security_labels(facts.store));
    let mut upgrades: PerDriver<_> = nodes_by_driver
        .into_iter_enumerated()
        .map(|(driver, nodes)| upgrades::advance(facts, driver, nodes, faults.get(&driver), decision))
        .collect();
    for (driver, upgrade) in upgrades.iter_mut_enumerated() {
        rollback::choose_target(facts, driver, upgrade, decision);
        let its_own = with_other_driver.iter().filter(|node| node.assessment.owner == Some(driver));
        report_other_drivers(its_own.copied(), upgrade);
    }
    upkeep::release_before_admitting(facts, &needing_upkeep, decision);
    upkeep::write(facts, &needing_upkeep, decision);

    for (driver, upgrade) in upgrades.iter_enumerated() {
        let of_a_pool = || catalog.daemon_sets_of(driver).find_map(|daemon_set| daemon_set.fault.clone());
        if let Some(fault) = upgrade.hold.clone().or_else(of_a_pool).or(upgrade.refused_pod.clone()) {
            faults.insert(driver, fault);
        }
    }
    Outcome { counts, upgrades, faults }
}

/// Gives a reason to each node that has someone else's driver. The state machine has not seen most of them.
fn report_other_drivers<'a>(nodes: impl Iterator<Item = AssessedNode<'a>>, upgrade: &mut Upgrade<'a>) {
    let planned = upgrade.nodes.len();
    let mut already_waiting: Option<BTreeSet<usize>> = None;
    for node in nodes {
        let Some(hold) = &node.assessment.hold else { continue };
        let position = upgrade.nodes[..planned].binary_search_by_key(&&node.node.name, |it| &it.node.name);
        let member = position.unwrap_or_else(|_| {
            upgrade.nodes.push(node);
            upgrade.nodes.len() - 1
        });
        let waiting =
            already_waiting.get_or_insert_with(|| upgrade.waits.iter().map(|it| it.member).collect());
        if !waiting.contains(&member) {
            upgrade.waits.push(Wait::new(member, hold.reason, hold.detail.clone()));
        }
    }
}
