//! The order of the queue.

use gpu_driver_api::Order;

use super::batches::Batches;
use super::jobs::{Jobs, Replicas};
use crate::context::Context;
use crate::fleet::MemberIndex;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    /// The rest of a job or group whose other nodes wait for it.
    Begun,
    /// Once upgraded, these take the jobs that are evicted from the others.
    Idle,
    Busy,
}

/// Puts the queue in the policy's order. Nodes that tie stay in the order of their names.
pub(crate) fn sort(cx: Context, queue: &mut [MemberIndex], jobs: &Jobs, batches: &Batches) {
    if cx.policy.order == Order::IdleFirst {
        queue.sort_by_cached_key(|index| cx.device_pods(cx.fleet.member(*index)).count());
    }
    if cx.policy.order == Order::ByJob {
        sort_by_job(cx, queue, jobs, batches);
    } else if cx.policy.together.is_some() {
        queue.sort_by_key(|index| !batches.of(*index).is_some_and(|batch| batch.has_begun));
    }
}

/// By class, then with the first replica of every Deployment before the second of any, then by name. The nodes
/// of a batch all take the place of its first.
fn sort_by_job(cx: Context, queue: &mut [MemberIndex], jobs: &Jobs, batches: &Batches) {
    let mut replicas = Replicas::new(cx, jobs);
    let mut places = Vec::with_capacity(queue.len());
    for first in queue.iter() {
        let batch = batches.of(*first);
        let nodes = batch.map_or(std::slice::from_ref(first), |batch| &batch.nodes);
        if nodes.first() != Some(first) {
            continue;
        }
        let class = match batch {
            Some(batch) if batch.has_begun => Class::Begun,
            _ if nodes.iter().any(|index| jobs.is_busy(*index)) => Class::Busy,
            _ => Class::Idle,
        };
        let replicas_before = replicas.as_mut().map_or(0, |replicas| replicas.take_turn(cx, nodes));
        places.extend(nodes.iter().map(|index| ((class, replicas_before), *index)));
    }
    places.sort_by_key(|(place, _)| *place);
    for (spot, (_, index)) in queue.iter_mut().zip(places) {
        *spot = index;
    }
}
