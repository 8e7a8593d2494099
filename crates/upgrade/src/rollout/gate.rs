//! What the rollout tells the queue.

use std::collections::BTreeSet;

use gpu_driver_api::Reason;

use crate::context::Context;
use crate::fleet::Member;

/// Which queued nodes the rollout lets start. The budget may still refuse them.
#[derive(Default)]
pub(crate) struct Gate<'a> {
    /// Why no node may start, if none may.
    pub(crate) closed: Option<Reason>,
    /// The same for a node that a person has named to go next, which a pause does not hold.
    pub(super) closed_to_named: Option<Reason>,
    /// The same for one that keeps its driver, and so has no part in going back.
    pub(super) closed_to_other_work: Option<Reason>,
    /// Set until the canaries have passed.
    pub(super) canaries: Option<OnlyCanaries<'a>>,
    /// Whether nodes are going back to the last driver that worked, which skips the waits that are optional.
    pub(crate) rolling_back: bool,
    /// Whether busy nodes start without `waitForIdleSeconds`.
    pub(crate) skips_idle_wait: bool,
}

/// The only nodes that may get the new driver, and the reason that the others are given.
pub(super) struct OnlyCanaries<'a> {
    pub(super) names: BTreeSet<&'a str>,
    pub(super) others_wait_for: Reason,
}

impl Gate<'_> {
    /// Why this node may not start, whatever the canaries and the budget say.
    pub(crate) fn closed_to(&self, cx: Context, member: &Member) -> Option<Reason> {
        if cx.goes_next(member) {
            self.closed_to_named
        } else {
            self.closed.or(self.closed_to_other_work.filter(|_| member.keeps_its_driver))
        }
    }

    /// Why a node must let the canaries go first, if it must.
    pub(crate) fn behind_canaries(&self, member: &Member) -> Option<Reason> {
        let canaries = self.canaries.as_ref()?;
        let must_wait = member.awaits_new_driver() && !canaries.names.contains(member.node.name.as_str());
        must_wait.then_some(canaries.others_wait_for)
    }

    pub(crate) fn awaits_canaries(&self) -> bool {
        self.canaries.is_some()
    }
}
