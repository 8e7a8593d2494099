//! Whether the view of the cluster is known to be current.
//!
//! A watch can fall silent without closing, and etcd can be restored to an earlier revision. Nothing is
//! polled for that. Instead, the steps that a stale view would make harmful each wait for proof:
//!
//! | Step | Proof |
//! |---|---|
//! | A node starts | The node watch has shown all our patches, and was current at most a second ago |
//! | A node counts as empty (its fence) | The pod watch has caught up since the cordon was seen |
//! | A node fails | Both, the latter since the failure was first decided |
//!
//! If the proof shows that a watch is not delivering, everything is listed again.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use gpu_driver_model::{Backoff, Named, Update};

use super::catch_up::{CatchUp, SILENT_AFTER};
use super::error::WriteError;
use super::uptime::{Alarm, Uptime};
use crate::store::Input;

/// In a rollout our own patches come back more often than this, so the proof for a start costs no request.
const RECENT: Duration = Duration::from_secs(1);
/// What each object adds to the cost of a list. Older API servers read every pod to list those of one node.
const LIST_COST_OF_A_NODE: Duration = Duration::from_micros(200);
const LIST_COST_OF_A_POD: Duration = Duration::from_micros(20);
/// Longer than a watch's longest pause between retries, so a lasting failure never looks healed in between.
const WATCH_FAILURE_LASTS: Duration = Duration::from_secs(10);
/// Listing everything is costly, so it is done ever more rarely while it does not help.
const BETWEEN_LISTS: Backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(60));
const LISTS_FORGOTTEN_AFTER: Duration = Duration::from_secs(300);
/// The kinds, besides nodes and pods, whose changes can make it wrong to start or fail a node.
const DECISIVE_KINDS: [&str; 5] =
    ["nvidiadrivers", "clusterpolicies", "gpuclusters", "daemonsets", "resourceclaims"];
/// The purpose of a wait that is not a fence. Fences have their tokens, which are never empty.
const NO_FENCE: &str = "";
/// The name of the one waiter on the node watch.
const ALL_NODES: &str = "";
const RESTORED: &str = "the cluster has gone back to an earlier revision, as when etcd is restored";

