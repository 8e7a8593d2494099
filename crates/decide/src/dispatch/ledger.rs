//! The pace of writes.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use gpu_driver_api::{Reason, UpgradeState, keys};
use gpu_driver_model::Node;
use k8s_openapi::api::core::v1::PodTemplateSpec;

use super::dry_runs::DryRuns;
use super::error::WriteError;
use super::failures::{Class, FIRST_PAUSE, Failures};
use super::fights::{self, Fights, HARMLESS_REPEATS};
use super::freshness::{Freshness, Read};
use super::in_flight::{Flight, InFlight, Lane};
use super::uptime::{Alarm, Uptime};
use crate::decision::{Decision, DryRun, Failure, Feedback, Target, Write};
use crate::store::Input;

/// A write that [only informs](Write::only_informs) waits until no node has been worked on for this long.
pub(super) const LULL: Duration = Duration::from_millis(250);
/// Without such a lull, one of those is sent in this time.
pub(super) const TRICKLE: Duration = Duration::from_millis(500);
/// How long the watches get to show the effect of a write before it is sent again.
pub(super) const ECHO: Duration = Duration::from_secs(5);
/// Counts in status are at most this much behind.
const STATUS_INTERVAL: Duration = Duration::from_secs(2);

/// Picks the writes that may be sent now: one at a time for each object, a bounded number in all, none
/// too soon after a failure, and none that could do harm on a view that is not known to be current.
///
/// Let it [`observe`](Self::observe) all that the watches deliver. Before each decision, give the cluster the
/// [`passed_fences`](Self::passed_fences). Decide with [`feedback`](Self::feedback), do what
/// [`admit`](Self::admit) answers, and settle each request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ledger {
    in_flight: InFlight,
    /// The last write to each target that is still wanted.
    answered: BTreeMap<Target, Answered>,
    status_written: BTreeMap<Target, Uptime>,
    /// See [`Feedback::restarting`].
    restarting: BTreeMap<String, String>,
    failures: Failures,
    /// The nodes whose writes wait because those of other nodes have failed.
    held_by_cause: BTreeMap<String, Failure>,
    fights: Fights,
    freshness: Freshness,
    dry_runs: DryRuns,
    /// The API server has asked for a pause.
    throttled_until: Option<Uptime>,
    lull_at: Option<Uptime>,
    next_trickle: Option<Uptime>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Answered {
    /// See [`basis`].
    basis: String,
    at: Uptime,
}

