//! Preparing work while its node is still in service, and only on the nodes that are next. It takes no slot.

use std::collections::BTreeMap;

use gpu_driver_api::Reason;

use crate::entry::{Entry, Turn};
use crate::rollout::Gate;
use crate::roster::Roster;
use crate::work::Pull;

/// Once this many nodes of a pool cannot pull or build, the image is taken to be at fault and no more nodes try.
const MOST_FAILURES: usize = 3;

pub(super) struct Preparations<'a> {
    gate: &'a Gate<'a>,
    /// How many more nodes may start to pull.
    remaining: usize,
    failures_by_pool: BTreeMap<&'a str, usize>,
}

impl<'a> Preparations<'a> {
    /// At most `limit` queued nodes are pulling, or have their images and wait for a slot.
    pub(super) fn new(roster: Roster<'a>, gate: &'a Gate<'a>, limit: usize, queue: &[usize]) -> Self {
        let mut all = Self { gate, remaining: limit, failures_by_pool: BTreeMap::new() };
        for entry in roster.of(queue) {
            match all.state(entry) {
                Some(Pull::Pulling) => all.remaining = all.remaining.saturating_sub(1),
                Some(Pull::Failed(_) | Pull::BuildFailed(..)) => {
                    *all.failures_by_pool.entry(&entry.pool).or_default() += 1
                }
                _ => {}
            }
        }
        all
    }

    /// A rollback returns to images that the nodes have already run.
    fn state(&self, entry: &Entry) -> Option<Pull<'static>> {
        entry.waiting()?.preparation.filter(|_| !self.gate.rolling_back)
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
    pub(super) fn make_room_for(&mut self, batch: impl Iterator<Item = &'a Entry>) {
        let pulls: Vec<_> = batch.map(|entry| self.state(entry).unwrap_or_default()).collect();
        if self.remaining > 0 || pulls.iter().any(|pull| *pull != Pull::NotStarted) {
            let uncounted = pulls.iter().filter(|pull| matches!(pull, Pull::NotStarted | Pull::Done));
            self.remaining = self.remaining.max(uncounted.count());
        }
    }

    /// What the node waits for until it has its images, or `None` if it has them or needs none.
    ///
    /// Images are pulled even while the gate is `closed`, so that a bad tag shows before a window opens. That is then
    /// the reason given, unless the pull has failed.
    pub(super) fn wait_for(&mut self, entry: &Entry, closed: Option<Reason>) -> Option<Turn> {
        let (pulling, queued) =
            (closed.unwrap_or(Reason::PrePulling), closed.unwrap_or(Reason::WaitingForSlot));
        let is_hopeless = || self.failures_by_pool.get(&*entry.pool).is_some_and(|it| *it >= MOST_FAILURES);
        let may_start = self.remaining > 0 && !entry.backing_off && self.gate.closed != Some(Reason::Halted);
        Some(match self.state(entry)? {
            Pull::Done => return None,
            Pull::Failed(_) => Turn::CannotPrepare(Reason::ImagePullFailed),
            Pull::BuildFailed(..) => Turn::CannotPrepare(Reason::BuildFailed),
            Pull::AwaitsBuilder(_) => Turn::CannotPrepare(pulling),
            Pull::Pulling => Turn::wait(pulling),
            Pull::NotStarted if is_hopeless() => Turn::wait_with(
                queued,
                "other nodes of its pool cannot pull the new images, or build the modules",
            ),
            Pull::NotStarted if !may_start => Turn::wait(queued),
            Pull::NotStarted => {
                self.remaining -= 1;
                Turn::Prepares(pulling)
            }
        })
    }
}
