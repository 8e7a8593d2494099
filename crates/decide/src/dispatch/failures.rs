//! Writes that keep failing, and when each may be tried again.
//!
//! Each target backs off by itself. If writes of one kind fail alike for several nodes, the cause is taken
//! to be shared, such as a policy against cordons, and only one of them is tried at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use gpu_driver_api::Reason;
use gpu_driver_model::Backoff;
use gpu_driver_model::syntax::one_line;
use gpu_driver_upgrade::Wait;

use super::error::WriteError;
use super::in_flight::Lane;
use super::uptime::{Alarm, Uptime};
use crate::decision::{Failure, Feedback, Target, Write};

pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(200);
const OF_ONE_TARGET: Backoff = Backoff::new(FIRST_PAUSE, Duration::from_secs(30));
const BUDGET_FIRST_PAUSE: Duration = Duration::from_secs(1);
/// Some applications move a pod only when they see its eviction asked for, so that is repeated sooner.
const OF_BUDGET: Backoff = Backoff::new(BUDGET_FIRST_PAUSE, Duration::from_secs(10));
/// Short, because a node that the cause does not apply to may be waiting for its turn.
const OF_SHARED_CAUSE: Backoff = Backoff::new(FIRST_PAUSE, Duration::from_secs(4));
/// A cause counts as shared once this many targets have failed of it, with no success in between.
const SHARED_FROM: usize = 3;
/// Under a shared cause, a target that has not failed yet gets to go this much sooner than one that has.
const HEAD_START: Duration = Duration::from_millis(500);

/// Writes for nodes that the same policy or webhook would refuse.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Class(Kind, Lane);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Cordon,
    OtherPatch,
    Eviction,
    PodDeletion,
    PodCreation,
}

