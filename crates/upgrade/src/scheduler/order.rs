//! The order of the queue.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroU64;

use gpu_driver_api::Order;

use super::batches::Batches;
use crate::roster::Roster;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// The rest of a job or group whose other nodes wait for it.
    Begun,
    /// Once upgraded, these take the jobs that are evicted from the others.
    Idle,
    Busy,
}

/// Puts the nodes that a person has named first and faulty ones last, and goes by the policy's order between. Nodes that tie stay in the
/// order of their names.
pub(super) fn sort(roster: Roster, queue: &mut [usize], batches: &Batches) {
    if roster.policy.order == Order::ByJob {
        sort_by_job(roster, queue, batches);
    } else {
        let has_begun = |node| batches.of(node).is_some_and(|batch| batch.has_begun);
        queue.sort_by_key(|node| (!has_begun(*node), roster.entries[*node].load.gpu_pods));
    }
    let goes_last = |node: usize| match batches.of(node) {
        Some(batch) => !batch.has_begun && roster.of(&batch.nodes).any(|entry| entry.goes_last()),
        None => roster.entries[node].goes_last(),
    };
    queue.sort_by_cached_key(|node| (!roster.entries[*node].goes_next, goes_last(*node)));
}

/// By class, then with the first replica of every Deployment before the second of any, then by name. The nodes
/// of a batch all take the place of its first.
fn sort_by_job(roster: Roster, queue: &mut [usize], batches: &Batches) {
    let mut replicas = Replicas::new(roster);
    let mut places = Vec::with_capacity(queue.len());
    for first in queue.iter() {
        let batch = batches.of(*first);
        let nodes = batch.map_or(std::slice::from_ref(first), |batch| &batch.nodes);
        if nodes.first() != Some(first) {
            continue;
        }
        let class = match batch {
            Some(batch) if batch.has_begun => Class::Begun,
            _ if roster.of(nodes).any(|entry| entry.load.is_busy) => Class::Busy,
            _ => Class::Idle,
        };
        let replicas_before = replicas.take_turn(roster, nodes);
        places.extend(nodes.iter().map(|node| ((class, replicas_before), *node)));
    }
    places.sort_by_key(|(place, _)| *place);
    for (spot, (_, node)) in queue.iter_mut().zip(places) {
        *spot = node;
    }
}

/// Counts the replicas of each Deployment, or the like, that are down or whose nodes are ahead in the queue.
struct Replicas(HashMap<NonZeroU64, usize>);

impl Replicas {
    fn new(roster: Roster) -> Self {
        let mut down = HashMap::new();
        for set in roster.all().flat_map(|entry| &entry.load.replicas_down) {
            *down.entry(*set).or_default() += 1;
        }
        Self(down)
    }

    /// Counts the replicas on nodes that go together. Returns the most that any of them has before it.
    fn take_turn(&mut self, roster: Roster, nodes: &[usize]) -> usize {
        let sets: BTreeSet<_> = roster.of(nodes).flat_map(|entry| &entry.load.replicas_at_stake).collect();
        let count = |set: &NonZeroU64| {
            let before = self.0.entry(*set).or_default();
            std::mem::replace(before, *before + 1)
        };
        sets.into_iter().map(count).max().unwrap_or(0)
    }
}
