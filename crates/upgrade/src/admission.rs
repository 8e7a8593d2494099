//! The queue: who may join it, in which order, and who starts now.

use std::collections::BTreeMap;

use gpu_driver_api::{Reason, UpgradeState, keys};
use gpu_driver_model::{NodePatch, Phase};

use crate::budget::Budget;
use crate::emptying::name;
use crate::progress::{Progress, deadline, release};
use crate::rollout::Gate;
use crate::walk::{Context, Verdict, Walk};
use crate::{Action, Member, Mode, Need, Pull};

/// Once this many nodes of a pool cannot pull, the fault is taken to be the image's, not theirs.
const MOST_PULL_FAILURES: usize = 3;

/// Why a node that wants an upgrade cannot have one, whatever the budget.
pub(crate) fn bar<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Verdict<'a>> {
    // Before the holds, one of which is the autoscaler's own taint.
    if member.standing.being_removed {
        return Some(Verdict::wait(Reason::NodeBeingRemoved, ""));
    }
    if let Some(hold) = member.hold.or(cx.fleet.hold) {
        return Some(Verdict::wait(hold.reason, &*hold.detail));
    }
    let reason = match member.standing {
        _ if member.node.not_ready => Reason::NodeNotReady,
        standing if standing.skip => Reason::Skipped,
        _ => cx.refusal(member)?,
    };
    Some(if reason == Reason::WaitingForIdle {
        waiting_for_idle(cx, member)
    } else {
        Verdict::wait(reason, "")
    })
}

fn waiting_for_idle<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Verdict<'a> {
    Verdict::wait(
        Reason::WaitingForIdle,
        format!("waiting for {} to end", name(&cx.gpu_pods(member).collect::<Vec<_>>())),
    )
}

/// What shows that a node is queued, or nothing if that is on it already. `busy` taints it.
pub(crate) fn queue_patch(cx: Context, member: &Member, busy: bool) -> Option<NodePatch> {
    let (node, standing) = (member.node, member.standing);
    let tainted = standing.progress.as_ref().and_then(|progress| progress.tainted);
    let keeps_taint = cx.policy.wait_for_idle.is_some() && !standing.skip && (busy || tainted.is_some());
    let in_order = match cx.policy.mode {
        Mode::Automatic => {
            standing.state == Some(UpgradeState::Required)
                && standing.progress.is_some()
                && tainted.is_some() == keeps_taint
        }
        _ => standing.state.is_none() && !standing.has_traces,
    };
    if in_order {
        return None;
    }
    let mut patch = release(node, standing);
    if cx.policy.mode != Mode::Automatic {
        patch.label(node, keys::UPGRADE_STATE, None);
        return Some(patch);
    }
    if standing.queued_by_hand() && member.need == Need::None {
        patch.annotate(node, keys::UPGRADE_REQUESTED, Some("true"));
    }
    let since = standing.progress.as_ref().map_or(cx.now, |progress| progress.since);
    let tainted = tainted.or(Some(cx.now)).filter(|_| keeps_taint);
    Progress { since, tainted, ..Progress::default() }.write(node, UpgradeState::Required, &mut patch);
    patch.taint(node, keys::WAITING_FOR_IDLE_TAINT, tainted.map(|_| "PreferNoSchedule"));
    Some(patch)
}

