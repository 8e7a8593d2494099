//! The jobs on the nodes that are queued or upgrading, as far as `order: ByJob` must know them.

use std::collections::HashMap;

use gpu_driver_api::Reason;

use crate::entry::Turn;
use crate::roster::Roster;

/// Each job that spans nodes, with those of them that are queued or have a slot. The order is the same in every plan.
pub(super) struct Jobs<'a>(pub(super) Vec<(&'a str, Vec<usize>)>);

impl<'a> Jobs<'a> {
    pub(super) fn new(roster: Roster<'a>, queue: &[usize]) -> Self {
        let (mut all, mut positions) = (Vec::<(_, Vec<_>)>::new(), HashMap::new());
        let with_slot = (0..roster.entries.len()).filter(|node| roster.entries[*node].has_slot());
        for node in with_slot.chain(queue.iter().copied()) {
            for job in &roster.entries[node].load.jobs {
                let position = *positions.entry(job).or_insert(all.len());
                match all.get_mut(position) {
                    Some((_, nodes)) if nodes.last() == Some(&node) => {}
                    Some((_, nodes)) => nodes.push(node),
                    None => all.push((&**job, vec![node])),
                }
            }
        }
        all.retain(|(_, nodes)| nodes.len() > 1);
        Self(all)
    }

    /// The nodes that must evict nothing yet, because another node of one of their jobs is about to be cordoned.
    /// The job would restart on that node, and be evicted again.
    ///
    /// A node that cannot start is not waited for, so this wait always ends.
    pub(super) fn awaiting_cordons(&self, roster: Roster, turns: &[Turn]) -> Vec<(usize, Turn)> {
        let slot = |node: usize| &roster.entries[node].slot;
        let mut waits = Vec::new();
        for (job, nodes) in &self.0 {
            let (cordoned, rest): (Vec<usize>, Vec<usize>) =
                nodes.iter().partition(|it| slot(**it).is_admitted);
            let is_coming = |node: &usize| turns[*node] == Turn::TakesSlot || slot(*node).admitting;
            let Some(coming) = rest.into_iter().find(is_coming) else { continue };
            let detail = format!("node {} of {job} has yet to be cordoned", roster.entries[coming].name);
            waits.extend(
                cordoned.into_iter().map(|node| (node, Turn::wait_with(Reason::WaitingForGroup, &*detail))),
            );
        }
        waits
    }
}
