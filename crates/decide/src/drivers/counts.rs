//! Counting nodes by DaemonSet and by driver.

use std::collections::BTreeMap;

use gpu_driver_api::{NodeCounts, keys};
use gpu_driver_placement::{Census, Pool};
use gpu_driver_upgrade::Need;

use super::assessment::AssessedNode;
use super::catalog::Catalog;
use super::index::{DriverIndex, PerDaemonSet, PerDriver};

#[derive(Clone, Default)]
pub(crate) struct DaemonSetCounts {
    /// Its missing, misplaced, outdated and unready pods.
    pub(crate) flaws: Census,
    /// Nodes that should run its pod.
    pub(crate) due: i32,
    /// Whether any node is in it or on the way to it.
    pub(crate) is_in_use: bool,
    /// Whether a node with its pod still lacks the pool label.
    pub(crate) has_unlabelled_node: bool,
    /// Whether a node is in service with a ready pod of its template.
    pub(crate) works: bool,
    /// Nodes whose first driver cannot be pulled, or crashes.
    pub(crate) hopeless_installs: i32,
}

#[derive(Clone, Default)]
pub(crate) struct DriverCounts<'a> {
    pub(crate) nodes: NodeCounts,
    /// The first node that it and others select, with all of those drivers.
    pub(crate) contested: Option<(&'a str, &'a [DriverIndex])>,
    /// Whether any node falls under its upgrade policy.
    pub(crate) has_nodes: bool,
}

pub(crate) struct Counts<'a> {
    pub(crate) daemon_sets: PerDaemonSet<DaemonSetCounts>,
    pub(crate) drivers: PerDriver<DriverCounts<'a>>,
    /// The pools that have nodes and no DaemonSet.
    pub(crate) new_pools: BTreeMap<DriverIndex, Vec<&'a Pool>>,
    pub(crate) gpu_nodes: usize,
    pub(crate) has_discovery_labels: bool,
}

impl<'a> Counts<'a> {
    pub(super) fn new(catalog: &Catalog) -> Self {
        Self {
            daemon_sets: vec![DaemonSetCounts::default(); catalog.daemon_sets.len()].into(),
            drivers: vec![DriverCounts::default(); catalog.drivers.len()].into(),
            new_pools: BTreeMap::new(),
            gpu_nodes: 0,
            has_discovery_labels: false,
        }
    }

    pub(super) fn add(&mut self, assessed: AssessedNode<'a>, catalog: &Catalog) {
        let AssessedNode { node, assessment, .. } = assessed;
        self.gpu_nodes += usize::from(assessment.has_gpu);
        self.has_discovery_labels |= assessment.has_discovery_labels;
        for driver in &assessment.contested_by {
            self.drivers[*driver].contested.get_or_insert((&node.name, &assessment.contested_by));
        }
        if let Some(driver) = assessment.upgraded_by {
            self.drivers[driver].has_nodes = true;
        }
        if let Some(source) = assessment.source {
            let counts = &mut self.daemon_sets[source];
            let is_misplaced = assessment.due_daemon_set() != Some(source) && assessed.driver_pod().is_some();
            counts.is_in_use = true;
            counts.flaws.misplaced += usize::from(is_misplaced);
            counts.has_unlabelled_node |= assessment.patch.is_some() && !node.labels.contains(keys::POOL);
        }
        if let Some(destination) = assessment.destination.daemon_set() {
            self.daemon_sets[destination].is_in_use = true;
        }
        let Some(owner) = assessment.owner else { return };
        if let Some(pool) = assessment.destination.new_pool() {
            let pools = self.new_pools.entry(owner).or_default();
            if !pools.contains(&pool) {
                pools.push(pool);
            }
        }
        if assessment.is_due_pod {
            self.add_due(owner, assessed, catalog);
        }
    }

    fn add_due(&mut self, owner: DriverIndex, assessed: AssessedNode, catalog: &Catalog) {
        let AssessedNode { node, assessment, .. } = assessed;
        let of_driver = &mut self.drivers[owner].nodes;
        of_driver.desired += 1;
        let Some(index) = assessment.destination.daemon_set() else { return };
        let (daemon_set, counts) = (&catalog.daemon_sets[index], &mut self.daemon_sets[index]);
        counts.due += 1;
        if !assessment.is_in_place() {
            return counts.flaws.lacks_pod(node, &daemon_set.scheduling);
        }
        let is_current = assessment.need() == Need::None && !daemon_set.replacement_outdates_pods;
        of_driver.ready += i32::from(assessment.is_ready());
        of_driver.updated += i32::from(is_current);
        counts.works = counts.works
            || (assessment.is_ready()
                && assessment.need() == Need::None
                && !assessment.standing.is_admitted()
                && !node.not_ready);
        if !assessment.is_ready() && assessment.standing.state().is_none() {
            let pod = assessed.driver_pod().and_then(|pod| pod.driver.as_deref());
            counts.hopeless_installs +=
                i32::from(pod.is_some_and(|it| it.pull_failed || it.is_crash_looping()));
        }
        counts.flaws.outdated += usize::from(!is_current);
        counts.flaws.unready += usize::from(!assessment.is_ready());
    }
}