/// What to do about a decision.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Dispatch {
    /// Send these, and [`settle`](Ledger::settle) each. None is a [`Write::Fence`]: reads take their place.
    pub send: Vec<Write>,
    /// Make these, and [`settle_read`](Ledger::settle_read) each.
    pub reads: Vec<Read>,
    /// Try the [`dry_run_pod`](crate::Cluster::dry_run_pod) of each, and [`settle_dry_run`](Ledger::settle_dry_run).
    pub dry_runs: Vec<DryRun>,
    /// Drop the [`Cluster`](crate::Cluster) and its watches, and list everything again, for this reason.
    pub list_again: Option<String>,
    /// When something that was held back is due.
    pub decide_again_at: Option<Uptime>,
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

    /// Takes in what a watch has delivered. Returns whether something that was held back may now go on.
    pub fn observe(&mut self, input: &Input, now: Uptime) -> bool {
        if matches!(input, Input::Budgets(_)) {
            self.failures.budget_changed(now);
        }
        self.fights.observe(input);
        self.freshness.observe(input, now)
    }

    /// Takes in that the open connection of a watch has been cut. The kind is given by its plural.
    pub fn watch_dropped(&mut self, kind: &str, now: Uptime) {
        self.freshness.watch_dropped(kind, now);
    }

    /// Takes in that the watch of a kind cannot be opened, or has ended in an error. Returns a message if a person should
    /// hear of it.
    pub fn watch_failed(&mut self, kind: &str, error: &WriteError, now: Uptime) -> Option<String> {
        self.freshness.watch_failed(kind, error, now)
    }

    /// An [`Input::Fenced`] for each cordon that the pod watch has caught up with since the last decision.
    pub fn passed_fences(&self) -> Vec<Input> {
        self.freshness.passed_fences()
    }

    /// What the next decision must know of earlier requests.
    pub fn feedback(&self, now: Uptime) -> Feedback {
        let mut feedback = Feedback {
            admitting: self.in_flight.admitting().cloned().collect(),
            nodes: self.held_by_cause.clone(),
            restarting: self.restarting.clone(),
            refused_pods: self.dry_runs.refusals(),
            stale_view: self.freshness.trouble(now),
            ..Feedback::default()
        };
        self.failures.report(&mut feedback, now);
        feedback
    }

    /// Picks the requests to make now, from all that a decision wants.
    pub fn admit(&mut self, mut decision: Decision, now: Uptime) -> Dispatch {
        let (mut dispatch, mut alarm) = (Dispatch::default(), Alarm::default());
        let mut writes = std::mem::take(&mut decision.writes);
        let must_list_again = self.freshness.must_list_again(now, &mut alarm);
        if must_list_again {
            // Status says why nodes wait, in case the new lists take long or are refused.
            writes.retain(|write| matches!(write, Write::SetStatus { .. }));
            self.status_written.clear();
        }
        let forgot_failure = self.forget_unwanted(&writes, now);
        let held_before = std::mem::take(&mut self.held_by_cause);
        let trouble_before = self.freshness.trouble(now);
        for write in writes {
            if let Write::Fence(pod, token) = &write {
                self.freshness.want_fence(&pod.node, token);
                continue;
            }
            let (target, lane) = (write.target(), Lane::of(&write, &decision));
            let class = Class::of(&write, &lane);
            let may_go = !self.in_flight.contains(&target)
                && self.in_flight.has_room(&target, &lane)
                && self.has_waited_enough(&write, &target, now, &mut alarm)
                && !self.shares_a_failure(&write, class.as_ref(), now, &mut alarm)
                && self.is_known_to_be_safe(&write, &decision, now);
            if may_go {
                self.note_sent(&write, target, lane, class, now);
                dispatch.send.push(write);
            }
        }
        if must_list_again {
            // A new list might miss a cordon that is still in flight, whose slot would then look free.
            if !self.in_flight.awaits_read_back() {
                self.answered.clear();
                dispatch.list_again = self.freshness.list_again(now);
            }
            return dispatch;
        }
        dispatch.reads = self.freshness.reads(now, &mut alarm);
        dispatch.dry_runs = self.dry_runs.due(&decision.dry_runs, now, &mut alarm);
        self.failures.wake(now, &mut alarm);
        // Status must hear of any change to the reasons that this decision was given.
        if forgot_failure
            || self.held_by_cause != held_before
            || self.freshness.trouble(now) != trouble_before
        {
            alarm.set(now);
        }
        Dispatch { decide_again_at: alarm.0, ..dispatch }
    }

    /// Drops what is known of writes that are no longer asked for. Returns whether a failure was among it.
    fn forget_unwanted(&mut self, writes: &[Write], now: Uptime) -> bool {
        let wanted: HashSet<_> = writes.iter().map(Write::target).collect();
        let matters = |target: &Target| wanted.contains(target) || self.in_flight.contains(target);
        self.answered.retain(|target, _| matters(target));
        self.restarting.retain(|pod, _| matters(&Target::Pod(pod.clone())));
        self.status_written.retain(|_, at| now < *at + STATUS_INTERVAL);
        self.fights.forget_old(now);
        self.failures.forget_unless(matters, now)
    }

    fn has_waited_enough(&self, write: &Write, target: &Target, now: Uptime, alarm: &mut Alarm) -> bool {
        let repeats = self.answered.get(target).filter(|last| last.basis == basis(write));
        let can_wait = matches!(write, Write::SetStatus { urgent: false, .. });
        let waits = [
            repeats.map(|last| last.at + ECHO),
            self.status_written.get(target).filter(|_| can_wait).map(|at| *at + STATUS_INTERVAL),
            self.lull_at.min(self.next_trickle).filter(|_| write.only_informs()),
            self.throttled_until,
        ];
        let longest = waits.into_iter().flatten().max();
        longest.is_none_or(|until| alarm.is_due(until, now)) && !self.failures.is_pausing(target, now)
    }

    /// Whether it must wait because writes like it are refused for other nodes.
    fn shares_a_failure(
        &mut self,
        write: &Write,
        class: Option<&Class>,
        now: Uptime,
        alarm: &mut Alarm,
    ) -> bool {
        let Some(failure) = self.failures.held_by_cause(class, now, alarm) else { return false };
        self.held_by_cause.extend(write.node().map(|node| (node.into(), failure)));
        true
    }

    /// Whether the checks have passed that must come before a node is disturbed or failed. Those that have
    /// not are set going.
    fn is_known_to_be_safe(&mut self, write: &Write, decision: &Decision, now: Uptime) -> bool {
        let Some(node) = write.node().or(write.component_pod().map(|pod| pod.node.as_str())) else {
            return true;
        };
        if self.freshness.is_blind(now) {
            return false;
        }
        let view_is_current = match write {
            Write::PatchNode { takes_slot: true, .. } => self.freshness.may_start_node(now),
            Write::PatchNode { transition: Some((_, to)), .. } if to.state == UpgradeState::Failed => {
                self.freshness.may_fail_node(node, now)
            }
            _ => true,
        };
        let new_pods =
            decision.origin(write).filter(|_| disturbs(write)).into_iter().flat_map(|it| &it.new_pods);
        let pod_is_admitted =
            new_pods.filter(|template| !self.dry_runs.has_passed(template, now)).count() == 0;
        if !(view_is_current && pod_is_admitted) {
            // The checks take moments, and must not pass for a lull in which the whole queue is labelled.
            self.lull_at = Some(now + LULL);
        }
        view_is_current && pod_is_admitted
    }

    fn note_sent(&mut self, write: &Write, target: Target, lane: Lane, class: Option<Class>, now: Uptime) {
        if write.only_informs() {
            self.next_trickle = Some(now + TRICKLE);
        } else if works_on_node(write) && !self.failures.has_failed(&target) {
            self.lull_at = Some(now + LULL);
        }
        if let Some(class) = class {
            self.failures.sent(&class, now);
        }
        self.restarting.extend(write.component_pod().map(|pod| (pod.uid.clone(), pod.node.clone())));
        let takes_slot = matches!(write, Write::PatchNode { takes_slot: true, .. });
        self.in_flight.add(target, Flight { lane, takes_slot, sent_at: now });
    }

    /// Records the answer to a write, which for a node patch is the node. Returns a message if a person should
    /// hear of it.
    ///
    /// A node patch whose answer was lost may still have been made: read the node back first.
    pub fn settle(
        &mut self,
        write: &Write,
        answer: Result<Option<&Node>, &WriteError>,
        now: Uptime,
    ) -> Option<String> {
        let flight = self.in_flight.remove(&write.target())?;
        let class = Class::of(write, &flight.lane);
        if let (Write::PatchNode { resource_version, patch, .. }, Ok(Some(stored))) = (write, answer) {
            if stored.resource_version != *resource_version {
                self.freshness.node_patched(&stored.resource_version, flight.sent_at, now);
            }
            if let Some(change) = fights::rewritten(patch, stored) {
                return self.failures.refused(
                    write,
                    class,
                    Reason::WriteUndone,
                    &WriteError::new(Some(200), change),
                    now,
                );
            }
        }
        match answer {
            Ok(_) => self.note_success(write, class, now),
            Err(error) if error.is_outdated(write) => {
                self.note_answer(write, !creates(write), now);
                None
            }
            Err(error) => self.note_failure(write, class, error, now),
        }
    }

    fn note_success(&mut self, write: &Write, class: Option<Class>, now: Uptime) -> Option<String> {
        self.note_answer(write, matches!(write, Write::Evict(_) | Write::DeletePod { .. }), now);
        if let Some(class) = class {
            self.failures.succeeded(&class);
        }
        if matches!(write, Write::SetStatus { .. }) {
            self.status_written.insert(write.target(), now);
        }
        let excess = self.fights.record(write, now).saturating_sub(HARMLESS_REPEATS);
        if excess > 0 {
            return self.failures.undone(write, excess, now);
        }
        if works_on_node(write) {
            self.lull_at = Some(now + LULL);
        }
        None
    }

    /// `owes_news` if the answer shows that a watch has something to deliver. If it has not done so by the
    /// time that the same write is answered again, it is dead.
    fn note_answer(&mut self, write: &Write, owes_news: bool, now: Uptime) {
        let (target, basis) = (write.target(), basis(write));
        if owes_news && self.answered.get(&target).is_some_and(|last| last.basis == basis) {
            self.freshness.doubt(&format!("no watch has shown what became of the request to {write}"));
        }
        self.failures.forget(&target);
        self.answered.insert(target, Answered { basis, at: now });
    }

    fn note_failure(
        &mut self,
        write: &Write,
        class: Option<Class>,
        error: &WriteError,
        now: Uptime,
    ) -> Option<String> {
        // A request without an answer may have been carried out.
        if let Some(pod) = write.component_pod().filter(|_| error.code.is_some()) {
            self.restarting.remove(&pod.uid);
        }
        if error.is_throttling() {
            self.throttled_until =
                self.throttled_until.max(Some(now + error.retry_after.unwrap_or(FIRST_PAUSE)));
        }
        if error.code.is_none() {
            // An API server that cannot be reached is not having a lull.
            self.lull_at = self.lull_at.max(Some(now + ECHO));
        }
        self.failures.refused(write, class, Reason::WriteFailed, error, now)
    }

    /// Records the resource version that a read has found.
    pub fn settle_read(&mut self, read: &Read, answer: Result<u64, &WriteError>, now: Uptime) {
        self.freshness.settle_read(read, answer, now);
    }

    /// Settles a [`Read::PodsOfNode`] whose list has shown that the watch has yet to deliver a deletion.
    pub fn missed_deletion(&mut self, now: Uptime) {
        self.freshness.missed_deletion(now);
    }

    /// Records what admission has made of the pod that was `sent`. Returns a message if it is newly refused.
    pub fn settle_dry_run(
        &mut self,
        dry_run: &DryRun,
        sent: &PodTemplateSpec,
        answer: Result<&PodTemplateSpec, &WriteError>,
        now: Uptime,
    ) -> Option<String> {
        self.dry_runs.settle(dry_run, sent, answer, now)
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
        Write::DeletePod { pod, resource_version: version, .. } => format!("{} {version:?}", pod.uid),
        Write::CreatePod(_, pod) => pod.metadata.name.clone().unwrap_or_default(),
        Write::ApplyCompanion(companion) => companion.body.to_string(),
        Write::Share(share) => share.resource_version().into(),
        Write::Fence(..) | Write::Evict(_) | Write::DeleteCompanion(..) | Write::LabelNamespace(_) => {
            String::new()
        }
    }
}

/// A conflict on creating an object may be with one that no watch of ours shows.
fn creates(write: &Write) -> bool {
    match write {
        Write::PutDaemonSet(daemon_set) => daemon_set.metadata.resource_version.is_none(),
        _ => matches!(write, Write::CreatePod(..) | Write::ApplyCompanion(_)),
    }
}

fn works_on_node(write: &Write) -> bool {
    write.node().is_some() && !write.only_informs()
}

/// Whether it takes a node out of service or a pod off it, or pulls images for that.
fn disturbs(write: &Write) -> bool {
    match write {
        Write::PatchNode { takes_slot, patch, .. } => {
            *takes_slot || patch.new_label(keys::POOL) == Some(keys::NO_POOL)
        }
        Write::CreatePod(_, pod) => {
            pod.metadata.labels.iter().any(|labels| labels.contains_key(keys::PRE_PULL))
        }
        _ => matches!(write, Write::Evict(_) | Write::DeletePod { .. }),
    }
}
