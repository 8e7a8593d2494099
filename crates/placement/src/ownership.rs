//! Which driver owns a GPU node.

use std::collections::BTreeMap;

use gpu_driver_api::{Workload, keys};
use gpu_driver_model::{Node, Requirement, Scheduling};

use crate::discovery::is_unknown;

/// Who wins when several drivers select a node. Earlier is stronger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Rank {
    /// An NVIDIADriver that is not the default.
    Selector,
    /// A ClusterPolicy's own driver.
    Policy,
    /// The default NVIDIADriver.
    Default,
}

/// Whether a driver may take new nodes, and whether it keeps those that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Grip {
    /// It has the nodes that it selects.
    Active,
    /// Its spec is faulty. It keeps its nodes and takes new ones, but none from another driver.
    Frozen,
    /// Its selector is unusable. It keeps its nodes and takes none.
    Blind,
    /// NVIDIADrivers are not acted on (see [`Gate`](crate::Gate)). It keeps its nodes until another driver
    /// selects them.
    Dormant,
    /// It gives all its nodes up.
    Retired,
}

/// A driver that may own nodes: which it selects, and how it ranks against other drivers.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Claimant {
    /// Its strength against others.
    pub rank: Rank,
    /// The nodes that it selects.
    pub selects: Scheduling,
    /// The workloads whose nodes it selects.
    pub workloads: &'static [Workload],
    /// How it takes and keeps nodes.
    pub grip: Grip,
}

impl Claimant {
    /// An active driver for every workload.
    pub fn new(rank: Rank, selects: Scheduling) -> Self {
        Self { rank, selects, workloads: Workload::ALL, grip: Grip::Active }
    }
}

/// The owner of one node. Drivers are given by their index among the claimants.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// The driver that should be on the node.
    pub owner: Option<usize>,
    /// The drivers that select the node, if several share the strongest rank. The node then keeps its owner.
    pub contested: Vec<usize>,
}

/// All drivers, indexed so that a node is not tested against every selector.
#[derive(Clone, Debug, Default)]
pub struct Owners {
    claimants: Vec<Claimant>,
    /// By label key and value: the drivers whose selector demands that value. Each is filed under one label.
    by_label: BTreeMap<String, BTreeMap<String, Vec<usize>>>,
    /// The other drivers, which are tested against every node.
    unindexed: Vec<usize>,
}

impl Owners {
    /// Indexes these drivers.
    pub fn new(claimants: Vec<Claimant>) -> Self {
        let mut owners = Self::default();
        for (index, claimant) in claimants.iter().enumerate() {
            let requirements = claimant.selects.selector().requirements().iter();
            // Every GPU node counts as having this label, so it narrows nothing.
            let mut telling = requirements.filter(|each| each.key() != keys::GPU_PRESENT);
            match telling.find_map(|each| Some((each.key(), each.only_value()?))) {
                Some((key, value)) => {
                    let by_value = owners.by_label.entry(key.into()).or_default();
                    by_value.entry(value.into()).or_default().push(index);
                }
                None => owners.unindexed.push(index),
            }
        }
        Self { claimants, ..owners }
    }

    /// Chooses the owner of a GPU node. `current` is the driver that owns it now. A node that has an owner
    /// neither loses it nor gets another merely because its discovery labels are missing.
    pub fn choose(&self, node: &Node, workload: Workload, current: Option<usize>) -> Choice {
        let grip = |index: usize| self.claimants.get(index).map_or(Grip::Retired, |claimant| claimant.grip);
        let current = current.filter(|index| grip(*index) != Grip::Retired);
        if current.is_some_and(|index| matches!(grip(index), Grip::Frozen | Grip::Blind)) {
            return Choice { owner: current, contested: Vec::new() };
        }

        let selects = |index: &usize| {
            let claimant = &self.claimants[*index];
            let holds = |requirement: &Requirement| match node.labels.get(requirement.key()) {
                // It is a GPU node, whether or not the label has been written yet.
                _ if requirement.key() == keys::GPU_PRESENT => requirement.accepts(Some("true")),
                // A missing discovery label counts for the present owner, and against every other driver.
                None if current.is_some() && is_unknown(node, requirement.key()) => current == Some(*index),
                value => requirement.accepts(value),
            };
            (claimant.grip == Grip::Active || (claimant.grip == Grip::Frozen && current.is_none()))
                && claimant.workloads.contains(&workload)
                && claimant.selects.selects_by(&node.name, holds)
        };
        let indexed =
            self.by_label.iter().filter_map(|(key, by_value)| by_value.get(node.labels.get(key)?)).flatten();
        let mut matching: Vec<_> =
            indexed.chain(&self.unindexed).copied().chain(current).filter(selects).collect();
        matching.sort_unstable();
        matching.dedup();
        let strongest = matching.iter().map(|index| self.claimants[*index].rank).min();
        matching.retain(|index| Some(self.claimants[*index].rank) == strongest);

        match matching[..] {
            [] => {
                Choice { owner: current.filter(|index| grip(*index) == Grip::Dormant), contested: Vec::new() }
            }
            [only] => Choice { owner: Some(only), contested: Vec::new() },
            _ => Choice { owner: current, contested: matching },
        }
    }
}
