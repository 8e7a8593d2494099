//! One decision, from what was watched to the writes that are due.

use std::collections::BTreeMap;

use gpu_driver_render::Site;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodTemplateSpec;

use crate::cache::{Cache, Derived};
use crate::components::{self, StackOutcome};
use crate::decision::{Decision, DryRun, Feedback};
use crate::drivers::{self, AssessedNode, Facts, Outcome};
use crate::report::NodeReport;
use crate::status;
use crate::store::{Input, ResourceId, ResourceKind, Store};

/// The cluster as last seen. Decide only once every watch has listed.
#[derive(Clone, Debug)]
pub struct Cluster {
    store: Store,
    cache: Cache,
    /// See [`Facts::abandoned_since`].
    abandoned_since: BTreeMap<String, Timestamp>,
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
        self.run(now, feedback, |facts, outcome, stacks, mut decision| {
            status::write(facts, outcome, stacks, &mut decision);
            decision
        })
    }

    /// Describes every node, as a decision made now would see it.
    pub fn explain(&mut self, now: Timestamp) -> Vec<NodeReport> {
        self.run(now, &Feedback::default(), |facts, outcome, stacks, _| {
            status::explain(facts, outcome, stacks)
        })
    }

    /// The metadata and spec of the pod to create in a dry run that the last decision offered.
    pub fn dry_run_pod(&self, dry_run: &DryRun) -> Option<PodTemplateSpec> {
        drivers::dry_run_pod(self.store.daemon_set(&dry_run.daemon_set)?)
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

    /// Runs the stages up to status, and gives what they found to `conclude`.
    fn run<T>(
        &mut self,
        now: Timestamp,
        feedback: &Feedback,
        conclude: impl FnOnce(Facts, &Outcome, &StackOutcome, Decision) -> T,
    ) -> T {
        let Derived { store, config, catalog, stacks, nodes, components_of_nodes } =
            self.cache.refresh(&mut self.store);
        self.abandoned_since = abandoned_since(&nodes, &self.abandoned_since, now);
        let abandoned_since = &self.abandoned_since;
        let facts = Facts { store, config, catalog, nodes: &nodes, abandoned_since, feedback, now };

        let mut decision = Decision::default();
        let outcome = drivers::decide(facts, &mut decision);
        let gate = components::Gate::new(facts, &outcome);
        let stacks = components::decide(facts, stacks, &components_of_nodes, gate, &mut decision);
        let is_at_rest = outcome.upgrades.iter().all(|upgrade| upgrade.waits.is_empty())
            && stacks.claims.iter().all(Vec::is_empty);
        let conclusion = conclude(facts, &outcome, &stacks, decision);
        self.cache.is_at_rest = is_at_rest;
        conclusion
    }
}

fn abandoned_since(
    nodes: &[AssessedNode],
    before: &BTreeMap<String, Timestamp>,
    now: Timestamp,
) -> BTreeMap<String, Timestamp> {
    let abandoned = nodes.iter().filter(|it| it.assessment.is_abandoned).map(|it| &it.node.name);
    abandoned.map(|name| (name.clone(), before.get(name).copied().unwrap_or(now))).collect()
}
