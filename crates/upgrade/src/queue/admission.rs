//! Whether a queued node starts now, and if not, why it waits.

use gpu_driver_api::Reason;
use gpu_driver_model::Phase;

use super::idle;
use super::pre_pull::PrePulls;
use crate::budget::Budget;
use crate::context::Context;
use crate::fleet::{Member, MemberIndex, Need};
use crate::outcome::Action;
use crate::rollout::Gate;
use crate::verdict::Verdict;

/// What became of a queued node.
pub(crate) enum Turn<'a> {
    /// It has been given a slot.
    Starts,
    Waits(Verdict<'a>),
    /// It waits for its jobs to end by themselves, and should be tainted so that no new ones come.
    WaitsForIdle(Verdict<'a>),
}

/// Decides for each node of the queue in turn. Nodes ahead use up the slots and image pulls.
pub(crate) struct Admission<'c, 'a> {
    cx: Context<'c, 'a>,
    gate: &'c Gate<'a>,
    pre_pulls: PrePulls<'c, 'a>,
}

impl<'c, 'a> Admission<'c, 'a> {
    pub(crate) fn new(
        cx: Context<'c, 'a>,
        gate: &'c Gate<'a>,
        budget: &Budget,
        queue: &[MemberIndex],
    ) -> Self {
        Self { cx, gate, pre_pulls: PrePulls::new(cx, gate, budget.most_at_once(), queue) }
    }

    /// Applies the rules in order. The first that stops the node is the reason that status shows.
    pub(crate) fn decide(&mut self, member: &Member<'a>, budget: &mut Budget<'_, 'a>) -> Turn<'a> {
        if member.settling {
            return Turn::Waits(Verdict::wait(Reason::WaitingForSlot));
        }
        if let Some(reason) = self.gate.behind_canaries(member) {
            return Turn::Waits(Verdict::wait(self.gate.closed.unwrap_or(reason)));
        }
        if let Some(verdict) = self.discard_unstarted_pod(member) {
            return Turn::Waits(verdict);
        }
        if let Some(verdict) = self.wait_for_images(member) {
            return Turn::Waits(verdict);
        }
        if let Some(reason) = self.gate.closed {
            self.pre_pulls.count_ready_node();
            return Turn::Waits(Verdict::wait(reason));
        }
        if let Some(verdict) = idle::let_jobs_end(self.cx, self.gate, member) {
            return Turn::WaitsForIdle(verdict);
        }
        if member.backing_off {
            return Turn::Waits(Verdict::wait(Reason::WriteFailed));
        }
        self.take_slot(member, budget)
    }

    /// An outdated driver pod that never started serves nobody, so it is deleted without a slot or a cordon.
    /// Correcting a mistyped first install then takes effect on all nodes at once.
    fn discard_unstarted_pod(&self, member: &Member<'a>) -> Option<Verdict<'a>> {
        let pod = member.live_pod().filter(|pod| pod.phase == Phase::Pending)?;
        let may_discard = matches!(member.need, Need::Refresh | Need::Restart | Need::Reinstall)
            && self.gate.closed.is_none()
            && !member.standing.is_asked_to_empty()
            && self.cx.is_idle(member);
        may_discard.then(|| Verdict::wait(Reason::Restarting).doing(Action::Discard(pod)))
    }

    /// Images are pulled even while no node may start, so that a bad tag shows before a window opens. The
    /// reason given is then why no node may start, unless the pull has failed.
    fn wait_for_images(&mut self, member: &Member<'a>) -> Option<Verdict<'a>> {
        let verdict = self.pre_pulls.wait_for(member)?;
        match self.gate.closed {
            Some(reason) if verdict.reason != Reason::ImagePullFailed => Some(Verdict { reason, ..verdict }),
            _ => Some(verdict),
        }
    }

    fn take_slot(&mut self, member: &Member<'a>, budget: &mut Budget<'_, 'a>) -> Turn<'a> {
        let Err(reason) = budget.take_slot(member) else { return Turn::Starts };
        // If only this node's zone is full, a node behind it may start first and so needs its images.
        if reason != Reason::TopologyBudget {
            self.pre_pulls.count_ready_node();
        }
        Turn::Waits(Verdict::wait(reason))
    }
}
