//! Removing the old driver pod, and everything that must be true before that.

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_model::{NodePatch, Pod};

use super::eviction::why_not_emptiable;
use super::state::NodeUpgrade;
use crate::keys::remove_annotation;
use crate::next::Next;
use crate::outcome::Action;
use crate::policy::Mode;
use crate::progress::Progress;
use crate::work::Need;
use crate::{cordon, mode};

impl<'a> NodeUpgrade<'_, 'a> {
    /// The next step of a node whose driver pod must go, or that has been asked to be emptied.
    pub(super) fn empty_and_replace(mut self) -> Next<'a> {
        if let Some(next) = self.stop_if_blocked() {
            return next;
        }
        if let Some(next) = self.restore_cordon() {
            return next;
        }
        if let Some(next) = self.await_end_of_test() {
            return next;
        }
        if self.must_be_emptied()
            && let Some(next) = self.empty_behind_fence()
        {
            return next;
        }

        // A node that moves loses its pod by leaving its pool. Deleting the pod first would bring it back.
        let must_leave_pool = self.member.need == Need::Move && self.member.is_in_pool(self.cx.keys());
        match self.pod_to_delete() {
            Some(pod) if !must_leave_pool => self.delete_driver_pod(pod),
            _ if self.member.need != Need::None => self.commit_to_replacement(),
            _ => self.report_empty(),
        }
    }

    /// If the upgrade cannot go on, a node whose driver is untouched returns to service and to the queue.
    /// One whose driver may be gone stays cordoned and waits.
    fn stop_if_blocked(&mut self) -> Option<Next<'a>> {
        let hold = self.member.hold.cloned().map(Next::from);
        if self.progress.is_untouched() {
            let next = hold
                .or_else(|| Some(Next::wait_with(Reason::NodeClaimed, self.member.standing.claim?)))
                .or_else(|| self.reason_to_back_out().map(Next::wait))
                .or_else(|| why_not_emptiable(self.cx, self.member))?;
            Some(next.patching(self.back_to_queue()))
        } else {
            let has_job_to_spare = self.cx.spares_jobs(self.member) && !self.cx.is_idle(self.member);
            let waiting =
                || Next::wait_with(Reason::WaitingForIdle, "a GPU pod has come onto the cordoned node");
            let next = hold.or_else(|| has_job_to_spare.then(waiting))?;
            Some(self.fail_after(self.cx.policy.restart_timeout, Reason::RestartTimedOut, next))
        }
    }

    fn reason_to_back_out(&self) -> Option<Reason> {
        let standing = self.member.standing;
        if let Some(reason) = mode::forbids(self.cx, self.member) {
            Some(reason)
        } else if self.member.node.not_ready {
            Some(Reason::NodeNotReady)
        } else if standing.skip && standing.is_failed() {
            // The skip label is how a person gives up on a node that cannot be emptied.
            Some(Reason::Skipped)
        } else {
            None
        }
    }

    pub(super) fn back_to_queue(&self) -> NodePatch {
        let (node, keys) = (self.member.node, self.cx.keys());
        let mut patch = cordon::release(self.cx.profile(), node, self.member.standing);
        patch.label(node, &keys.state, None);
        if self.cx.policy.mode == Mode::Automatic {
            let queued = Progress {
                since: self.cx.now,
                driverless: self.member.is_driverless(),
                ..Progress::default()
            };
            queued.write(keys, node, UpgradeState::Required, &mut patch);
        }
        patch
    }

    /// Cordons the node again if someone has uncordoned it, since new jobs could land on it.
    pub(super) fn hold(&mut self) -> NodePatch {
        let mut patch = NodePatch::default();
        self.note_uncordon();
        cordon::hold(self.cx.profile(), self.member.node, &mut self.progress, &mut patch);
        self.cx.policy.marks.put(self.cx.keys(), self.member.node, &mut patch);
        self.record(self.state, &mut patch);
        patch
    }

    /// Pods may have come meanwhile, which a reboot must evict too.
    pub(super) fn note_uncordon(&mut self) {
        if !self.member.node.unschedulable {
            self.progress.cordoned_again = Some(self.cx.now);
        }
    }

    pub(super) fn restore_cordon(&mut self) -> Option<Next<'a>> {
        let patch = self.hold();
        let reason = self.progress.failure.unwrap_or(Reason::Evicting);
        (!patch.is_empty()).then(|| Next::wait_with(reason, "cordoning it").patching(patch))
    }

    /// Records on the node which driver pod is to go. The pod is deleted only in a later plan, so that a
    /// crash in between cannot leave a node without a driver that looks untouched.
    fn commit_to_replacement(&mut self) -> Next<'a> {
        self.choose_pod_to_delete();
        self.progress.since = self.cx.now;
        let restarting = Next::wait(Reason::Restarting);
        let patch = self.meet_requests();
        let mut next = self.enter_with(UpgradeState::PodRestartRequired, patch, restarting);
        if let Some(Action::Patch { detach, .. }) = &mut next.action {
            *detach = self.member.need == Need::Move;
        }
        next
    }

    fn delete_driver_pod(&mut self, pod: &'a Pod) -> Next<'a> {
        let detail = format!("removing pod {}", pod.name);
        let next = Next::wait_with(Reason::Restarting, detail).doing(Action::Replace(pod));
        self.fail_after(self.cx.policy.restart_timeout, Reason::RestartTimedOut, next)
    }

    /// The driver pod is current, and the node was emptied only because a person or that pod asked for it.
    /// Removing the annotation that asked tells a waiting pod to load its modules.
    fn report_empty(&mut self) -> Next<'a> {
        if self.member.has_other_work() {
            self.count_gpus();
        }
        let mut patch = self.meet_requests();
        remove_annotation(self.member.node, &self.cx.keys().safe_load, &mut patch);
        match self.progress.failure {
            // A crashing driver pod asks again at every start, which must not clear the node's failure.
            Some(failure) if self.progress.driver_failed() && self.member.due.is_empty() => {
                Next::wait(failure).patching(patch)
            }
            _ => self.enter_with(UpgradeState::PodRestartRequired, patch, Next::wait(Reason::Restarting)),
        }
    }

    /// Removes a person's request for an upgrade, which has been met once the node is empty, and takes on its tasks.
    fn meet_requests(&mut self) -> NodePatch {
        self.progress.emptied.get_or_insert(self.cx.now);
        let mut patch = NodePatch::default();
        self.take_tasks(&mut patch);
        remove_annotation(self.member.node, &self.cx.keys().requested, &mut patch);
        patch
    }
}
