//! What is kept from one decision to the next, and [one table](Cache::invalidate) of what each change
//! invalidates. Dropping all of it changes no decision; it only costs time.

use std::collections::BTreeSet;

use gpu_driver_render::Offers;
use jiff::Timestamp;

use crate::components::{self, Rollouts, Stacks};
use crate::config::Config;
use crate::decision::{Decision, Feedback};
use crate::drivers::{
    AssessedNode, Assessments, Catalog, Counts, DriverIndex, Drivers, InCluster, Source, assess,
};
use crate::status::Statuses;
use crate::store::{Change, NodeName, Store};

#[derive(Clone, Debug, Default)]
pub(crate) struct Cache {
    derived: Option<Box<Derived>>,
    /// The drivers in the catalog that have been edited since the last decision.
    edited: BTreeSet<DriverIndex>,
    /// The nodes to assess again.
    marked: BTreeSet<NodeName>,
    marks_all: bool,
    /// Whether the last decision has something to do with a DaemonSet, which rests on its version or its counts.
    awaits_daemon_set: bool,
}

/// All that follows from the store.
#[derive(Clone, Debug)]
pub(crate) struct Derived {
    pub(crate) config: Config,
    pub(crate) catalog: Catalog,
    pub(crate) stacks: Stacks,
    pub(crate) assessments: Assessments,
    pub(crate) counts: Counts,
    pub(crate) drivers: Drivers,
    pub(crate) rollouts: Rollouts,
    pub(crate) statuses: Statuses,
    /// What the last decision was given.
    feedback: Feedback,
    now: Timestamp,
}

impl Cache {
    /// Marks what a change has made out of date. Returns whether the decision may have changed.
    pub(crate) fn invalidate(&mut self, change: Change) -> bool {
        let Some(derived) = &mut self.derived else { return change != Change::Nothing };
        let Derived { catalog, stacks, assessments, counts, drivers, rollouts, .. } = &mut **derived;
        let is_read = |source, name| catalog.drivers.iter().any(|driver| driver.reads(source, name));
        // An edit of an NVIDIADriver or its DaemonSets concerns only its own nodes.
        let local = |driver: Option<DriverIndex>| driver.filter(|it| !catalog.drivers[*it].kind.is_policy());
        // Most events are of other people's pods, and on a fleet at rest nearly all can wait for the next decision.
        let minds_other_pods = |node: &NodeName| {
            assessments.get(node).is_some_and(|it| {
                it.depends_on_other_pods
                    || it.governed_by().is_some_and(|driver| drivers.waits.count(driver) > 0)
            })
        };
        match &change {
            Change::Nothing => return false,
            Change::Node(node) => _ = self.marked.insert(node.clone()),
            Change::OtherPod(node) => {
                self.marked.insert(node.clone());
                return minds_other_pods(node);
            }
            Change::UsedByPods(object) => {
                let users = || counts.cluster.nodes((), InCluster::Uses(*object));
                self.marked.extend(users().cloned());
                return users().any(minds_other_pods);
            }
            Change::AllNodes => self.marks_all = true,
            Change::DisruptionBudget | Change::Outline => {
                return drivers.mark_started() || rollouts.awaits_claims;
            }
            Change::OtherTool => {}
            Change::DaemonSetCounts => return self.awaits_daemon_set,
            Change::Status(name) => drivers.mark_resource(catalog.nvidia_driver(name)),
            Change::NvidiaDriver(name) if let Some(driver) = local(catalog.nvidia_driver(name)) => {
                self.edited.insert(driver);
            }
            Change::DaemonSet(name)
                if let Some(driver) = local(catalog.driver_of(catalog.daemon_set_named(name))) =>
            {
                self.edited.insert(driver);
            }
            Change::ConfigMap(name)
                if !is_read(Source::ConfigMap, name) && !stacks.reads_config_map(name) =>
            {
                // Every decision looks at what the builders offer.
                return Offers::daemon_set(name).and_then(|it| catalog.daemon_set_named(it)).is_some();
            }
            Change::Secret(name) if !is_read(Source::Secret, name) => return false,
            Change::NvidiaDriver(_)
            | Change::DaemonSet(_)
            | Change::ConfigMap(_)
            | Change::Secret(_)
            | Change::Configuration => self.clear(),
        }
        true
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::default();
    }

