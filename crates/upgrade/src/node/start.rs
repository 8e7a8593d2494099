//! Starting a node's upgrade, for the first time or after a failure.

use gpu_driver_api::{Reason, UpgradeState};
use gpu_driver_model::NodePatch;

use super::state::NodeUpgrade;
use super::{ailments, together};
use crate::cordon;
use crate::keys::remove_annotation;
use crate::next::Next;
use crate::outcome::Transition;
use crate::progress::Progress;
use crate::work::Need;

impl<'a> NodeUpgrade<'_, 'a> {
    pub(super) fn start_from_queue(mut self) -> Next<'a> {
        self.progress = Progress {
            started: Some(self.cx.now),
            named: self.cx.goes_next(self.member),
            driverless: self.member.is_driverless(),
            ailments: ailments::of(self.cx, self.member).into_iter().map(|(name, _)| name.into()).collect(),
            ..Progress::default()
        };
        let mut patch = NodePatch::default();
        self.member.keep_manual_request(self.cx.keys(), &mut patch);
        remove_annotation(self.member.node, &self.cx.keys().next, &mut patch);
        cordon::clear_predecessor(self.cx.profile(), self.member.node, &mut patch);
        self.cordon_and_start(patch)
    }

    /// A person retries one node by resetting its state label, or all failed nodes by giving the driver's
    /// retry annotation a new value. That leaves out those with the skip label.
    pub(super) fn is_told_to_retry(&self) -> bool {
        let retry = self.cx.fleet.release.retry;
        let annotation_is_new = retry.is_some() && self.progress.retry.as_deref() != retry;
        !self.state.in_progress()
            || (self.member.standing.is_failed() && annotation_is_new && !self.member.standing.skip)
    }

    /// Starts afresh. A driver pod that is current but does not work is replaced too.
    pub(super) fn start_again(mut self) -> Next<'a> {
        let pod_is_broken = self.member.live_pod().is_some_and(|pod| !pod.ready);
        if pod_is_broken && self.member.need == Need::None {
            self.choose_pod_to_delete();
        }
        for record in self.progress.tasks.iter_mut().filter(|it| !it.is_done) {
            *record = record.task.clone().into();
        }
        self.note_uncordon();
        let resumes = self.member.standing.is_failed();
        Next { resumes, ..self.cordon_and_start(NodePatch::default()) }
    }

    pub(super) fn note_group(&mut self) {
        if let Some(group) = together::known_group(self.cx, self.member) {
            self.progress.group = group.into();
        }
    }

    /// Cordons the node and gives it its first state, in one patch.
    fn cordon_and_start(mut self, mut patch: NodePatch) -> Next<'a> {
        let node = self.member.node;
        cordon::hold(self.cx.profile(), node, &mut self.progress, &mut patch);
        self.cx.policy.marks.put(self.cx.keys(), node, &mut patch);
        self.count_gpus();
        self.note_group();
        self.progress.tests = None;
        patch.taint(node, &self.cx.keys().waiting_for_idle, None);
        patch.taint(node, &self.cx.keys().outdated, None);
        let (state, reason) = if self.must_be_emptied() {
            (self.first_emptying_state(), Reason::Evicting)
        } else {
            if self.member.need != Need::None {
                self.choose_pod_to_delete();
            }
            (UpgradeState::PodRestartRequired, Reason::Restarting)
        };
        self.progress.failure = None;
        self.progress.cause.clear();
        self.progress.since = self.cx.now;
        self.record(state, &mut patch);
        Next::wait(reason).announcing(patch, Transition::to(state))
    }
}