/// A consistent read that the ledger needs. Each is answered with one resource version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Read {
    /// The version of a list of nodes, which may select none.
    NodeRevision,
    /// The highest version of any node.
    Nodes,
    /// The version of a list of pods, which may select none.
    PodRevision,
    /// The highest version of any pod on this node, or zero. If the list shows that a pod has
    /// [gone unseen](crate::Cluster::has_missed_deletion), call [`Ledger::missed_deletion`](crate::Ledger::missed_deletion) instead.
    PodsOfNode(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Freshness {
    nodes: CatchUp,
    pods: CatchUp,
    /// Our node patches that the watch has yet to show, by version.
    echoes: VecDeque<Echo>,
    /// The latest moment up to which the node watch is known to have shown everything.
    nodes_current_at: Option<Uptime>,
    node_wait: Option<NodeWait>,
    /// By the plural of their kind, with the error and until when it counts.
    failing_watches: BTreeMap<String, (WatchFailure, Uptime)>,
    /// Why everything must be listed again.
    doubt: Option<String>,
    lists: u32,
    may_list_at: Uptime,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Echo {
    version: u64,
    sent_at: Uptime,
    answered_at: Uptime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct NodeWait {
    since: Uptime,
    /// The version of our last patch at that time.
    must_see: u64,
    /// Whether the decision that is being admitted has been kept waiting.
    goes_on: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum WatchFailure {
    /// Proxies drop idle connections all the time, so that means little.
    Dropped,
    /// It cannot be opened again.
    Refused(String),
}

impl Freshness {
    /// Takes in what a watch has delivered. Returns whether that ends a wait.
    pub(super) fn observe(&mut self, input: &Input, now: Uptime) -> bool {
        match input {
            Input::Nodes(update) => {
                let caught_up = follow(&mut self.nodes, update, LIST_COST_OF_A_NODE, now);
                let awaited = self.node_wait.is_some() && !self.echoes.is_empty();
                if matches!(update, Update::Listed(_)) {
                    self.echoes.clear();
                }
                self.take_echoes();
                self.failing_watches.remove("nodes").is_some() || caught_up || awaited
            }
            Input::Pods(update) => {
                follow(&mut self.pods, update, LIST_COST_OF_A_POD, now)
                    | self.failing_watches.remove("pods").is_some()
            }
            _ => false,
        }
    }

    /// A patch that was sent at `sent_at` has given a node this version.
    pub(super) fn node_patched(&mut self, version: &str, sent_at: Uptime, now: Uptime) {
        let version = number(version);
        let position = self.echoes.partition_point(|echo| echo.version < version);
        self.echoes.insert(position, Echo { version, sent_at, answered_at: now });
        self.take_echoes();
    }

    fn take_echoes(&mut self) {
        while let Some(echo) = self.echoes.pop_front_if(|echo| echo.version <= self.nodes.position) {
            self.nodes_current_at = self.nodes_current_at.max(Some(echo.sent_at));
        }
    }

    pub(super) fn may_start_node(&mut self, now: Uptime) -> bool {
        let must_see = self.echoes.back().map_or(0, |echo| echo.version);
        let wait = self.node_wait.get_or_insert(NodeWait { since: now, must_see, goes_on: false });
        let has_shown_our_patches = self.echoes.front().is_none_or(|echo| echo.version > wait.must_see);
        let is_recent = self.nodes_current_at.is_some_and(|at| wait.since <= at + RECENT);
        let is_current =
            has_shown_our_patches && (is_recent || self.nodes.has_caught_up(ALL_NODES, NO_FENCE));
        if is_current && !is_recent {
            self.nodes_current_at = Some(wait.since);
            self.nodes.end_wait(ALL_NODES);
        }
        wait.goes_on = !is_current;
        is_current && self.refused_watch(now, |kind| DECISIVE_KINDS.contains(&kind)).is_none()
    }

    pub(super) fn may_fail_node(&mut self, node: &str, now: Uptime) -> bool {
        let may = self.pods.has_caught_up(node, NO_FENCE) && self.may_start_node(now);
        if may {
            self.pods.end_wait(node);
        }
        may
    }

    pub(super) fn want_fence(&mut self, node: &str, token: &str) {
        self.pods.has_caught_up(node, token);
    }

    pub(super) fn passed_fences(&self) -> Vec<Input> {
        let fences = self.pods.caught_up().filter(|(_, purpose)| *purpose != NO_FENCE);
        fences.map(|(node, token)| Input::Fenced { node: node.clone(), token: token.clone() }).collect()
    }

    /// Ends a decision. Returns the reads that its waits need.
    pub(super) fn reads(&mut self, now: Uptime, alarm: &mut Alarm) -> Vec<Read> {
        self.node_wait.take_if(|wait| !std::mem::take(&mut wait.goes_on));
        self.failing_watches.retain(|_, (_, until)| !alarm.is_due(*until, now));
        let (nodes, pods) = (self.nodes.next(now, alarm), self.pods.next(now, alarm));
        let owed_since = self.echoes.front().map(|echo| echo.answered_at.max(self.nodes.moved_at));
        if nodes.is_silent || owed_since.is_some_and(|since| alarm.is_due(since + SILENT_AFTER, now)) {
            self.doubt("the watch of nodes has gone silent");
        } else if pods.is_silent {
            self.doubt("the watch of pods has gone silent");
        }
        let reads = [
            nodes.read_revision.then_some(Read::NodeRevision),
            nodes.list.map(|_| Read::Nodes),
            pods.read_revision.then_some(Read::PodRevision),
            pods.list.map(Read::PodsOfNode),
        ];
        reads.into_iter().flatten().collect()
    }

    pub(super) fn settle_read(&mut self, read: &Read, answer: Result<u64, &WriteError>, now: Uptime) {
        let watch =
            if matches!(read, Read::NodeRevision | Read::Nodes) { &mut self.nodes } else { &mut self.pods };
        if matches!(read, Read::Nodes | Read::PodsOfNode(_)) {
            watch.list_read(answer, now);
        } else if answer.is_ok_and(|revision| revision < watch.position_when_asked) {
            watch.revision_read(Err(&WriteError::new(None, RESTORED)), now);
            self.doubt(RESTORED);
        } else {
            watch.revision_read(answer, now);
        }
    }

    /// A list of a node's pods lacks one that the watch has not shown as deleted, so it owes at least one change.
    pub(super) fn missed_deletion(&mut self, now: Uptime) {
        self.pods.list_read(Ok(self.pods.position.saturating_add(1)), now);
    }

    pub(super) fn watch_dropped(&mut self, kind: &str, now: Uptime) {
        self.failing_watches.entry(kind.into()).or_insert((WatchFailure::Dropped, now + WATCH_FAILURE_LASTS));
    }

    /// Returns a message if the failure is new.
    pub(super) fn watch_failed(&mut self, kind: &str, error: &WriteError, now: Uptime) -> Option<String> {
        // The watches would go on from where they were, and miss it if etcd has been restored meanwhile.
        if kind == "nodes" && error.code.is_none_or(|code| code >= 500) {
            self.may_list_at = now;
            self.doubt("the API server has been out of reach");
        }
        let message = format!("cannot watch {kind}: {}", error.message);
        let is_known = self.refused_watch(now, |other| other == kind) == Some(&message);
        let until = now + WATCH_FAILURE_LASTS + error.retry_after.unwrap_or_default();
        self.failing_watches.insert(kind.into(), (WatchFailure::Refused(message.clone()), until));
        (!is_known).then_some(message)
    }

    fn refused_watch(&self, now: Uptime, counts: impl Fn(&str) -> bool) -> Option<&String> {
        self.failing_watches.iter().find_map(|(kind, (failure, until))| match failure {
            WatchFailure::Refused(message) if now < *until && counts(kind) => Some(message),
            _ => None,
        })
    }

    /// Whether the view of nodes or pods is known to be stale, which is no ground for touching either.
    pub(super) fn is_blind(&self, now: Uptime) -> bool {
        let is_failing = |kind| self.failing_watches.get(kind).is_some_and(|(_, until)| now < *until);
        self.doubt.is_some() || is_failing("nodes") || is_failing("pods")
    }

    /// What status should give as the reason why nodes wait, if it is the view.
    pub(super) fn trouble(&self, now: Uptime) -> Option<String> {
        let matters = |kind: &str| ["nodes", "pods"].contains(&kind) || DECISIVE_KINDS.contains(&kind);
        let failed_read = [("nodes", &self.nodes), ("pods", &self.pods)]
            .into_iter()
            .find_map(|(kind, watch)| Some(format!("cannot list {kind}: {}", watch.error.as_ref()?)));
        self.doubt.clone().or_else(|| self.refused_watch(now, matters).cloned()).or(failed_read)
    }

    pub(super) fn doubt(&mut self, cause: &str) {
        self.doubt.get_or_insert_with(|| cause.into());
    }

    /// Whether everything is due to be listed again.
    pub(super) fn must_list_again(&self, now: Uptime, alarm: &mut Alarm) -> bool {
        self.doubt.is_some() && alarm.is_due(self.may_list_at, now)
    }

    /// Forgets all that rested on the old watches. Returns why they were given up.
    pub(super) fn list_again(&mut self, now: Uptime) -> Option<String> {
        let is_repeat = now < self.may_list_at + LISTS_FORGOTTEN_AFTER;
        self.lists = if is_repeat { self.lists.saturating_add(1) } else { 1 };
        self.may_list_at = now + BETWEEN_LISTS.pause(self.lists, self.nodes.position);
        self.nodes.listed(0, now);
        self.pods.listed(0, now);
        self.echoes.clear();
        self.node_wait = None;
        self.nodes_current_at = None;
        self.failing_watches.clear();
        self.doubt.take()
    }
}

/// Returns whether a wait has ended.
fn follow<T: Named>(watch: &mut CatchUp, update: &Update<T>, cost_of_one: Duration, now: Uptime) -> bool {
    match update {
        Update::Applied(object) | Update::Deleted(object) => {
            watch.delivered(number(object.resource_version()), now)
        }
        Update::Listed(all) => {
            watch.list_cost = cost_of_one.saturating_mul(all.len().try_into().unwrap_or(u32::MAX));
            watch.listed(all.iter().map(|object| number(object.resource_version())).max().unwrap_or(0), now);
            false
        }
    }
}

/// Kubernetes promises that the versions of one kind are numbers that grow.
fn number(version: &str) -> u64 {
    version.parse().unwrap_or(0)
}