    /// Works out again whatever has been invalidated. Also returns the nodes that it has assessed.
    pub(crate) fn refresh(
        &mut self,
        store: &mut Store,
        feedback: &Feedback,
        now: Timestamp,
    ) -> (&mut Derived, BTreeSet<NodeName>) {
        // Deadlines that have passed are forgotten, so a clock that is set back starts everything anew.
        let is_set_back = self.derived.as_ref().is_some_and(|derived| now < derived.now);
        if store.refresh_site() || is_set_back || !self.refresh_edited_drivers(store) {
            self.clear();
        }
        let marks_all = std::mem::take(&mut self.marks_all) || self.derived.is_none();
        let derived = self.derived.get_or_insert_with(|| Box::new(Derived::new(store, now)));
        let mut marked = std::mem::take(&mut self.marked);
        if marks_all || derived.feedback.differs_for_all(feedback) {
            marked.extend(derived.assessments.keys().cloned());
            marked.extend(store.nodes.iter().map(|(_, entry)| entry.name.clone()));
            derived.drivers.mark_all();
        }
        if derived.feedback != *feedback {
            let entries =
                derived.feedback.nodes_that_differ(feedback).filter_map(|it| store.nodes.entry_of(it));
            marked.extend(entries.map(|entry| entry.name.clone()));
            derived.feedback.clone_from(feedback);
        }
        derived.now = now;
        marked.iter().for_each(|name| derived.assess(name, store));
        (derived, marked)
    }

    /// Returns false if an edit reaches beyond its own driver.
    fn refresh_edited_drivers(&mut self, store: &Store) -> bool {
        let edited = std::mem::take(&mut self.edited);
        let Some(derived) = self.derived.as_deref_mut().filter(|_| !edited.is_empty()) else { return true };
        if !edited.iter().all(|driver| derived.catalog.refresh(*driver, &derived.config, store)) {
            return false;
        }
        for &driver in &edited {
            derived.drivers.mark_edited(driver);
        }
        let all = derived.assessments.iter();
        let theirs = all.filter(|(_, it)| it.drivers_read(&derived.catalog).any(|it| edited.contains(&it)));
        self.marked.extend(theirs.map(|(name, _)| name.clone()));
        true
    }

    pub(crate) fn decided(&mut self, decision: &Decision) {
        self.awaits_daemon_set = decision.writes.iter().any(|write| write.is_for_daemon_set())
            || self.derived.as_ref().is_some_and(|derived| derived.drivers.has_unfinished_pools());
    }
}

impl Derived {
    fn new(store: &Store, now: Timestamp) -> Self {
        let config = Config::new(store);
        let catalog = Catalog::new(&config, store);
        Self {
            stacks: Stacks::new(&config, store),
            assessments: Assessments::default(),
            counts: Counts::default(),
            drivers: Drivers::new(&catalog),
            rollouts: Rollouts::default(),
            statuses: Statuses::default(),
            feedback: Feedback::default(),
            config,
            catalog,
            now,
        }
    }

    /// Replaces all that is known of one node, which may be gone.
    fn assess(&mut self, name: &NodeName, store: &Store) {
        if let Some(before) = self.assessments.remove(name) {
            self.drivers.mark_node(name, &before, &self.catalog);
        }
        let Some((node, entry)) = store.nodes.get(name) else {
            self.counts.set(name, None, &self.catalog);
            self.rollouts.nodes.remove(name);
            return;
        };
        let mut assessment = Box::new(assess(node, entry, &self.config, &self.catalog, store));
        let on_node = components::assess(node, entry, &self.stacks, &store.claims, &mut assessment);
        components::note_unready(node, &on_node, &self.stacks, &mut assessment);
        components::check_joining(node, entry, &on_node, &self.stacks, &self.catalog, store, &mut assessment);
        self.counts.set(name, Some(AssessedNode { node, entry, assessment: &assessment }), &self.catalog);
        self.drivers.mark_node(name, &assessment, &self.catalog);
        self.assessments.insert(name.clone(), assessment);
        self.rollouts.nodes.insert(name.clone(), on_node);
    }
}
