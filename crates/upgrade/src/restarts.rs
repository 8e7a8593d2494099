//! The gate for work that takes no slot and no cordon: restarting the pod of a component.

use std::collections::BTreeSet;

use gpu_driver_api::Reason;

use crate::standing::Standing;
use crate::work::{Impact, Work};

/// A pod on one node that is to be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restart {
    /// Why, and what that takes from jobs.
    pub work: Work,
    /// Whether the pod works. One that does not is held by nothing: that is how a revert reaches it.
    pub is_serving: bool,
    /// Whether a job has a GPU on the node.
    pub has_jobs: bool,
}

impl Restart {
    /// Why it may not happen now. `closed` is the [`Report::closed`](crate::Report::closed) of the node's fleet, which
    /// holds no node that has a slot.
    pub fn held_by(&self, closed: Option<Reason>, standing: &Standing) -> Option<Reason> {
        let closed = closed.filter(|_| self.is_serving && !standing.is_admitted());
        closed.or(self.waits_for_idle().then_some(Reason::WaitingForIdle))
    }

    fn waits_for_idle(&self) -> bool {
        self.is_serving && self.has_jobs && self.work.impact >= Impact::NeedsGpusIdle
    }
}

/// The restarts that go ahead together. No node is chosen for two working pods at once.
#[derive(Debug, Default)]
pub struct Restarts<'a> {
    nodes: BTreeSet<&'a str>,
}

impl<'a> Restarts<'a> {
    /// Chooses from the nodes whose restart of one component is not [held](Restart::held_by): all where its pod is
    /// `broken`, and of those where it is `serving` as many as then leave at most `room` of them unavailable.
    pub fn admit(
        &mut self,
        room: usize,
        broken: impl Iterator<Item = &'a str>,
        serving: impl Iterator<Item = &'a str>,
    ) -> Vec<&'a str> {
        let mut admitted: Vec<_> = broken.collect();
        self.nodes.extend(&admitted);
        let next = serving.take(room.saturating_sub(admitted.len()));
        admitted.extend(next.filter(|node| self.nodes.insert(node)));
        admitted
    }
}
