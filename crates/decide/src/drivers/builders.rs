//! Building a pool's modules once: choosing a builder for each class of nodes, and listing what the builders serve.
//!
//! All of it follows from the builders' pods, so nothing else is stored.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_model::build::Build;
use gpu_driver_model::{Phase, Pod};
use gpu_driver_render::{Content, Offers, PrePull};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::assessment::AssessedNode;
use super::builder_pods::{Class, build, class_of, is_wanted, offer, pods};
use super::counts::InPool;
use super::daemon_set::DriverDaemonSet;
use super::facts::Facts;
use super::index::{DaemonSetIndex, DriverIndex};
use crate::decision::{Decision, Target, Write};

/// One node may be at fault. After this many, the driver is.
const MOST_TRIES: usize = 3;
/// After this another node tries too, since this one's jobs may leave it no time.
const PATIENCE: SignedDuration = SignedDuration::from_mins(10);

/// How the builders of one driver stand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Builders {
    /// For the classes whose nodes wait in place of building themselves: the node that they wait for.
    awaited: BTreeMap<(DaemonSetIndex, Class), String>,
    /// Why a class has no builder that serves.
    pub(crate) notes: Vec<String>,
}

impl Builders {
    /// The node that builds for this one, if that is under way.
    pub(super) fn awaited_by(&self, assessed: AssessedNode) -> Option<&str> {
        let pool = assessed.assessment.due_daemon_set().filter(|_| !self.awaited.is_empty())?;
        self.awaited.get(&(pool, class_of(assessed.node))).map(String::as_str)
    }
}

/// Adds the writes for builders and their ConfigMaps to `decision`.
pub(super) fn decide(facts: Facts, decision: &mut Decision) -> BTreeMap<DriverIndex, Builders> {
    let mut all = BTreeMap::<_, Builders>::new();
    for (index, daemon_set) in facts.catalog.daemon_sets.iter_enumerated() {
        let listed = facts.store.site.config_maps.get(&daemon_set.offers_name);
        if daemon_set.is_deleting || !(daemon_set.shares_builds || listed.is_some()) {
            continue;
        }
        let pool = Pool::new(facts, index);
        let is_listing = pool.list_offers(listed, decision);
        let Some(driver) = facts.catalog.driver_of(Some(index)) else { continue };
        let builders = all.entry(driver).or_default();
        for (class, candidate) in pool.classes() {
            let tried = pool.tried(class);
            if let Some(node) = pool.serve(class, &tried, candidate, is_listing, decision) {
                builders.awaited.insert((index, class.into()), node.into());
            } else if tried.iter().all(|pod| offer(pod).is_none()) {
                builders.notes.extend(tried.iter().find_map(|pod| why_it_serves_nothing(pod)));
            }
        }
    }
    all
}

struct Pool<'a> {
    facts: Facts<'a>,
    index: DaemonSetIndex,
    daemon_set: &'a DriverDaemonSet,
    /// The pods, the oldest first, on nodes that are up.
    builders: Vec<&'a Pod>,
}

