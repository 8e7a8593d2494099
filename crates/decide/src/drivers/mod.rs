//! Drivers: from resources to each node's owner, pool and upgrade.
//!
//! | File | Answers |
//! |---|---|
//! | `driver`, `selection` | What does each resource ask for, on which nodes, and is that usable? |
//! | `daemon_set` | Whose is each DaemonSet, and is it as it should be? |
//! | `catalog` | All of those, with the ways to look them up |
//! | `assessment/` | For one node: which driver, which DaemonSet, what is missing, which labels? |
//! | `counts` | How many nodes has each driver and DaemonSet? |
//! | `pools` | Which DaemonSets are created, replaced, or deleted as stale? |
//! | `upgrades`, `pre_pull` | What does the state machine do next with each driver's nodes? |
//! | `upkeep` | Which labels and repairs do the other nodes need? |

mod assessment;
mod catalog;
mod counts;
mod daemon_set;
mod driver;
mod facts;
mod index;
mod pools;
mod pre_pull;
mod selection;
mod upgrades;
mod upkeep;

use std::collections::BTreeMap;

use gpu_driver_upgrade::Hold;

pub(crate) use self::assessment::{AssessedNode, Assessment, assess};
pub(crate) use self::catalog::Catalog;
pub(crate) use self::counts::Counts;
pub(crate) use self::driver::{Driver, Source};
pub(crate) use self::facts::Facts;
pub(crate) use self::index::{DriverIndex, PerDriver};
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
    // One loop, because on thousands of nodes the time goes into fetching them from memory.
    for &node in facts.nodes {
        counts.add(node, catalog);
        if let Some(driver) = node.assessment.upgraded_by {
            nodes_by_driver[driver].push(node);
        }
        if upkeep::is_needed(node) {
            needing_upkeep.push(node);
        }
    }

    let mut faults = pools::write_objects(facts, &counts, decision);
    decision.writes.extend(facts.config.pod_security_labels(facts.store));
    let upgrades: PerDriver<_> = nodes_by_driver
        .into_iter_enumerated()
        .map(|(driver, nodes)| upgrades::advance(facts, driver, nodes, faults.get(&driver), decision))
        .collect();
    upkeep::release_before_admitting(facts, &needing_upkeep, decision);
    upkeep::write(facts, &needing_upkeep, decision);

    for (driver, upgrade) in upgrades.iter_enumerated() {
        let of_a_pool = || catalog.daemon_sets_of(driver).find_map(|daemon_set| daemon_set.fault.clone());
        if let Some(fault) = upgrade.hold.clone().or_else(of_a_pool) {
            faults.insert(driver, fault);
        }
    }
    Outcome { counts, upgrades, faults }
}
