//! A node's state in its upgrade: entering the next one, running out of time, and failing.

use gpu_driver_api::{Reason, Remedy, UpgradeState};
use gpu_driver_model::{NodePatch, Pod, syntax};
use jiff::SignedDuration;

use crate::context::Context;
use crate::fleet::Member;
use crate::log::LogEntry;
use crate::maintenance::repair;
use crate::next::Next;
use crate::outcome::Transition;
use crate::progress::{Progress, deadline};
use crate::task::TaskRecord;
use crate::{pauses, trail};

/// One node while its next step is decided. Each file of this folder adds the methods of one step.
pub(super) struct NodeUpgrade<'c, 'a> {
    pub(super) cx: Context<'c, 'a>,
    pub(super) member: &'c Member<'a>,
    /// The state label, as it was read.
    pub(super) state: UpgradeState,
    /// A copy of the node's progress record. Changes to it are lost unless [`Self::record`] follows.
    pub(super) progress: Progress,
}

impl<'c, 'a> NodeUpgrade<'c, 'a> {
    pub(super) fn new(cx: Context<'c, 'a>, member: &'c Member<'a>) -> Self {
        let state = member.standing.state.unwrap_or(UpgradeState::Required);
        let progress = member.standing.progress.as_deref().cloned().unwrap_or_default();
        Self { cx, member, state, progress }
    }

    /// Whether the node's jobs must go before its driver pod does.
    pub(super) fn must_be_emptied(&self) -> bool {
        self.cx.must_be_emptied(self.member)
    }

    /// Notes that the driver pod now on the node is the one to delete, so that its successor never is.
    pub(super) fn choose_pod_to_delete(&mut self) {
        self.count_gpus();
        if self.cx.policy.checks.watches_conditions() {
            self.progress.replaced.get_or_insert(self.cx.now);
        }
        self.progress.keeps_jobs = !self.must_be_emptied();
        self.progress.gpus_dropped = false;
        self.progress.tests = None;
        let uid = self.member.live_pod().map(|pod| pod.uid.clone());
        self.progress.replace = Some(uid.unwrap_or_default());
        let ready = self.cx.validators(self.member).filter(|pod| pod.ready);
        self.progress.old_validators = ready.map(|pod| pod.uid.clone()).collect();
    }

    /// The driver pod that was chosen for deletion, if it is still there and not yet terminating.
    pub(super) fn pod_to_delete(&self) -> Option<&'a Pod> {
        self.member.live_pod().filter(|pod| self.progress.replace.as_ref() == Some(&pod.uid))
    }

    /// Adds the state label and the progress record to `patch`.
    pub(super) fn record(&self, state: UpgradeState, patch: &mut NodePatch) {
        self.progress_for(state).write(self.cx.keys(), self.member.node, state, patch);
    }

    /// Moves the node to `state`, which starts that state's deadline and clears any failure.
    pub(super) fn enter(&mut self, state: UpgradeState, next: Next<'a>) -> Next<'a> {
        self.enter_with(state, NodePatch::default(), next)
    }

    /// [`Self::enter`], with more changes in the same patch.
    pub(super) fn enter_with(
        &mut self,
        state: UpgradeState,
        mut patch: NodePatch,
        next: Next<'a>,
    ) -> Next<'a> {
        if state != self.state {
            self.progress.since = self.cx.now;
        }
        self.progress.failure = None;
        self.record(state, &mut patch);
        Next { resumes: self.state == UpgradeState::Failed, ..next.patching(patch) }
    }

    /// Whether the node has been in its state for `timeout`.
    pub(super) fn is_overdue(&self, timeout: Option<SignedDuration>) -> bool {
        deadline(self.progress.since, timeout).is_some_and(|deadline| self.cx.now >= deadline)
    }

    /// Gives `next` until the node has been in its state for `timeout`, and then fails the node. A node
    /// that has already failed still takes the next's action, so that it can recover by itself.
    pub(super) fn fail_after(
        &mut self,
        timeout: Option<SignedDuration>,
        failure: Reason,
        next: Next<'a>,
    ) -> Next<'a> {
        if self.state == UpgradeState::Failed {
            next.because(failure)
        } else if self.is_overdue(timeout) {
            self.fail(failure, next.wait.detail)
        } else {
            Next { deadline: deadline(self.progress.since, timeout), ..next }
        }
    }

    /// Labels the node as failed. It stays cordoned.
    pub(super) fn fail(&mut self, reason: Reason, detail: String) -> Next<'a> {
        if self.state == UpgradeState::Failed {
            return Next::wait_with(reason, detail);
        }
        let mut patch = NodePatch::default();
        if !self.progress.tasks.is_empty() {
            pauses::end(self.member.node, Some("true"), &mut patch);
            let further = self.further_repair(reason);
            if further.is_some() || reason == Reason::RepairFailed {
                self.progress
                    .tasks
                    .iter_mut()
                    .filter(|it| it.task.remedy().is_some())
                    .for_each(TaskRecord::finish);
            }
            if let Some(step) = further {
                self.progress.next_repair = Some(step);
                return self.enter_with(
                    self.first_emptying_state(),
                    patch,
                    Next::wait_with(Reason::Repairing, detail),
                );
            }
            self.progress.cause = syntax::one_line(&detail);
            self.log(&mut patch, |entry| entry.outcome = format!("{reason}: {}", self.progress.cause));
        }
        self.progress.failure = Some(reason);
        self.progress.since = self.cx.now;
        self.progress.retry = self.cx.fleet.release.retry.map(Into::into);
        self.record(UpgradeState::Failed, &mut patch);
        let transition =
            Transition { detail: format!("{reason}: {detail}"), ..Transition::to(UpgradeState::Failed) };
        Next::wait_with(reason, detail).announcing(patch, transition)
    }

    /// The step to try next, if a repair has not helped. With a new driver, that may be what has failed.
    fn further_repair(&self, failure: Reason) -> Option<Remedy> {
        let failed = Progress { failure: Some(failure), ..Progress::default() };
        let has_own_driver = self.progress.has_first_driver() && self.progress.is_repair();
        let is_of_other_task = self.progress.unfinished_task().is_some_and(|it| it.task.remedy().is_none());
        let has_not_helped = failure == Reason::RepairFailed
            || (has_own_driver && failed.driver_failed() && !is_of_other_task);
        let step = repair::beyond_those_tried(self.cx, self.member, Remedy::RestartPlugin);
        (has_not_helped && step != Remedy::Inspect && !self.cx.repairs_are_stopped).then_some(step)
    }

    /// Brings the node's log up to date, if it has tasks.
    pub(super) fn log(&self, patch: &mut NodePatch, edit: impl FnOnce(&mut LogEntry)) {
        let Some(started) = self.progress.started.filter(|_| !self.progress.tasks.is_empty()) else { return };
        LogEntry::edit(self.member.node, started, patch, |entry| {
            entry.tasks = self.progress.tasks.iter().map(|it| it.task.clone()).collect();
            entry.seconds = self.cx.now.duration_since(started).as_secs_f64().ceil() as u32;
            entry.evictions = trail::evicted(self.member).len().try_into().unwrap_or(u32::MAX);
            edit(entry);
        });
    }
}