impl Class {
    pub(super) fn of(write: &Write, lane: &Lane) -> Option<Self> {
        let kind = match write {
            Write::PatchNode { takes_slot: true, .. } => Kind::Cordon,
            Write::PatchNode { .. } => Kind::OtherPatch,
            Write::Evict(_) => Kind::Eviction,
            Write::DeletePod { .. } => Kind::PodDeletion,
            Write::CreatePod(..) => Kind::PodCreation,
            _ => return None,
        };
        Some(Self(kind, lane.clone()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Failing {
    node: Option<String>,
    class: Option<Class>,
    /// `None` for a disruption budget's refusal, which the state machine reports by itself.
    reason: Option<Reason>,
    code: Option<u16>,
    message: String,
    /// How often in a row.
    count: u32,
    failed_at: Uptime,
    retry_at: Uptime,
}

/// The failures of one class since its last success.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Cause {
    code: Option<u16>,
    message: String,
    /// The first few.
    targets: BTreeSet<Target>,
    /// Tries since it has counted as shared.
    tries: u32,
    next_try: Uptime,
    /// The target that failed longest ago.
    next_in_line: Option<Target>,
}

impl Cause {
    fn is_shared(&self) -> bool {
        self.targets.len() >= SHARED_FROM
    }

    fn pause(&mut self, now: Uptime) {
        self.tries = self.tries.saturating_add(1);
        self.next_try = now + OF_SHARED_CAUSE.pause(self.tries, self.tries.into());
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Failures {
    by_target: BTreeMap<Target, Failing>,
    causes: BTreeMap<Class, Cause>,
}

impl Failures {
    /// Records a write that was refused. Returns its message if that is news.
    pub(super) fn refused(
        &mut self,
        write: &Write,
        class: Option<Class>,
        reason: Reason,
        error: &WriteError,
        now: Uptime,
    ) -> Option<String> {
        let target = write.target();
        let count = self.by_target.get(&target).map_or(0, |before| before.count).saturating_add(1);
        let (backoff, class, reason) = if error.is_from_budget() {
            (OF_BUDGET, None, None)
        } else {
            (OF_ONE_TARGET, class, Some(reason))
        };
        let pause = backoff.pause(count, seed(&target)).max(error.retry_after.unwrap_or_default());
        let message = one_line(&format!("cannot {write}: {}", error.message));
        let cause_is_known =
            class.as_ref().is_some_and(|class| self.add_to_cause(class, &target, error, now));
        let is_new_cause = self.by_target.get(&target).is_none_or(|before| before.code != error.code);
        let is_news = is_new_cause && reason.is_some() && !cause_is_known;
        let node = write.node().map(Into::into);
        let failing = Failing {
            node,
            class,
            reason,
            code: error.code,
            message: message.clone(),
            count,
            failed_at: now,
            retry_at: now + pause,
        };
        self.by_target.insert(target, failing);
        self.line_up();
        is_news.then_some(message)
    }

    /// Records a write that has succeeded, after it was undone `count` times more than is harmless.
    pub(super) fn undone(&mut self, write: &Write, count: u32, now: Uptime) -> Option<String> {
        let target = write.target();
        let message = format!(
            "cannot {write} for good: another controller or a mutating webhook keeps undoing the change"
        );
        let failing = Failing {
            node: write.node().map(Into::into),
            class: None,
            reason: Some(Reason::WriteUndone),
            code: None,
            message: message.clone(),
            count,
            failed_at: now,
            retry_at: now + OF_ONE_TARGET.pause(count, seed(&target)),
        };
        self.by_target.insert(target, failing);
        (count == 1).then_some(message)
    }

    /// Returns whether the cause was already known to be shared.
    fn add_to_cause(&mut self, class: &Class, target: &Target, error: &WriteError, now: Uptime) -> bool {
        let cause = self.causes.entry(class.clone()).or_default();
        if cause.code != error.code {
            *cause = Cause { code: error.code, ..Cause::default() };
        }
        cause.message = one_line(&error.message);
        if cause.is_shared() {
            return true;
        }
        cause.targets.insert(target.clone());
        if cause.is_shared() {
            cause.pause(now);
        }
        false
    }

    /// Call this when a write of `class` is sent, so that under a shared cause the next one waits.
    pub(super) fn sent(&mut self, class: &Class, now: Uptime) {
        if let Some(cause) = self.causes.get_mut(class).filter(|cause| cause.is_shared()) {
            cause.pause(now);
        }
    }

    pub(super) fn succeeded(&mut self, class: &Class) {
        self.causes.remove(class);
    }

    pub(super) fn forget(&mut self, target: &Target) {
        if self.by_target.remove(target).is_some() {
            self.line_up();
        }
    }

    /// Forgets the failures whose pause is over and that no longer matter. Returns whether there were any.
    pub(super) fn forget_unless(&mut self, matters: impl Fn(&Target) -> bool, now: Uptime) -> bool {
        let is_spent = |target: &&Target| !self.is_pausing(target, now) && !matters(target);
        let spent: Vec<_> = self.by_target.keys().filter(is_spent).cloned().collect();
        spent.iter().for_each(|target| self.forget(target));
        !spent.is_empty()
    }

    /// A disruption budget has changed, so the evictions that budgets refused are asked for again soon.
    pub(super) fn budget_changed(&mut self, now: Uptime) {
        for failing in self.by_target.values_mut().filter(|failing| failing.reason.is_none()) {
            failing.retry_at = failing.retry_at.min(now.max(failing.failed_at + BUDGET_FIRST_PAUSE));
        }
    }

    /// Finds who is next under each cause, and drops the causes that nobody suffers from any more.
    fn line_up(&mut self) {
        self.causes.retain(|class, cause| {
            let of_class = self.by_target.iter().filter(|(_, failing)| failing.class.as_ref() == Some(class));
            cause.next_in_line =
                of_class.min_by_key(|(_, it)| it.failed_at).map(|(target, _)| target.clone());
            cause.next_in_line.is_some()
        });
    }

    fn shared_cause(&self, class: Option<&Class>) -> Option<&Cause> {
        self.causes.get(class?).filter(|cause| cause.is_shared())
    }

    pub(super) fn has_failed(&self, target: &Target) -> bool {
        self.by_target.contains_key(target)
    }

    /// When a target that has failed may be tried again. `None` while others are ahead of it in line.
    fn retry_at(&self, target: &Target, failing: &Failing) -> Option<Uptime> {
        match self.shared_cause(failing.class.as_ref()) {
            None => Some(failing.retry_at),
            Some(cause) if cause.next_in_line.as_ref() == Some(target) => {
                Some(failing.retry_at.max(cause.next_try + HEAD_START))
            }
            Some(_) => None,
        }
    }

    /// Whether a target must wait because of its own last failure.
    pub(super) fn is_pausing(&self, target: &Target, now: Uptime) -> bool {
        self.by_target
            .get(target)
            .is_some_and(|failing| self.retry_at(target, failing).is_none_or(|at| now < at))
    }

    /// Why a write must wait, if that is because others of its class have failed.
    pub(super) fn held_by_cause(
        &self,
        class: Option<&Class>,
        now: Uptime,
        alarm: &mut Alarm,
    ) -> Option<Failure> {
        let cause = self.shared_cause(class).filter(|cause| !alarm.is_due(cause.next_try, now))?;
        let message = format!("the same write is refused for other nodes: {}", cause.message);
        Some(Failure::new(message, false))
    }

    /// Sets the alarm for the end of the next pause.
    pub(super) fn wake(&self, now: Uptime, alarm: &mut Alarm) {
        for at in self.by_target.iter().filter_map(|(target, failing)| self.retry_at(target, failing)) {
            alarm.is_due(at, now);
        }
    }

    pub(super) fn report(&self, feedback: &mut Feedback, now: Uptime) {
        for (target, failing) in &self.by_target {
            let Some(reason) = failing.reason else { continue };
            let failure = Failure {
                wait: Wait::new(reason, &*failing.message),
                backing_off: self.is_pausing(target, now),
                is_denied: matches!(failing.code, Some(400 | 403 | 422)),
            };
            match &failing.node {
                Some(node) => feedback.nodes.insert(node.clone(), failure),
                None => feedback.objects.insert(target.clone(), failure),
            };
        }
    }
}

/// Each target gets its own jitter, so that writes which failed together are not retried together.
fn seed(target: &Target) -> u64 {
    let mut hasher = DefaultHasher::new();
    target.hash(&mut hasher);
    hasher.finish()
}
