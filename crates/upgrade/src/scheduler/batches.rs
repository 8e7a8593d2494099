//! Batches: queued nodes that should start at once, because they share a job or a `together` group.
//!
//! Nothing about them is stored. A batch that was cut short by a crash is found again from the pods that still
//! run on its cordoned nodes.

use gpu_driver_api::{Reason, keys};

use super::budget::Budget;
use super::jobs::Jobs;
use crate::entry::{Place, Turn};
use crate::group::Group;
use crate::roster::Roster;

#[derive(Default)]
pub(super) struct Batch<'a> {
    /// In the order of their names.
    pub(super) nodes: Vec<usize>,
    /// One of its jobs, to name it by.
    pub(super) job: Option<&'a str>,
    /// Whether other nodes of its job or group have their slots already.
    pub(super) has_begun: bool,
    /// The same, where a node that a person has named and that still waits does not count.
    pub(super) holds_slot: bool,
}

pub(super) struct Batches<'a> {
    all: Vec<Batch<'a>>,
    /// By node: the position of its batch.
    positions: Vec<Option<usize>>,
}

impl<'a> Batches<'a> {
    /// `queue` must be in the order of names.
    pub(super) fn new(
        roster: Roster,
        queue: &[usize],
        groups: &[Group],
        jobs: &Jobs<'a>,
        most_at_once: usize,
    ) -> Self {
        let mut batches = Self { all: Vec::new(), positions: vec![None; roster.entries.len()] };
        let queued = |nodes: &[usize]| -> Vec<_> {
            nodes.iter().copied().filter(|node| queue.binary_search(node).is_ok()).collect()
        };
        for group in groups {
            let has_begun = group.has_begun(roster);
            batches.add(Batch { nodes: queued(&group.nodes), job: None, has_begun, holds_slot: has_begun });
        }
        for (job, nodes) in &jobs.0 {
            // A node that a person has named waits for no other. The rest of its job follows it.
            let mut queued = queued(nodes);
            queued.retain(|node| !roster.entries[*node].goes_next);
            let has_begun = queued.len() < nodes.len();
            let holds_slot = roster.of(nodes).any(|entry| entry.has_slot());
            batches.add_job(Batch { nodes: queued, job: Some(*job), has_begun, holds_slot }, most_at_once);
        }
        batches
    }

    fn add(&mut self, batch: Batch<'a>) {
        for node in &batch.nodes {
            self.positions[*node] = Some(self.all.len());
        }
        self.all.push(batch);
    }

    /// A job takes in the groups of its nodes. It also joins the jobs that it shares a node with, unless the budget
    /// could never hold them all: a chain of jobs is so cut between two of them, and only one is split.
    fn add_job(&mut self, mut batch: Batch<'a>, most_at_once: usize) {
        let mut others: Vec<_> = batch.nodes.iter().filter_map(|node| self.position(*node)).collect();
        others.sort_unstable();
        others.dedup();
        batch.nodes.retain(|node| self.position(*node).is_none());
        let joined =
            batch.nodes.len() + others.iter().map(|other| self.all[*other].nodes.len()).sum::<usize>();
        others.retain(|other| joined <= most_at_once || self.all[*other].job.is_none());
        for other in others {
            let other = std::mem::take(&mut self.all[other]);
            batch.nodes.extend(other.nodes);
            batch.has_begun |= other.has_begun;
            batch.holds_slot |= other.holds_slot;
        }
        batch.nodes.sort();
        self.add(batch);
    }

    fn position(&self, node: usize) -> Option<usize> {
        self.positions[node]
    }

    pub(super) fn of(&self, node: usize) -> Option<&Batch<'a>> {
        self.all.get(self.position(node)?)
    }

    /// The batch of a node, the first time that it is asked for. After that it has no nodes.
    pub(super) fn take(&mut self, node: usize) -> Option<Batch<'a>> {
        let position = self.position(node)?;
        self.all.get_mut(position).map(std::mem::take)
    }
}

/// Takes the nodes of each group that cannot start whole out of `queue`, which must be in the order of names.
pub(super) fn leave_out_groups<'a>(
    roster: Roster<'a>,
    groups: &[Group],
    budget: &Budget<'a>,
    queue: &mut Vec<usize>,
    turns: &mut [Turn],
) {
    // Most fleets have no NVLink racks. Any other key that no node has is a mistake, and would mix versions.
    if let Some(key) = roster.policy.together.as_ref().filter(|key| *key != keys::GPU_CLIQUE)
        && !roster.release.goes_back()
        && !roster.all().any(|entry| entry.has_group)
    {
        for node in queue.iter().filter(|node| roster.entries[**node].driver.awaits_new) {
            turns[*node] = Turn::wait_with(
                Reason::NoGroup,
                format!("no node has the label {key}, which together.key names"),
            );
        }
    }
    for group in groups {
        let Some(turn) = why_group_cannot_start(roster, group, budget, turns) else { continue };
        for node in group.nodes.iter().filter(|node| queue.binary_search(node).is_ok()) {
            turns[*node] = turn.clone();
        }
    }
    queue.retain(|node| turns[*node] == Turn::Alone);
}

fn why_group_cannot_start<'a>(
    roster: Roster<'a>,
    group: &Group,
    budget: &Budget<'a>,
    turns: &[Turn],
) -> Option<Turn> {
    if let Some(limit) = budget.why_never_at_once(roster.of(&group.nodes)) {
        let detail = format!("group {} has {} nodes to upgrade, and {limit}", group.name, group.nodes.len());
        return Some(Turn::wait_with(Reason::GroupTooLarge, detail));
    }
    group.nodes.iter().find_map(|node| {
        let entry = roster.entries[*node];
        let reason = match entry.place {
            Place::Waiting(waiting) => turns[*node].reason().or(waiting.obstacle)?,
            _ if entry.has_slot() => return None,
            Place::Unknown => Reason::UnknownState,
            // It may yet turn out to need an upgrade.
            _ if entry.settling => {
                let detail = format!("the DaemonSet of node {} is being updated", entry.name);
                return Some(Turn::wait_with(Reason::WaitingForGroup, detail));
            }
            _ => return None,
        };
        let detail = format!("node {} of group {} cannot start: {reason}", entry.name, group.name);
        Some(Turn::wait_with(Reason::GroupBlocked, detail))
    })
}
