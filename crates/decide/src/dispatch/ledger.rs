//! The pace of writes.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use gpu_driver_model::Pod;

use super::failures::{FIRST_PAUSE, Failures, WriteError};
use super::fences::Fences;
use super::uptime::Uptime;
use crate::decision::{Feedback, Target, Write};
use crate::store::Input;

pub(super) const MOST_IN_FLIGHT: usize = 32;
/// A write that [only informs](Write::only_informs) waits until no node has been worked on for this long.
pub(super) const LULL: Duration = Duration::from_millis(250);
/// Without such a lull, one of those is sent in this time.
pub(super) const TRICKLE: Duration = Duration::from_millis(500);
/// How long the watches get to show the effect of a write before it is sent again.
pub(super) const ECHO: Duration = Duration::from_secs(5);
/// Counts in status are at most this much behind.
const STATUS_INTERVAL: Duration = Duration::from_secs(2);
pub(super) const FENCE_STALLS_AFTER: Duration = Duration::from_secs(60);

/// Picks the writes that may be sent now: one at a time for each object, a bounded number in all, none
/// twice for the same reading of the cluster, and none too soon after a failure.
///
/// Before each decision, give the cluster [`take_passed_fences`](Self::take_passed_fences). Decide with
/// [`feedback`](Self::feedback), send what [`admit`](Self::admit) picks, and [`settle`](Self::settle) each.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ledger {
    in_flight: BTreeMap<Target, InFlight>,
    /// The last write to each target that is still wanted.
    answered: BTreeMap<Target, Answered>,
    status_written: BTreeMap<Target, Uptime>,
    failures: Failures,
    /// The API server has asked for a pause.
    throttled_until: Option<Uptime>,
    lull_at: Option<Uptime>,
    next_trickle: Option<Uptime>,
    fences: Fences,
    fence_wanted_since: BTreeMap<Target, Uptime>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct InFlight {
    takes_slot: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Answered {
    /// See [`basis`].
    basis: String,
    at: Uptime,
}

/// What to do with a decision's writes.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Dispatch {
    /// Send these. They now count as in flight.
    pub send: Vec<Write>,
    /// When a write that was held back is due.
    pub decide_again_at: Option<Uptime>,
}

impl Dispatch {
    fn wake(&mut self, at: Option<Uptime>) {
        self.decide_again_at = self.decide_again_at.into_iter().chain(at).min();
    }
}

impl Ledger {
    /// When the work on nodes will have paused for long enough to send reports, unless more work comes first.
    pub fn lull_at(&self) -> Option<Uptime> {
        self.lull_at
    }

    /// Until when the API server has asked for no requests.
    pub fn throttled_until(&self) -> Option<Uptime> {
        self.throttled_until
    }

    /// Call this for every pod that the pod watch shows as created or changed.
    pub fn pod_seen(&mut self, pod: &Pod) {
        self.fences.seen(pod);
    }

    /// An [`Input::Fenced`] for each cordon that the pod watch has caught up with since the last call.
    pub fn take_passed_fences(&mut self, now: Uptime) -> Vec<Input> {
        self.fences.take_passed(now)
    }

    /// What the next decision must know of earlier writes.
    pub fn feedback(&self, now: Uptime) -> Feedback {
        let node = |target: &Target| if let Target::Node(name) = target { Some(name.clone()) } else { None };
        let admitting = self.in_flight.iter().filter(|(_, write)| write.takes_slot);
        let stalled = self.fence_wanted_since.iter().filter(|(_, since)| **since + FENCE_STALLS_AFTER <= now);
        let mut feedback = Feedback {
            admitting: admitting.filter_map(|(target, _)| node(target)).collect(),
            stalled_fences: stalled.filter_map(|(target, _)| node(target)).collect(),
            ..Feedback::default()
        };
        self.failures.report(&mut feedback, now);
        feedback
    }