/// What became of a queued node.
pub(crate) enum Turn<'a> {
    Admitted(Verdict<'a>),
    Waits(Verdict<'a>),
    /// It waits to run empty, and should be tainted.
    Busy(Verdict<'a>),
}

/// Goes through the queue once.
pub(crate) struct Admission<'c, 'a> {
    cx: Context<'c, 'a>,
    gate: &'c Gate<'a>,
    /// How many more nodes may pull ahead of their turn.
    pulls_left: usize,
    pull_failures: BTreeMap<&'a str, usize>,
}

impl<'c, 'a> Admission<'c, 'a> {
    pub(crate) fn new(cx: Context<'c, 'a>, gate: &'c Gate<'a>, budget: &Budget, queue: &[usize]) -> Self {
        let mut admission = Self { cx, gate, pulls_left: budget.width(), pull_failures: BTreeMap::new() };
        for member in queue.iter().map(|index| &cx.fleet.members[*index]).filter(|_| cx.policy.pre_pull) {
            match member.pull {
                Pull::Pulling => admission.pulls_left = admission.pulls_left.saturating_sub(1),
                Pull::Failed(_) => *admission.pull_failures.entry(member.pool).or_default() += 1,
                _ => {}
            }
        }
        admission
    }

    pub(crate) fn turn(&mut self, member: &'c Member<'a>, budget: &mut Budget<'_, 'a>) -> Turn<'a> {
        let cx = self.cx;
        if member.settling {
            return Turn::Waits(Verdict::wait(Reason::WaitingForSlot, ""));
        }
        if let Some(reason) = self.gate.behind_canaries(member) {
            return Turn::Waits(Verdict::wait(self.gate.closed.unwrap_or(reason), ""));
        }
        let idle = || cx.gpu_pods(member).next().is_none();
        if let Some(pod) = member.live_pod().filter(|pod| pod.phase == Phase::Pending)
            && matches!(member.need, Need::Restart | Need::Reinstall)
            && self.gate.closed.is_none()
            && !member.standing.asks()
            && idle()
        {
            // A pod that never started has nothing to lose, so a corrected first install needs no slots.
            return Turn::Waits(Verdict::wait(Reason::Restarting, "").doing(Action::Discard(pod)));
        }
        let pulling = self.pre_pull(member);
        match (pulling, self.gate.closed) {
            // Pulling goes on behind a closed gate, so that a bad tag shows before the window opens.
            (Some(verdict), Some(reason)) if verdict.reason != Reason::ImagePullFailed => {
                return Turn::Waits(Verdict { reason, ..verdict });
            }
            (Some(verdict), _) => return Turn::Waits(verdict),
            (None, Some(reason)) => {
                self.pulls_left = self.pulls_left.saturating_sub(1);
                return Turn::Waits(Verdict::wait(reason, ""));
            }
            (None, None) => {}
        }
        let evicts = member.need >= Need::Reinstall || cx.policy.drain_on_restart;
        if cx.policy.wait_for_idle.is_some()
            && evicts
            && !self.gate.rolling_back
            && !member.standing.asks()
            && !idle()
        {
            let tainted = member.standing.progress.as_ref().and_then(|progress| progress.tainted);
            let deadline = deadline(tainted.unwrap_or(cx.now), cx.policy.wait_for_idle);
            if deadline.is_none_or(|deadline| cx.now < deadline) {
                return Turn::Busy(Verdict { deadline, ..waiting_for_idle(cx, member) });
            }
        }
        if member.backing_off {
            return Turn::Waits(Verdict::wait(Reason::WriteFailed, ""));
        }
        match budget.admit(member) {
            Ok(()) => Turn::Admitted(Walk::new(cx, member).admit()),
            Err(reason) => {
                // It is ready and next in line, so the nodes behind it need not pull yet.
                if reason != Reason::TopologyBudget {
                    self.pulls_left = self.pulls_left.saturating_sub(1);
                }
                Turn::Waits(Verdict::wait(reason, ""))
            }
        }
    }

    /// What the node waits for until its images are there.
    fn pre_pull(&mut self, member: &Member<'a>) -> Option<Verdict<'a>> {
        if !self.cx.policy.pre_pull || self.gate.rolling_back || member.need == Need::None {
            return None;
        }
        let hopeless =
            self.pull_failures.get(member.pool).is_some_and(|failures| *failures >= MOST_PULL_FAILURES);
        match member.pull {
            Pull::Done => None,
            Pull::Failed(cause) => Some(Verdict::wait(Reason::ImagePullFailed, cause)),
            Pull::Pulling => Some(Verdict::wait(Reason::PrePulling, "")),
            Pull::NotStarted if hopeless => Some(Verdict::wait(
                Reason::WaitingForSlot,
                "other nodes of its pool cannot pull the new images",
            )),
            Pull::NotStarted
                if self.pulls_left == 0 || member.backing_off || self.gate.closed == Some(Reason::Halted) =>
            {
                Some(Verdict::wait(Reason::WaitingForSlot, ""))
            }
            Pull::NotStarted => {
                self.pulls_left -= 1;
                Some(Verdict::wait(Reason::PrePulling, "").doing(Action::PrePull))
            }
        }
    }
}
