//! Whether a queued node starts now, and if not, why it waits.

use gpu_driver_api::Reason;
use gpu_driver_model::Phase;

use super::batches::Batches;
use super::jobs::Jobs;
use super::pre_pull::PrePulls;
use super::{first_install, idle};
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
    pub(super) cx: Context<'c, 'a>,
    gate: &'c Gate<'a>,
    jobs: &'c Jobs<'c>,
    pub(super) pre_pulls: PrePulls<'c, 'a>,
    /// What the budget will be once the upgrades under way have finished. Worked out when a batch first asks.
    pub(super) eventual: Option<Budget<'c, 'a>>,
    idle_node_is_pulling: bool,
}

impl<'c, 'a> Admission<'c, 'a> {
    pub(crate) fn new(
        cx: Context<'c, 'a>,
        gate: &'c Gate<'a>,
        jobs: &'c Jobs<'c>,
        budget: &Budget,
        queue: &[MemberIndex],
    ) -> Self {
        let pre_pulls = PrePulls::new(cx, gate, budget.most_at_once(), queue);
        Self { cx, gate, jobs, pre_pulls, eventual: None, idle_node_is_pulling: false }
    }

    /// Gives each node of the queue its turn. The nodes of a batch all have theirs with the first of them.
    pub(crate) fn run(
        mut self,
        queue: &[MemberIndex],
        mut batches: Batches,
        budget: &mut Budget<'_, 'a>,
        mut report: impl FnMut(MemberIndex, Turn<'a>),
    ) {
        for &index in queue {
            match batches.take(index) {
                None => report(index, self.decide(index, budget)),
                Some(batch) if batch.nodes.is_empty() => {}
                Some(batch) => self
                    .decide_batch(&batch, budget)
                    .into_iter()
                    .for_each(|(index, turn)| report(index, turn)),
            }
        }
    }

    fn decide(&mut self, index: MemberIndex, budget: &mut Budget<'_, 'a>) -> Turn<'a> {
        let member = self.cx.fleet.member(index);
        match self.why_not_now(member) {
            Some(turn) => {
                let is_pulling =
                    matches!(&turn, Turn::Waits(verdict) if verdict.reason == Reason::PrePulling);
                self.idle_node_is_pulling |= is_pulling && !self.jobs.is_busy(index);
                turn
            }
            None if self.is_behind_idle_node(&[index]) => Turn::Waits(Verdict::wait(Reason::WaitingForSlot)),
            None => self.take_slot(member, budget),
        }
    }

    /// Whether jobs would be evicted from these nodes onto an idle one that has yet to get its images.
    pub(super) fn is_behind_idle_node(&self, nodes: &[MemberIndex]) -> bool {
        self.idle_node_is_pulling && nodes.iter().any(|index| self.jobs.is_busy(*index))
    }

    /// Applies every rule but the budget, in order. The first that stops the node is the reason that status shows.
    pub(super) fn why_not_now(&mut self, member: &Member<'a>) -> Option<Turn<'a>> {
        if member.settling {
            return Some(Turn::Waits(Verdict::wait(Reason::WaitingForSlot)));
        }
        if let Some(reason) = self.gate.behind_canaries(member) {
            return Some(Turn::Waits(Verdict::wait(self.gate.closed_to(self.cx, member).unwrap_or(reason))));
        }
        if let Some(verdict) = self.discard_unstarted_pod(member) {
            return Some(Turn::Waits(verdict));
        }
        if let Some(verdict) = self.wait_for_images(member) {
            return Some(Turn::Waits(verdict));
        }
        if let Some(reason) = self.gate.closed_to(self.cx, member) {
            self.pre_pulls.count_ready_node();
            return Some(Turn::Waits(Verdict::wait(reason)));
        }
        if let Some(verdict) = idle::let_jobs_end(self.cx, self.gate, member) {
            return Some(Turn::WaitsForIdle(verdict));
        }
        if member.backing_off {
            return Some(Turn::Waits(Verdict::wait(Reason::WriteFailed)));
        }
        None
    }

    /// An outdated driver pod that never started serves nobody, so it is deleted without a slot or a cordon.
    /// Correcting a mistyped first install then takes effect on all nodes at once. So does a first install that has
    /// failed in any other way. During a trial the successor would be the same pod again.
    fn discard_unstarted_pod(&self, member: &Member<'a>) -> Option<Verdict<'a>> {
        let has_failed = || first_install::failure(self.cx, member).is_some();
        let pod = member.live_pod().filter(|pod| pod.phase == Phase::Pending || has_failed())?;
        let may_discard = matches!(member.need, Need::Refresh | Need::Restart | Need::Reinstall)
            && self.gate.closed_to(self.cx, member).is_none()
            && !member.on_trial
            && !member.standing.is_asked_to_empty()
            && self.cx.is_idle(member);
        may_discard.then(|| Verdict::wait(Reason::Restarting).doing(Action::Discard(pod)))
    }

    /// Images are pulled even while no node may start, so that a bad tag shows before a window opens. The
    /// reason given is then why no node may start, unless the pull has failed.
    fn wait_for_images(&mut self, member: &Member<'a>) -> Option<Verdict<'a>> {
        let verdict = self.pre_pulls.wait_for(member)?;
        match self.gate.closed_to(self.cx, member) {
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
