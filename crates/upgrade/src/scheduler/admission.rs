//! Whether a queued node starts now, and if not, why it waits.

use gpu_driver_api::Reason;

use super::batches::Batches;
use super::budget::Budget;
use super::preparation::Preparations;
use crate::entry::{Entry, Patience, Turn};
use crate::policy::Policy;
use crate::rollout::Gate;
use crate::roster::Roster;
use crate::task::Task;

/// Decides for each node of the queue in turn. Nodes ahead use up the slots and image pulls.
pub(super) struct Admission<'a> {
    pub(super) roster: Roster<'a>,
    gate: &'a Gate<'a>,
    pub(super) preparations: Preparations<'a>,
    /// What the budget will be once the upgrades under way have finished. Worked out when a batch first asks.
    pub(super) eventual: Option<Budget<'a>>,
    idle_node_is_pulling: bool,
    /// Whether a node that is not faulty has yet to start, and soon will.
    sound_node_waits: bool,
    /// The nodes that wait for the control plane, with those that start now.
    unserved: usize,
    /// The tasks that have failed, each with its node. A failed repair says nothing of another node.
    failed_tasks: Vec<(&'a Task, &'a str)>,
}

impl<'a> Admission<'a> {
    pub(super) fn new(roster: Roster<'a>, gate: &'a Gate<'a>, budget: &Budget, queue: &[usize]) -> Self {
        let failed = roster.all().filter(|entry| entry.slot.is_failed && !entry.driver.is_skipped);
        let tasks = failed.flat_map(|entry| entry.taken.iter().map(|task| (task, &*entry.name)));
        Self {
            failed_tasks: tasks.filter(|(task, _)| task.remedy().is_none()).collect(),
            roster,
            gate,
            preparations: Preparations::new(roster, gate, budget.most_apart().max(1), queue),
            eventual: None,
            idle_node_is_pulling: false,
            sound_node_waits: false,
            unserved: roster.all().filter(|entry| entry.slot.is_unserved).count(),
        }
    }

    /// Gives each node of the queue its turn. The nodes of a batch all have theirs with the first of them.
    pub(super) fn run(
        mut self,
        queue: &[usize],
        mut batches: Batches,
        budget: &mut Budget<'a>,
    ) -> Vec<(usize, Turn)> {
        let mut turns = Vec::with_capacity(queue.len());
        for &node in queue {
            let decided = turns.len();
            match batches.take(node) {
                None => turns.push((node, self.decide(node, budget))),
                Some(batch) if batch.nodes.is_empty() => {}
                Some(batch) => turns.extend(self.decide_batch(&batch, budget)),
            }
            self.sound_node_waits |= turns[decided..].iter().any(|(_, turn)| {
                use Reason::{PrePulling, WaitingForGroup, WaitingForIdle, WaitingForSlot};
                matches!(turn.reason(), Some(PrePulling | WaitingForGroup | WaitingForIdle | WaitingForSlot))
            }) && !turns[decided..]
                .iter()
                .any(|(node, _)| self.roster.entries[*node].goes_last());
            self.unserved += turns[decided..].iter().filter(|(_, turn)| *turn == Turn::TakesSlot).count();
        }
        turns
    }

    fn decide(&mut self, node: usize, budget: &mut Budget<'a>) -> Turn {
        let entry = self.roster.entries[node];
        if let Some(turn) = self.why_not_now(entry) {
            self.idle_node_is_pulling |= turn.reason() == Some(Reason::PrePulling) && !entry.load.is_busy;
            return turn;
        }
        if self.must_let_others_go(&[node]) {
            return Turn::wait(Reason::WaitingForSlot);
        }
        let slot = if self.is_outpaced() { Err(Reason::WaitingForSlot) } else { budget.take_slot(entry) };
        let Err(reason) = slot else { return Turn::TakesSlot };
        // If only this node's zone is full, a node behind it may start first and so needs its images.
        if reason != Reason::TopologyBudget {
            self.preparations.count_ready_node();
        }
        Turn::wait(reason)
    }

    /// Whether a node that was cordoned now would only wait, out of service, for those ahead of it to be served.
    pub(super) fn is_outpaced(&self) -> bool {
        self.roster.policy.is_paced() && self.unserved >= Policy::MOST_UNSERVED
    }

    /// Whether jobs would be evicted from these nodes onto an idle one that has yet to get its images, or a faulty one
    /// would take the slot of a sound one.
    pub(super) fn must_let_others_go(&self, nodes: &[usize]) -> bool {
        let mut entries = self.roster.of(nodes);
        entries.any(|it| {
            (self.idle_node_is_pulling && it.load.is_busy) || (self.sound_node_waits && it.goes_last())
        })
    }

    /// Applies every rule but the budget, in order. The first that stops the node is the reason that status shows.
    pub(super) fn why_not_now(&mut self, entry: &'a Entry) -> Option<Turn> {
        let (waiting, closed) = (entry.waiting()?, self.gate.closed_to(entry));
        if entry.settling {
            return Some(Turn::wait(Reason::WaitingForSlot));
        }
        if let Some(reason) = self.gate.behind_canaries(entry) {
            return Some(Turn::wait(closed.unwrap_or(reason)));
        }
        if let Some((task, node)) = self.failed_tasks.iter().find(|(task, _)| entry.due.contains(task)) {
            return Some(Turn::wait_with(
                Reason::MaintenanceHalted,
                format!("the {task} has failed on node {node}"),
            ));
        }
        if waiting.can_discard && closed.is_none() {
            return Some(Turn::Discards);
        }
        if let Some(turn) = self.preparations.wait_for(entry, closed) {
            return Some(turn);
        }
        if let Some(reason) = closed {
            self.preparations.count_ready_node();
            return Some(Turn::wait(reason));
        }
        let has_time = waiting.patience.is_some_and(|patience| match patience {
            Patience::Open => true,
            Patience::Until(end) => self.roster.now < end,
        });
        if has_time && !self.gate.skips_idle_wait {
            return Some(Turn::WaitsForIdle);
        }
        if waiting.is_gathering && !entry.backing_off {
            return Some(Turn::wait_with(
                Reason::WaitingForGroup,
                "requests for its job's other nodes may follow",
            ));
        }
        entry.backing_off.then(|| Turn::wait(Reason::WriteFailed))
    }
}
