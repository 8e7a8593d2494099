//! What is kept of the drivers between decisions, and which of them must be looked at again.

use std::collections::BTreeSet;

use super::assessment::Assessment;
use super::catalog::Catalog;
use super::facts::Facts;
use super::index::{DriverIndex, PerDriver};
use super::sharing::{self, Demand};
use super::upgrades::Upgrade;
use super::waits::Waits;
use super::{anchors, builders, pools, reasons, upkeep};
use crate::decision::Decision;
use crate::store::NodeName;

#[derive(Clone, Debug)]
pub(crate) struct Drivers {
    pub(crate) upgrades: PerDriver<Upgrade>,
    pub(crate) waits: Waits,
    /// Those whose status the last decision may have changed.
    pub(crate) changed: BTreeSet<DriverIndex>,
    marked: BTreeSet<DriverIndex>,
    /// Those that have a DaemonSet to write, or one that waits for time or for its last pod to go.
    unfinished: BTreeSet<DriverIndex>,
    anchors_are_due: bool,
}

impl Drivers {
    pub(crate) fn new(catalog: &Catalog) -> Self {
        Self {
            upgrades: catalog.drivers.iter().map(|_| Upgrade::default()).collect(),
            waits: Waits::default(),
            changed: BTreeSet::new(),
            marked: BTreeSet::new(),
            unfinished: BTreeSet::new(),
            anchors_are_due: true,
        }
    }

    /// Call it with a node's assessment from before a change, and with that from after.
    pub(crate) fn mark_node(&mut self, name: &NodeName, assessment: &Assessment, catalog: &Catalog) {
        self.marked.extend(assessment.drivers_read(catalog).chain(assessment.contested_by.iter().copied()));
        if let Some(driver) = assessment.governed_by() {
            self.upgrades[driver].planner.mark(name.clone());
        }
    }

    /// Marks the nodes that have started. Returns whether there is any.
    pub(crate) fn mark_started(&mut self) -> bool {
        let mut is_any = false;
        for Upgrade { planner, .. } in &mut self.upgrades {
            if planner.report().tally.upgrading + planner.report().tally.failed > 0 {
                planner.mark_started();
                is_any = true;
            }
        }
        is_any
    }

    /// The status or the finalizers of a resource have changed. `driver` is that of an NVIDIADriver.
    pub(crate) fn mark_resource(&mut self, driver: Option<DriverIndex>) {
        self.marked.extend(driver);
        self.anchors_are_due = true;
    }

    pub(crate) fn mark_edited(&mut self, driver: DriverIndex) {
        self.upgrades[driver].planner.mark_all();
        self.mark_resource(Some(driver));
    }

    pub(crate) fn mark_all(&mut self) {
        self.marked.extend(self.upgrades.keys());
    }

    pub(crate) fn has_unfinished_pools(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Adds the writes for DaemonSets, companions, nodes and pods to `decision`.
    pub(crate) fn decide(&mut self, facts: Facts, decision: &mut Decision) {
        let mut due = std::mem::take(&mut self.marked);
        due.append(&mut self.unfinished);
        let planning = self.upgrades.iter_enumerated().filter(|(_, it)| it.planner.is_due(facts.now));
        due.extend(planning.map(|(driver, _)| driver));

        let mut for_builders = Decision::default();
        let mut builders = builders::decide(facts, &mut for_builders);
        for (driver, upgrade) in self.upgrades.iter_mut_enumerated() {
            due.extend(upgrade.set_builders(builders.remove(&driver).unwrap_or_default()).then_some(driver));
        }

        let mut objects = pools::write_objects(facts, &due, decision);
        self.unfinished = objects.unfinished;
        self.anchors_are_due = self.anchors_are_due && anchors::write(facts, decision);
        decision.writes.extend(facts.config.pod_security_labels(facts.store));

        // The state machine does not see these.
        for name in facts.changed {
            match facts.node(name) {
                Some(assessed) if assessed.assessment.governed_by().is_some() => {}
                Some(assessed) => {
                    self.waits.set(assessed, reasons::outside_upgrades(assessed), facts.catalog)
                }
                None => self.waits.remove(name),
            }
        }
        decision.nodes_assessed = facts.changed.len();
        self.changed.clone_from(&due);
        for driver in due {
            let cannot_create = objects.faults.remove(&driver);
            let looked_at =
                self.upgrades[driver].advance(facts, driver, cannot_create, &mut self.waits, decision);
            for name in looked_at.iter().filter(|name| !facts.changed.contains(*name)) {
                decision.nodes_assessed += 1;
                self.changed
                    .extend(facts.assessments.get(name).and_then(|it| facts.catalog.driver_of(it.source)));
            }
        }
        for upgrade in &self.upgrades {
            decision.dry_runs.extend(upgrade.dry_runs.iter().cloned());
            decision.wake(upgrade.report().wake_at);
        }
        let demands = facts.catalog.drivers.iter().zip(&self.upgrades).map(|(driver, upgrade)| Demand {
            policy: &driver.policy,
            starting: &upgrade.starting,
            has_nodes_out: upgrade.report().tally.upgrading > 0,
        });
        sharing::write(facts, demands, decision);
        upkeep::write(facts, decision);
        // A node gets one write at a time, and a builder that is refused must not keep its node from others.
        decision.writes.append(&mut for_builders.writes);
        decision.wake(for_builders.wake_at);
    }
}