    /// Picks the writes to send now, from all that a decision wants.
    pub fn admit(&mut self, writes: Vec<Write>, now: Uptime) -> Dispatch {
        let mut dispatch = Dispatch::default();
        if self.forget_unwanted(&writes, now) {
            // This decision still reported a failure that has just been forgotten.
            dispatch.wake(Some(now));
        }
        dispatch.wake(self.failures.next_retry(now));

        for write in writes {
            let target = write.target();
            if matches!(write, Write::Fence(..)) {
                self.fence_wanted_since.entry(target.clone()).or_insert(now);
            }
            // Status is what tells of a backlog, so it does not queue behind one.
            let is_crowded = self.in_flight.len() >= MOST_IN_FLIGHT && !matches!(target, Target::Resource(_));
            if is_crowded || self.in_flight.contains_key(&target) {
                continue;
            }
            if let Some(until) = self.held_until(&write, &target, now) {
                dispatch.wake(Some(until));
                continue;
            }
            if write.only_informs() {
                self.next_trickle = Some(now + TRICKLE);
            } else if works_on_node(&write) && self.failures.retry_at(&target).is_none() {
                self.lull_at = Some(now + LULL);
            }
            let takes_slot = matches!(write, Write::PatchNode { takes_slot: true, .. });
            self.in_flight.insert(target, InFlight { takes_slot });
            dispatch.send.push(write);
        }
        self.fences.close(now);
        dispatch
    }

    /// Drops what is known of writes that are no longer asked for. Returns whether a failure was among it.
    fn forget_unwanted(&mut self, writes: &[Write], now: Uptime) -> bool {
        let wanted: HashSet<_> = writes.iter().map(Write::target).collect();
        self.answered.retain(|target, answered| wanted.contains(target) && now < answered.at + ECHO);
        self.status_written.retain(|_, at| now < *at + STATUS_INTERVAL);
        self.fence_wanted_since.retain(|target, _| wanted.contains(target));
        self.failures
            .forget_unless(|target| wanted.contains(target) || self.in_flight.contains_key(target), now)
    }

    /// Until when a write must wait, if it must.
    fn held_until(&mut self, write: &Write, target: &Target, now: Uptime) -> Option<Uptime> {
        let repeats = self.answered.get(target).filter(|last| last.basis == basis(write));
        let can_wait = matches!(write, Write::SetStatus { urgent: false, .. });
        let waits = [
            repeats.map(|last| last.at + ECHO),
            self.status_written.get(target).filter(|_| can_wait).map(|at| *at + STATUS_INTERVAL),
            self.failures.retry_at(target),
            self.lull_at.min(self.next_trickle).filter(|_| write.only_informs()),
            self.throttled_until,
        ];
        let longest = waits.into_iter().flatten().max().filter(|until| now < *until);
        match write {
            Write::Fence(pod, token) if longest.is_none() => self.fences.share(pod, token, now),
            _ => longest,
        }
    }

    /// Records the answer to a write. Returns a message for the log if it has just begun to fail.
    ///
    /// A node patch whose answer was lost may still have been made: read the node back first.
    pub fn settle(&mut self, write: &Write, error: Option<&WriteError>, now: Uptime) -> Option<String> {
        let target = write.target();
        self.in_flight.remove(&target);
        if let Write::Fence(pod, token) = write {
            self.fences.answered(pod, token, error.is_none());
        }
        match error {
            None => self.note_success(write, &target, now),
            Some(error) if error.is_outdated(write) => {}
            Some(error) => return self.note_failure(write, error, now),
        }
        self.failures.forget(&target);
        self.answered.insert(target, Answered { basis: basis(write), at: now });
        None
    }

    fn note_success(&mut self, write: &Write, target: &Target, now: Uptime) {
        match write {
            Write::PatchNode { .. } => _ = self.fence_wanted_since.remove(target),
            Write::SetStatus { .. } => _ = self.status_written.insert(target.clone(), now),
            _ => {}
        }
        if works_on_node(write) {
            self.lull_at = Some(now + LULL);
        }
    }

    fn note_failure(&mut self, write: &Write, error: &WriteError, now: Uptime) -> Option<String> {
        let failing = self.failures.record(write, error, now);
        if error.is_throttling() {
            self.throttled_until =
                self.throttled_until.max(Some(now + error.retry_after.unwrap_or(FIRST_PAUSE)));
        }
        if error.code.is_none() {
            // An API server that cannot be reached is not having a lull.
            self.lull_at = self.lull_at.max(Some(failing.retry_at + LULL));
        }
        (failing.count == 1).then(|| failing.message.clone())
    }
}

/// The reading of the cluster that a write rests on. Two writes to one target with the same basis are
/// one and the same, or the second would conflict with the first.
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
