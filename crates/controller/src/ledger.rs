//! Which writes may be sent now: one at a time for each object, a bounded number in all, none twice
//! for the same reading of the cluster, none too soon after a failure, and few that only inform while
//! nodes are being worked on.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use gpu_driver_decide::{Failure, Feedback, Target, Write};
use gpu_driver_model::syntax::one_line;
use gpu_driver_node::RequestError;
use tokio::time::Instant;

use crate::fences::Fences;
use crate::requests::describe;

const MOST_IN_FLIGHT: usize = 32;
/// What only informs waits until no node has been worked on for this long.
const LULL: Duration = Duration::from_millis(250);
/// Without a lull, one node is labelled as queued in this time.
const TRICKLE: Duration = Duration::from_millis(500);
/// How long the watches get to show a write before it is sent again.
const ECHO: Duration = Duration::from_secs(5);
/// Counts in status are at most this much behind.
const STATUS_INTERVAL: Duration = Duration::from_secs(2);
const FENCE_STALLS_AFTER: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Ledger {
    /// With whether each takes a slot.
    in_flight: HashMap<Target, bool>,
    /// What the last write to each target rested on, and when it was answered.
    answered: HashMap<Target, (String, Instant)>,
    status_written: HashMap<Target, Instant>,
    failing: HashMap<Target, Failing>,
    /// The API server has asked for a pause.
    throttled_until: Option<Instant>,
    /// When the next lull begins, unless more work comes first.
    lull_at: Option<Instant>,
    next_trickle: Option<Instant>,
    pub(crate) fences: Fences,
    /// Since when each node has wanted a fence.
    unfenced: HashMap<Target, Instant>,
}

struct Failing {
    node: Option<String>,
    message: String,
    pause: Duration,
    retry_at: Instant,
}

/// Two writes to one target with the same basis are one and the same, or the second would conflict.
fn basis(write: &Write) -> String {
    match write {
        Write::PatchNode { resource_version, .. }
        | Write::DeleteDaemonSet { resource_version, .. }
        | Write::SetFinalizers { resource_version, .. }
        | Write::SetStatus { resource_version, .. } => resource_version.clone(),
        Write::PutDaemonSet(set) => set.metadata.resource_version.clone().unwrap_or_default(),
        Write::Fence(pod, token) => format!("{} {token}", pod.resource_version),
        Write::DeletePod(pod, version) => format!("{} {version:?}", pod.uid),
        Write::CreatePod(_, pod) => pod.metadata.name.clone().unwrap_or_default(),
        Write::ApplyCompanion(companion) => companion.body.to_string(),
        Write::Evict(_) | Write::DeleteCompanion(..) | Write::LabelNamespace(_) => String::new(),
    }
}

fn works_on_node(write: &Write) -> bool {
    write.node().is_some() && !write.only_informs()
}

impl Ledger {
    pub(crate) fn lull_at(&self) -> Option<Instant> {
        self.lull_at
    }

    pub(crate) fn throttled_until(&self) -> Option<Instant> {
        self.throttled_until
    }

    pub(crate) fn feedback(&self, now: Instant) -> Feedback {
        let mut feedback = Feedback::default();
        for (target, _) in self.in_flight.iter().filter(|(_, takes_slot)| **takes_slot) {
            if let Target::Node(name) = target {
                feedback.admitting.insert(name.clone());
            }
        }
        for (target, _) in self.unfenced.iter().filter(|(_, since)| **since + FENCE_STALLS_AFTER <= now) {
            if let Target::Node(name) = target {
                feedback.stalled_fences.insert(name.clone());
            }
        }
        for (target, failing) in &self.failing {
            let failure = Failure::new(failing.message.clone(), now < failing.retry_at);
            match &failing.node {
                Some(node) => feedback.nodes.insert(node.clone(), failure),
                None => feedback.objects.insert(target.clone(), failure),
            };
        }
        feedback
    }

