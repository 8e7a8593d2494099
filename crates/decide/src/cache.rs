//! What is kept from one decision to the next, and [one table](Cache::invalidate) of what each change
//! invalidates. Dropping all of it changes no decision; it only costs time.

use std::collections::BTreeSet;

use crate::components::{self, NodeComponents, Stacks};
use crate::config::Config;
use crate::drivers::{AssessedNode, Assessment, Catalog, DriverIndex, Source, assess};
use crate::store::{Change, NodeIndex, Store};

#[derive(Clone, Debug, Default)]
pub(crate) struct Cache {
    catalog: Option<(Config, Catalog, Stacks)>,
    /// The drivers in the catalog that have been edited since the last decision.
    edited: BTreeSet<DriverIndex>,
    /// By [`NodeIndex`].
    assessments: Vec<Option<(Assessment, NodeComponents)>>,
    /// No node was waiting at the last decision, so nothing that nodes wait for needs a new one.
    pub(crate) is_at_rest: bool,
}

/// All that a decision starts from.
pub(crate) struct Derived<'a> {
    pub(crate) store: &'a Store,
    pub(crate) config: &'a Config,
    pub(crate) catalog: &'a Catalog,
    pub(crate) stacks: &'a Stacks,
    pub(crate) nodes: Vec<AssessedNode<'a>>,
    /// In the order of `nodes`.
    pub(crate) components_of_nodes: Vec<&'a NodeComponents>,
}

/// What a change invalidates. Each, but the first, calls for a new decision.
enum Invalid {
    Nothing,
    /// Nothing that is kept: what has changed is read afresh by every decision.
    Decision,
    Node(NodeIndex),
    NodesThatDependOnOtherPods,
    AllNodes,
    /// One NVIDIADriver, its DaemonSets and the assessments of its nodes.
    Driver(DriverIndex),
    Everything,
}

impl Cache {
    /// Drops what a change has made out of date. Returns whether the decision may have changed.
    pub(crate) fn invalidate(&mut self, change: Change) -> bool {
        let Some((_, catalog, stacks)) = &self.catalog else { return change != Change::Nothing };
        let is_read = |source, name| catalog.drivers.iter().any(|driver| driver.reads(source, name));
        let only = |driver: Option<DriverIndex>| match driver {
            Some(driver) if !catalog.drivers[driver].kind.is_policy() => Invalid::Driver(driver),
            _ => Invalid::Everything,
        };
        let invalid = match &change {
            Change::Nothing => Invalid::Nothing,
            Change::Status | Change::Fence => Invalid::Decision,
            Change::DisruptionBudget | Change::Outline if self.is_at_rest => Invalid::Nothing,
            Change::DisruptionBudget | Change::Outline => Invalid::Decision,
            Change::Node(node) | Change::OwnPod(node) => Invalid::Node(*node),
            Change::OtherPod(node) => self.after_other_pod(*node),
            Change::Claim => Invalid::NodesThatDependOnOtherPods,
            Change::AllNodes => Invalid::AllNodes,
            Change::NvidiaDriver(name) => only(catalog.nvidia_driver(name)),
            Change::DaemonSet(name) => only(catalog.driver_of(catalog.daemon_set_named(name))),
            Change::ConfigMap(name) if is_read(Source::ConfigMap, name) || stacks.reads_config_map(name) => {
                Invalid::Everything
            }
            Change::Secret(name) if is_read(Source::Secret, name) => Invalid::Everything,
            Change::ConfigMap(_) | Change::Secret(_) => Invalid::Nothing,
            Change::Configuration | Change::Namespace | Change::Crd => Invalid::Everything,
        };
        self.drop_invalid(invalid)
    }

    /// Most pod events are of this kind, and on a fleet at rest nearly all can be ignored.
    fn after_other_pod(&self, node: NodeIndex) -> Invalid {
        match self.assessments.get(node.0) {
            Some(Some((kept, _))) if kept.depends_on_other_pods => Invalid::Node(node),
            Some(Some((kept, _))) if self.is_at_rest || kept.upgraded_by.is_none() => Invalid::Nothing,
            _ => Invalid::Decision,
        }
    }

    fn drop_invalid(&mut self, invalid: Invalid) -> bool {
        match invalid {
            Invalid::Nothing => return false,
            Invalid::Decision => {}
            Invalid::Node(node) => _ = self.assessments.get_mut(node.0).map(Option::take),
            Invalid::NodesThatDependOnOtherPods => {
                let all = self.assessments.iter_mut();
                let dropped = all.filter_map(|kept| kept.take_if(|(it, _)| it.depends_on_other_pods)).count();
                return dropped > 0 || !self.is_at_rest;
            }
            Invalid::AllNodes => self.assessments.clear(),
            Invalid::Driver(driver) => _ = self.edited.insert(driver),
            Invalid::Everything => self.clear(),
        }
        true
    }

    pub(crate) fn clear(&mut self) {
        self.catalog = None;
        self.edited.clear();
        self.assessments.clear();
    }

    /// Works out again whatever has been invalidated.
    pub(crate) fn refresh<'a>(&'a mut self, store: &'a mut Store) -> Derived<'a> {
        if store.refresh_site() {
            self.clear();
        }
        self.refresh_edited_drivers(store);
        let (config, catalog, stacks) = &*self.catalog.get_or_insert_with(|| {
            let config = Config::new(store);
            let catalog = Catalog::new(&config, store);
            let stacks = Stacks::new(&config, store);
            (config, catalog, stacks)
        });
        let store = &*store;
        self.assessments.resize(store.nodes.index_limit(), None);

        let mut unclaimed: Vec<_> = self.assessments.iter_mut().map(Some).collect();
        let mut nodes = Vec::with_capacity(unclaimed.len());
        let mut components_of_nodes = Vec::with_capacity(unclaimed.len());
        for (node, entry) in store.nodes.iter() {
            let Some(kept) = unclaimed[entry.index.0].take() else { continue };
            let (assessment, components) = &*kept.get_or_insert_with(|| {
                let mut assessment = assess(node, entry, config, catalog, store);
                let components = components::assess(node, entry, stacks, &store.claims, &mut assessment);
                (assessment, components)
            });
            components_of_nodes.push(components);
            nodes.push(AssessedNode { node, entry, assessment });
        }
        Derived { store, config, catalog, stacks, nodes, components_of_nodes }
    }

    fn refresh_edited_drivers(&mut self, store: &Store) {
        let edited = std::mem::take(&mut self.edited);
        let Some((config, catalog, _)) = self.catalog.as_mut().filter(|_| !edited.is_empty()) else { return };
        let stays_local = edited.iter().all(|driver| catalog.refresh(*driver, config, store));
        if !stays_local {
            return self.clear();
        }
        for kept in &mut self.assessments {
            kept.take_if(|(it, _)| it.drivers_read(catalog).any(|driver| edited.contains(&driver)));
        }
    }
}