impl<'a> Pool<'a> {
    fn new(facts: Facts<'a>, index: DaemonSetIndex) -> Self {
        let daemon_set = &facts.catalog.daemon_sets[index];
        let nodes = facts.counts.daemon_sets.nodes(index, InPool::HasBuilder).filter_map(|it| facts.node(it));
        let on_node = |it: AssessedNode<'a>| {
            pods(it).filter(move |pod| !pod.terminating && is_wanted(pod, it.node, daemon_set))
        };
        let mut builders: Vec<_> = nodes.filter(|it| !it.node.not_ready).flat_map(on_node).collect();
        builders.sort_by_key(|pod| pod.created);
        Self { facts, index, daemon_set, builders }
    }

    /// Returns whether the ConfigMap is about to change.
    fn list_offers(&self, listed: Option<&Content>, decision: &mut Decision) -> bool {
        let offers: Vec<_> = self.builders.iter().filter_map(|pod| offer(pod)).collect();
        let Some(live) = self.facts.store.daemon_set(&self.daemon_set.name) else { return false };
        let wanted = Offers(live).listing(&offers);
        let is_right = match listed {
            Some(listed) => {
                Content::deserialize(&wanted.body).is_ok_and(|it| it.fingerprint == listed.fingerprint)
            }
            None => offers.is_empty(),
        };
        let is_refused =
            self.facts.feedback.refusal(&Target::Companion(wanted.kind, wanted.name.clone())).is_some();
        decision.writes.extend((!is_right).then_some(Write::ApplyCompanion(wanted)));
        !is_right && !is_refused
    }

    /// Each with the node that would best be its next builder.
    fn classes(&self) -> BTreeMap<&'a str, Option<&'a str>> {
        let mut classes = BTreeMap::new();
        for (what, sum) in self.facts.counts.daemon_sets.of(self.index) {
            if let InPool::CanBuild(class, _) = what {
                classes.entry(&**class).or_insert(sum.nodes.first().map(|name| &**name));
            }
        }
        for class in self.builders.iter().filter_map(|pod| pod.labels.get(keys::BUILDER)) {
            classes.entry(class).or_insert(None);
        }
        classes
    }

    fn tried(&self, class: &str) -> Vec<&'a Pod> {
        let is_its =
            |pod: &&Pod| pod.labels.get(keys::BUILDER) == Some(class) && self.daemon_set.is_prepared_by(pod);
        self.builders.iter().copied().filter(is_its).collect()
    }

    /// Sees to it that a class has one builder. Returns the node that its others are to wait for.
    fn serve(
        &self,
        class: &str,
        tried: &[&'a Pod],
        candidate: Option<&'a str>,
        is_listing: bool,
        decision: &mut Decision,
    ) -> Option<&'a str> {
        if let Some(server) = tried.iter().find(|pod| offer(pod).is_some()) {
            let others = tried.iter().filter(|pod| pod.uid != server.uid);
            decision.writes.extend(others.map(|pod| Write::delete_pod(*pod)));
            return is_listing.then_some(&server.node);
        }
        let mut awaited = None;
        for pod in tried {
            let deadline = gives_up_at(pod).filter(|at| self.facts.now < *at);
            // One that has built nothing stays, or a declined image would be tried for ever.
            let is_spent = pod.phase == Phase::Finished && !matches!(build(pod), Some(Build::Skipped(_)));
            if is_spent && deadline.is_none() {
                decision.writes.push(Write::delete_pod(*pod));
            }
            decision.wake(deadline);
            awaited = awaited.or((deadline.is_some() && is_under_way(pod)).then_some(&*pod.node));
        }
        awaited.or_else(|| {
            candidate.filter(|node| tried.len() < MOST_TRIES && self.create(class, node, decision))
        })
    }

    /// Returns whether the pod is likely to come.
    fn create(&self, class: &str, node: &str, decision: &mut Decision) -> bool {
        let live = self.facts.store.daemon_set(&self.daemon_set.name);
        let live = live.filter(|_| !self.daemon_set.is_changing() && !self.daemon_set.lacks_companion);
        let pod = live.and_then(|live| PrePull(live).builder(node, class));
        decision.writes.extend(pod.map(|pod| Write::CreatePod(node.into(), Box::new(pod))));
        !self.facts.feedback.nodes.contains_key(node)
    }
}

fn gives_up_at(pod: &Pod) -> Option<Timestamp> {
    pod.driver.as_ref()?.created?.checked_add(PATIENCE).ok()
}

fn is_under_way(pod: &Pod) -> bool {
    let can_pull = pod.driver.as_ref().is_some_and(|it| !it.pull_failed);
    let is_building = matches!(build(pod), Some(Build::Pending | Build::Running | Build::Built(_)));
    can_pull && is_building && pod.phase != Phase::Finished
}

fn why_it_serves_nothing(pod: &Pod) -> Option<String> {
    let (Build::Failed(why) | Build::Skipped(why)) = build(pod)? else { return None };
    let (name, node) = (&pod.name, &pod.node);
    Some(format!(
        "buildCache.share: pod {name} on node {node} has nothing to serve; delete it to try again: {why}"
    ))
}