    /// Picks the writes to send now, and says when one that was held back is due.
    pub(crate) fn admit(&mut self, writes: Vec<Write>, now: Instant) -> (Vec<Write>, Option<Instant>) {
        let wanted: HashSet<_> = writes.iter().map(Write::target).collect();
        self.answered.retain(|target, (_, at)| wanted.contains(target) && now < *at + ECHO);
        self.status_written.retain(|_, at| now < *at + STATUS_INTERVAL);
        self.unfenced.retain(|target, _| wanted.contains(target));
        for fence in writes.iter().filter(|write| matches!(write, Write::Fence(..))) {
            self.unfenced.entry(fence.target()).or_insert(now);
        }
        let failures = self.failing.len();
        self.failing.retain(|target, failing| {
            wanted.contains(target) || self.in_flight.contains_key(target) || now < failing.retry_at
        });
        // The decision that is being admitted still spoke of a failure that has just been forgotten.
        let mut due = (self.failing.len() < failures).then_some(now);
        due = due
            .into_iter()
            .chain(self.failing.values().map(|failing| failing.retry_at).filter(|at| *at > now))
            .min();

        let mut admitted = Vec::new();
        for write in writes {
            let target = write.target();
            // Status is what tells of a backlog, so it does not queue behind one.
            let crowded = self.in_flight.len() >= MOST_IN_FLIGHT && !matches!(target, Target::Resource(_));
            if crowded || self.in_flight.contains_key(&target) {
                continue;
            }
            let echo = self
                .answered
                .get(&target)
                .filter(|(last, _)| *last == basis(&write))
                .map(|(_, at)| *at + ECHO);
            let interval = self
                .status_written
                .get(&target)
                .filter(|_| matches!(write, Write::SetStatus { urgent: false, .. }))
                .map(|at| *at + STATUS_INTERVAL);
            let backoff = self.failing.get(&target).map(|failing| failing.retry_at);
            let lull = self.lull_at.min(self.next_trickle).filter(|_| write.only_informs());
            let held = [echo, interval, backoff, lull, self.throttled_until].into_iter().flatten().max();
            let held = held.filter(|at| *at > now).or_else(|| match &write {
                Write::Fence(pod, token) => self.fences.share(pod, token, now),
                _ => None,
            });
            if let Some(at) = held {
                due = Some(due.map_or(at, |due| due.min(at)));
                continue;
            }
            if write.only_informs() {
                self.next_trickle = Some(now + TRICKLE);
            } else if works_on_node(&write) && backoff.is_none() {
                self.lull_at = Some(now + LULL);
            }
            self.in_flight.insert(target, matches!(write, Write::PatchNode { takes_slot: true, .. }));
            admitted.push(write);
        }
        self.fences.close(now);
        (admitted, due)
    }

    /// Records the answer to a write. Returns its message if it has just begun to fail.
    pub(crate) fn settle(
        &mut self,
        write: &Write,
        error: Option<&RequestError>,
        now: Instant,
    ) -> Option<String> {
        let target = write.target();
        self.in_flight.remove(&target);
        if let Write::Fence(pod, token) = write {
            self.fences.answered(pod, token, error.is_none());
        }
        if error.is_none() && matches!(write, Write::PatchNode { .. }) {
            self.unfenced.remove(&target);
        }
        if error.is_none() && works_on_node(write) {
            self.lull_at = Some(now + LULL);
        }
        // A conflict, or an object that is gone, only means that the watch has news.
        let creates =
            matches!(write, Write::CreatePod(..) | Write::ApplyCompanion(_) | Write::PutDaemonSet(_));
        let is_news = |error: &&RequestError| match error.code() {
            Some(409) => !matches!(write, Write::Evict(_)),
            code => code == Some(404) && !creates,
        };
        let Some(error) = error.filter(|error| !is_news(error)) else {
            self.failing.remove(&target);
            if error.is_none() && matches!(write, Write::SetStatus { .. }) {
                self.status_written.insert(target.clone(), now);
            }
            self.answered.insert(target, (basis(write), now));
            return None;
        };

        let message = one_line(&format!("cannot {}: {error}", describe(write)));
        let before = self.failing.get(&target).map(|failing| failing.pause);
        let pause = before.map_or(FIRST_BACKOFF, |pause| (pause * 2).min(LONGEST_BACKOFF));
        let retry_at = now + pause.max(error.retry_after().unwrap_or_default());
        if error.code() == Some(429) && !message.contains("disruption budget") {
            self.throttled_until =
                self.throttled_until.max(Some(now + error.retry_after().unwrap_or(FIRST_BACKOFF)));
        }
        if error.code().is_none() {
            // An API server that cannot be reached is not having a lull.
            self.lull_at = self.lull_at.max(Some(retry_at + LULL));
        }
        self.failing.insert(
            target,
            Failing { node: write.node().map(Into::into), message: message.clone(), pause, retry_at },
        );
        before.is_none().then_some(message)
    }
}

#[cfg(test)]
mod tests {
    use gpu_driver_api::keys;
    use gpu_driver_model::{Node, NodePatch, Pod};
    use kube::core::Status;

    use super::*;

    fn patch(node: usize, version: &str) -> Write {
        Write::PatchNode {
            name: format!("n{node}"),
            resource_version: version.into(),
            patch: NodePatch::default(),
            takes_slot: true,
            transition: None,
        }
    }

