//! One decision, from what was watched to the writes that are due.

use std::collections::BTreeMap;

use gpu_driver_render::Site;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::cache::{Cache, Derived};
use crate::components::StackOutcome;
use crate::decision::{Decision, DryRun, Feedback};
use crate::drivers::{self, Drivers, Facts};
use crate::report::NodeReport;
use crate::status;
use crate::store::{Input, NodeName, ResourceId, ResourceKind, Store};

/// The cluster as last seen. Decide only once every watch has listed.
#[derive(Clone, Debug)]
pub struct Cluster {
    store: Store,
    cache: Cache,
    /// See [`Facts::abandoned_since`].
    abandoned_since: BTreeMap<NodeName, Timestamp>,
}

impl Cluster {
    /// An empty cluster.
    pub fn new(site: Site) -> Self {
        Self { store: Store::new(site), cache: Cache::default(), abandoned_since: BTreeMap::new() }
    }

    /// Takes in what a watch has seen, and says whether the decision may have changed.
    pub fn apply(&mut self, input: Input) -> bool {
        let change = self.store.apply(input);
        self.cache.invalidate(change)
    }

    /// Drops all that has been derived. The next decision is the same, but takes as long as the first.
    pub fn forget_derived(&mut self) {
        self.cache.clear();
    }

    /// Decides what to write. Asking again with nothing changed gives the same writes.
    pub fn decide(&mut self, now: Timestamp, feedback: &Feedback) -> Decision {
        self.run(now, feedback, |_, _, _| ()).0
    }

    /// Describes every node, as a decision made now would see it.
    pub fn explain(&mut self, now: Timestamp) -> Vec<NodeReport> {
        self.run(now, &Feedback::default(), status::explain).1
    }

    /// The metadata and spec of the pod to create in a dry run that the last decision offered.
    pub fn dry_run_pod(&self, dry_run: &DryRun) -> Option<PodTemplateSpec> {
        let of_test = dry_run.test.as_deref().cloned();
        of_test.or_else(|| drivers::dry_run_pod(self.store.daemon_set(&dry_run.daemon_set)?))
    }

    /// Whether a pod on this node is known as terminating, but is not among the UIDs that a list has found.
    pub fn has_missed_deletion(&self, node: &str, listed: &[String]) -> bool {
        let entry = self.store.nodes.entry_of(node);
        let mut pods = entry.into_iter().flat_map(|entry| entry.pods.iter().chain(&entry.own_pods));
        pods.any(|pod| pod.terminating && !listed.contains(&pod.uid))
    }

    /// The UID of a resource, for an Event about it.
    pub fn uid_of(&self, id: &ResourceId) -> Option<&str> {
        let meta = match id.kind {
            ResourceKind::NvidiaDriver => self.store.nvidia_drivers.get(&id.name)?.meta(),
            ResourceKind::ClusterPolicy => self.store.policies.get(&id.name)?.meta(),
            ResourceKind::GpuCluster => self.store.gpu_clusters.get(&id.name)?.meta(),
        };
        meta.uid.as_deref()
    }

    /// Runs the stages, and lets `inspect` see what they have found.
    fn run<T>(
        &mut self,
        now: Timestamp,
        feedback: &Feedback,
        inspect: impl FnOnce(Facts, &Drivers, &StackOutcome) -> T,
    ) -> (Decision, T) {
        let (derived, changed) = self.cache.refresh(&mut self.store, feedback, now);
        let Derived { config, catalog, stacks, assessments, counts, drivers, rollouts, statuses, .. } =
            derived;
        let is_abandoned = |name: &NodeName| assessments.get(name).is_some_and(|it| it.is_abandoned);
        self.abandoned_since.retain(|name, _| is_abandoned(name));
        for name in changed.iter().filter(|name| is_abandoned(name)) {
            self.abandoned_since.entry(name.clone()).or_insert(now);
        }
        let (store, changed, abandoned_since) = (&self.store, &changed, &self.abandoned_since);
        let facts =
            Facts { store, config, catalog, assessments, counts, changed, abandoned_since, feedback, now };

        let mut decision = Decision::default();
        drivers.decide(facts, &mut decision);
        let components = rollouts.decide(facts, stacks, drivers, &mut decision);
        statuses.write(facts, drivers, &components, &mut decision);
        let found = inspect(facts, drivers, &components);
        self.cache.decided(&decision);
        (decision, found)
    }
}
