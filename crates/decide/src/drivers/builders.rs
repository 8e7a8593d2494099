//! Building a pool's modules once: choosing a builder for each class of nodes, and listing what the builders serve.
//!
//! All of it follows from the builders' pods, so nothing else is stored.

use std::collections::BTreeMap;

use gpu_driver_api::keys;
use gpu_driver_model::build::{Build, Offer};
use gpu_driver_model::{Node, Phase, Pod};
use gpu_driver_render::{Content, Offers, PrePull, fingerprint};
use gpu_driver_upgrade::Need;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::assessment::AssessedNode;
use super::counts::InPool;
use super::daemon_set::DriverDaemonSet;
use super::facts::Facts;
use super::index::{DaemonSetIndex, DriverIndex};
use crate::decision::{Decision, Target, Write};

/// One node may be at fault. After this many, the driver is.
const MOST_TRIES: usize = 3;
/// After this another node tries too, since this one's jobs may leave it no time.
const PATIENCE: SignedDuration = SignedDuration::from_mins(10);

/// Stands for what a build's key depends on, as far as a Node shows it. Nodes of two classes may well share a key.
pub(super) type Class = Box<str>;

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

/// Lower is better.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Fitness {
    /// Two on a node that shares its network with them would want the same port.
    has_other_builder: bool,
    must_compile: bool,
}

fn kernel_of(node: &Node) -> String {
    fingerprint(&(&node.kernel, node.labels.get(keys::ARCH)))
}

pub(super) fn class_of(node: &Node) -> Class {
    format!("{}-{}", kernel_of(node), fingerprint(&node.labels.get(keys::GPU_PRODUCT))).into()
}

pub(super) fn is_one(pod: &Pod) -> bool {
    pod.labels.contains(keys::BUILDER)
}

pub(super) fn pods(assessed: AssessedNode<'_>) -> impl Iterator<Item = &Pod> {
    assessed.pre_pull_pods().filter(|pod| is_one(pod))
}

/// `None` if it is not to become a builder. One whose driver is not ready may be compiling these very modules.
pub(super) fn fitness(assessed: AssessedNode, daemon_set: &DriverDaemonSet) -> Option<Fitness> {
    let AssessedNode { node, assessment, .. } = assessed;
    let driver = assessed.driver_pod().filter(|pod| pod.ready && !pod.terminating)?.driver.as_ref()?;
    let is_out = node.not_ready || node.unschedulable || node.is_being_removed() || node.sickness.is_some();
    let has_pod = assessed.pre_pull_pods().any(|pod| daemon_set.is_prepared_by(pod));
    (!is_out && !has_pod).then(|| Fitness {
        has_other_builder: pods(assessed).any(|pod| is_wanted(pod, node, daemon_set)),
        must_compile: assessment.need() != Need::None || !driver.has_build_cache,
    })
}

/// Whether a builder's pod is of any use on its node. During a trial, nodes that join still get the earlier driver.
pub(super) fn is_wanted(pod: &Pod, node: &Node, daemon_set: &DriverDaemonSet) -> bool {
    let serves_proven =
        pod.labels.get(keys::PRE_PULL) == daemon_set.proven_pre_pull_id.as_deref() && offer(pod).is_some();
    let has_same_kernel = pod.labels.get(keys::BUILDER).is_some_and(|it| it.starts_with(&kernel_of(node)));
    // Some pods may start others, with any labels, but never under the driver's account.
    let is_ours =
        pod.driver.as_ref().is_some_and(|it| Some(&*it.account) == daemon_set.service_account.as_deref());
    daemon_set.shares_builds
        && is_ours
        && has_same_kernel
        && (daemon_set.is_prepared_by(pod) || serves_proven)
}

fn build(pod: &Pod) -> Option<&Build> {
    pod.driver.as_ref()?.build.as_deref()
}

fn offer(pod: &Pod) -> Option<Offer> {
    let Build::Offered(entry, address) = build(pod)? else { return None };
    (pod.phase != Phase::Finished).then(|| Offer { address: *address, entry: entry.clone() })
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
