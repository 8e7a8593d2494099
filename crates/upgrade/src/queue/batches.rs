//! Batches: queued nodes that should start at once, because they share a job or a `together` group.
//!
//! Nothing about them is stored. A batch that was cut short by a crash is found again from the pods that still
//! run on its cordoned nodes.

use gpu_driver_api::Reason;
use gpu_driver_model::Job;

use super::jobs::Jobs;
use crate::budget::Budget;
use crate::context::Context;
use crate::fleet::MemberIndex;
use crate::together::Group;
use crate::verdict::Verdict;

#[derive(Default)]
pub(super) struct Batch<'a> {
    /// In the order of their names.
    pub(super) nodes: Vec<MemberIndex>,
    /// One of its jobs, to name it by.
    pub(super) job: Option<Job<'a>>,
    /// Whether other nodes of its job or group have their slots already.
    pub(super) has_begun: bool,
}

pub(crate) struct Batches<'a> {
    all: Vec<Batch<'a>>,
    /// By member: the position of its batch. Empty while there is no batch.
    positions: Vec<Option<usize>>,
}

impl<'a> Batches<'a> {
    /// `queue` must be in the order of names.
    pub(crate) fn new(
        cx: Context,
        queue: &[MemberIndex],
        groups: &[Group],
        jobs: &Jobs<'a>,
        most_at_once: usize,
    ) -> Self {
        let mut batches = Self { all: Vec::new(), positions: Vec::new() };
        let queued = |nodes: &[MemberIndex]| -> Vec<_> {
            nodes.iter().copied().filter(|index| queue.binary_search(index).is_ok()).collect()
        };
        for group in groups {
            batches.add(cx, Batch { nodes: queued(&group.nodes), job: None, has_begun: group.has_begun(cx) });
        }
        for (job, nodes) in jobs.on_several_nodes() {
            // A node that a person has named waits for no other. The rest of its job follows it.
            let mut queued = queued(nodes);
            queued.retain(|index| !cx.goes_next(cx.fleet.member(*index)));
            let has_begun = queued.len() < nodes.len();
            batches.add_job(cx, Batch { nodes: queued, job: Some(*job), has_begun }, most_at_once);
        }
        batches
    }

    fn add(&mut self, cx: Context, batch: Batch<'a>) {
        self.positions.resize(cx.fleet.members.len(), None);
        for index in &batch.nodes {
            self.positions[usize::from(*index)] = Some(self.all.len());
        }
        self.all.push(batch);
    }

    /// A job takes in the groups of its nodes. It also joins the jobs that it shares a node with, unless the budget
    /// could never hold them all: a chain of jobs is so cut between two of them, and only one is split.
    fn add_job(&mut self, cx: Context, mut batch: Batch<'a>, most_at_once: usize) {
        let mut others: Vec<_> = batch.nodes.iter().filter_map(|index| self.position(*index)).collect();
        others.sort_unstable();
        others.dedup();
        batch.nodes.retain(|index| self.position(*index).is_none());
        let joined =
            batch.nodes.len() + others.iter().map(|other| self.all[*other].nodes.len()).sum::<usize>();
        others.retain(|other| joined <= most_at_once || self.all[*other].job.is_none());
        for other in others {
            let other = std::mem::take(&mut self.all[other]);
            batch.nodes.extend(other.nodes);
            batch.has_begun |= other.has_begun;
        }
        batch.nodes.sort();
        self.add(cx, batch);
    }

    fn position(&self, node: MemberIndex) -> Option<usize> {
        *self.positions.get(usize::from(node))?
    }

    pub(super) fn of(&self, node: MemberIndex) -> Option<&Batch<'a>> {
        self.all.get(self.position(node)?)
    }

    /// The batch of a node, the first time that it is asked for. After that it has no nodes.
    pub(super) fn take(&mut self, node: MemberIndex) -> Option<Batch<'a>> {
        let position = self.position(node)?;
        self.all.get_mut(position).map(std::mem::take)
    }
}

/// Moves the nodes of each group that cannot start whole from `queue` to `left_out`. Both must be in the order
/// of names.
pub(crate) fn leave_out_groups<'a>(
    cx: Context<'_, 'a>,
    groups: &[Group],
    budget: &Budget<'_, 'a>,
    queue: &mut Vec<MemberIndex>,
    left_out: &mut Vec<(MemberIndex, Verdict<'a>)>,
) {
    let mut more = Vec::new();
    for group in groups {
        let Some((reason, detail)) = why_group_cannot_start(cx, group, budget, left_out) else { continue };
        let queued = group.nodes.iter().filter(|index| queue.binary_search(index).is_ok());
        more.extend(queued.map(|index| (*index, Verdict::wait_with(reason, &*detail))));
    }
    if !more.is_empty() {
        more.sort_by_key(|(index, _)| *index);
        queue.retain(|index| more.binary_search_by_key(index, |(index, _)| *index).is_err());
        left_out.extend(more);
    }
}

fn why_group_cannot_start<'a>(
    cx: Context<'_, 'a>,
    group: &Group,
    budget: &Budget<'_, 'a>,
    left_out: &[(MemberIndex, Verdict<'a>)],
) -> Option<(Reason, String)> {
    let members = group.nodes.iter().map(|index| cx.fleet.member(*index));
    if let Some(limit) = budget.why_never_at_once(members) {
        let detail = format!("group {} has {} nodes to upgrade, and {limit}", group.name, group.nodes.len());
        return Some((Reason::GroupTooLarge, detail));
    }
    group.nodes.iter().find_map(|index| {
        let member = cx.fleet.member(*index);
        let reason = match left_out.binary_search_by_key(index, |(index, _)| *index) {
            Ok(position) => left_out[position].1.reason,
            Err(_) if member.has_slot() => return None,
            Err(_) if member.standing.unknown_state => Reason::UnknownState,
            // It may yet turn out to need an upgrade.
            Err(_) if member.settling && !member.wants_upgrade() => {
                let detail = format!("the DaemonSet of node {} is being updated", member.node.name);
                return Some((Reason::WaitingForGroup, detail));
            }
            Err(_) => return None,
        };
        let detail = format!("node {} of group {} cannot start: {reason}", member.node.name, group.name);
        Some((Reason::GroupBlocked, detail))
    })
}