    fn refusal(code: u16, retry_after: u32) -> RequestError {
        let details = serde_json::from_value(serde_json::json!({"retryAfterSeconds": retry_after})).unwrap();
        RequestError::Refused(Status::failure("no", "").with_code(code).with_details(details).boxed())
    }

    #[test]
    fn concurrency_is_bounded_and_admissions_in_flight_are_reported() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        let all = || (0..100).map(|node| patch(node, "1")).collect();
        assert_eq!(ledger.admit(all(), now).0.len(), MOST_IN_FLIGHT);
        assert_eq!(ledger.admit(all(), now).0, []);
        assert_eq!(ledger.feedback(now).admitting.len(), MOST_IN_FLIGHT);
    }

    #[test]
    fn a_write_is_not_repeated_until_the_cluster_has_been_seen_to_change() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        ledger.settle(&patch(0, "1"), Some(&refusal(409, 0)), now);
        assert_eq!(ledger.admit(vec![patch(0, "1")], now), (vec![], Some(now + ECHO)));
        assert_eq!(ledger.admit(vec![patch(0, "2")], now).0, [patch(0, "2")]);
    }

    #[test]
    fn queued_nodes_are_labelled_in_a_trickle_until_there_is_a_lull() {
        let queued = |node: usize| {
            let mut patch = NodePatch::default();
            patch.label(&Node::default(), keys::UPGRADE_STATE, Some("upgrade-required"));
            let (name, resource_version) = (format!("n{node}"), "1".into());
            Write::PatchNode { name, resource_version, patch, takes_slot: false, transition: None }
        };
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        let first = ledger.admit(vec![patch(0, "1"), queued(1), queued(2), queued(3)], now);
        assert_eq!(first, (vec![patch(0, "1"), queued(1)], Some(now + LULL)));
        let busy = now + TRICKLE;
        ledger.settle(&patch(0, "1"), None, busy);
        assert_eq!(ledger.admit(vec![queued(2), queued(3), queued(4)], busy).0, [queued(2)]);
        assert_eq!(ledger.admit(vec![queued(3), queued(4)], busy + LULL).0, [queued(3), queued(4)]);
    }

    #[test]
    fn a_fence_that_is_refused_or_lost_stalls_until_its_node_has_been_patched() {
        let mut pod = Pod::default();
        pod.node = "n0".into();
        let fence = Write::Fence((&pod).into(), "token".into());
        for error in [None, Some(refusal(403, 0))] {
            let (mut ledger, start) = (Ledger::default(), Instant::now());
            let (late, stalled) = (start + FENCE_STALLS_AFTER - FIRST_BACKOFF, start + FENCE_STALLS_AFTER);
            for now in [start, late] {
                assert!(ledger.feedback(now).stalled_fences.is_empty());
                assert_eq!(ledger.admit(vec![fence.clone()], now).0.len(), 1);
                ledger.settle(&fence, error.as_ref(), now);
            }
            let mut sent = Vec::new();
            for now in [stalled, stalled + LONGEST_BACKOFF] {
                assert!(ledger.feedback(now).stalled_fences.contains("n0"));
                sent.extend(ledger.admit(vec![patch(0, "1")], now).0);
            }
            assert_eq!(sent, [patch(0, "1")]);
            ledger.settle(&sent[0], None, stalled + LONGEST_BACKOFF);
            assert!(ledger.feedback(stalled + LONGEST_BACKOFF).stalled_fences.is_empty());
        }
    }

    #[test]
    fn an_outage_is_no_lull() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        ledger.settle(&patch(0, "1"), Some(&RequestError::TimedOut), now);
        assert_eq!(ledger.lull_at(), Some(now + FIRST_BACKOFF + LULL));
    }

    #[test]
    fn a_refusal_delays_one_node_and_throttling_delays_all() {
        let (mut ledger, now) = (Ledger::default(), Instant::now());
        assert_eq!(
            ledger.settle(&patch(0, "1"), Some(&refusal(403, 0)), now).as_deref(),
            Some("cannot patch node n0: no")
        );
        assert_eq!(
            ledger.admit(vec![patch(0, "1"), patch(1, "1")], now),
            (vec![patch(1, "1")], Some(now + FIRST_BACKOFF))
        );

        ledger.settle(&patch(1, "1"), Some(&refusal(429, 7)), now);
        assert_eq!(ledger.admit(vec![patch(2, "1")], now + Duration::from_secs(6)).0, []);
        assert_eq!(ledger.admit(vec![patch(2, "1")], now + Duration::from_secs(7)).0, [patch(2, "1")]);
    }
}
