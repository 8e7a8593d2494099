//! Pulling the new images while a node is still in service, and only on the nodes that are next.

use std::collections::BTreeMap;

use gpu_driver_api::Reason;

use crate::context::Context;
use crate::fleet::{Member, MemberIndex, Need, Pull};
use crate::outcome::Action;
use crate::rollout::Gate;
use crate::verdict::Verdict;

/// Once this many nodes of a pool cannot pull, the image is taken to be at fault and no more nodes try.
const MOST_PULL_FAILURES: usize = 3;

pub(super) struct PrePulls<'c, 'a> {
    gate: &'c Gate<'a>,
    enabled: bool,
    /// How many more nodes may start to pull.
    remaining: usize,
    failures_by_pool: BTreeMap<&'a str, usize>,
}

impl<'c, 'a> PrePulls<'c, 'a> {
    /// At most `limit` queued nodes are pulling, or have their images and wait for a slot.
    pub(super) fn new(cx: Context<'_, 'a>, gate: &'c Gate<'a>, limit: usize, queue: &[MemberIndex]) -> Self {
        // A rollback returns to images that the nodes have already run.
        let enabled = cx.policy.pre_pull && !gate.rolling_back;
        let mut pulls = Self { gate, enabled, remaining: limit, failures_by_pool: BTreeMap::new() };
        if enabled {
            for member in queue.iter().map(|index| cx.fleet.member(*index)) {
                match member.pull {
                    Pull::Pulling => pulls.remaining = pulls.remaining.saturating_sub(1),
                    Pull::Failed(_) => *pulls.failures_by_pool.entry(member.pool).or_default() += 1,
                    Pull::NotStarted | Pull::Done => {}
                }
            }
        }
        pulls
    }

    /// Counts a node that has its images and will take the next slot, so one fewer behind it need pull yet.
    pub(super) fn count_ready_node(&mut self) {
        self.remaining = self.remaining.saturating_sub(1);
    }

    /// Takes back the count of nodes that turn out not to be next, or they would keep all others from pulling.
    pub(super) fn forget_ready_nodes(&mut self, nodes: usize) {
        self.remaining = self.remaining.saturating_add(nodes);
    }

    /// Once one node of a batch may pull, all that start with it may. Those that have their images would
    /// otherwise wait for ever, or go without the others.
    pub(super) fn make_room_for(&mut self, batch: impl Iterator<Item = &'a Member<'a>>) {
        if !self.enabled {
            return;
        }
        let pulls: Vec<_> = batch.map(|member| member.pull).collect();
        if self.remaining > 0 || pulls.iter().any(|pull| *pull != Pull::NotStarted) {
            let uncounted = pulls.iter().filter(|pull| matches!(pull, Pull::NotStarted | Pull::Done));
            self.remaining = self.remaining.max(uncounted.count());
        }
    }

    /// What the node waits for until it has its images, or `None` if it has them or needs none.
    pub(super) fn wait_for(&mut self, member: &Member<'a>) -> Option<Verdict<'a>> {
        if !self.enabled || member.need == Need::None {
            return None;
        }
        match member.pull {
            Pull::Done => None,
            Pull::Failed(cause) => Some(Verdict::wait_with(Reason::ImagePullFailed, cause)),
            Pull::Pulling => Some(Verdict::wait(Reason::PrePulling)),
            Pull::NotStarted => Some(self.start_if_next(member)),
        }
    }

    fn start_if_next(&mut self, member: &Member<'a>) -> Verdict<'a> {
        let failures = self.failures_by_pool.get(member.pool).copied().unwrap_or(0);
        if failures >= MOST_PULL_FAILURES {
            return Verdict::wait_with(
                Reason::WaitingForSlot,
                "other nodes of its pool cannot pull the new images",
            );
        }
        if self.remaining == 0 || member.backing_off || self.gate.closed == Some(Reason::Halted) {
            return Verdict::wait(Reason::WaitingForSlot);
        }
        self.remaining -= 1;
        Verdict::wait(Reason::PrePulling).doing(Action::PrePull)
    }
}
