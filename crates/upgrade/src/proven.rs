//! When a new driver is proven, and so may go to nodes that have no slot.

use crate::policy::{Mode, Policy};
use crate::release::Release;

impl Release<'_> {
    /// Whether the driver in force may go to a node that joins a pool, or that loses its driver pod. Until then
    /// the caller should give such a node the driver that worked before, and set
    /// [`Member::on_trial`](crate::Member::on_trial).
    ///
    /// `works_in_pool` says whether a node of that pool is in service on it. With canaries, that is not enough.
    pub fn is_proven(&self, policy: &Policy, works_in_pool: bool) -> bool {
        let last_ready = self.stored.and_then(|stored| stored.last_ready.as_ref()?.revision.as_deref());
        if self.is_rolled_back() || last_ready == Some(self.revision) {
            true
        } else if policy.canary.is_some() && policy.mode == Mode::Automatic {
            self.current().is_some_and(|rollout| rollout.canaries_passed == Some(true))
        } else {
            works_in_pool
        }
    }
}
