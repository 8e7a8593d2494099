//! What the rollout tells the queue.

use std::collections::BTreeSet;

use gpu_driver_api::{Order, Reason, RolloutPhase};

use crate::entry::Entry;
use crate::roster::Roster;

/// Which queued nodes the rollout lets start. The budget may still refuse them.
#[derive(Default)]
pub(crate) struct Gate<'a> {
    /// Why no node may start, if none may.
    pub(crate) closed: Option<Reason>,
    /// The same for a node that a person has named to go next, which a pause does not hold.
    pub(super) closed_to_named: Option<Reason>,
    /// The same for one that keeps its driver, and so has no part in going back.
    pub(super) closed_to_other_work: Option<Reason>,
    /// The same for one that has failed before it lost its driver. A halt that only such nodes cause ends when they go on.
    pub(super) closed_to_failed: Option<Reason>,
    /// Set while nodes that are to lose the driver wait for canaries or a promotion.
    pub(super) leaving: Option<OnlyCanaries<'a>>,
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

impl OnlyCanaries<'_> {
    pub(super) fn none(others_wait_for: Reason) -> Self {
        Self { names: BTreeSet::new(), others_wait_for }
    }
}

impl Gate<'_> {
    /// Why this node may not start, whatever the canaries and the budget say.
    pub(crate) fn closed_to(&self, entry: &Entry) -> Option<Reason> {
        if entry.goes_next {
            self.closed_to_named
        } else {
            let closed = if entry.slot.is_failed { self.closed_to_failed } else { self.closed };
            closed.or(self.closed_to_other_work.filter(|_| entry.driver.keeps_its_driver))
        }
    }

    /// Why a node must let the canaries go first, if it must.
    pub(crate) fn behind_canaries(&self, entry: &Entry) -> Option<Reason> {
        let canaries = match &entry.driver {
            driver if driver.is_leaving => self.leaving.as_ref().filter(|_| !entry.goes_next)?,
            driver => self.canaries.as_ref().filter(|_| driver.awaits_new)?,
        };
        (!canaries.names.contains(&*entry.name)).then_some(canaries.others_wait_for)
    }

    /// Whether new pods are steered from queued nodes to upgraded ones. They are not while the new driver is on
    /// trial, nor while the rollout stands still for longer than until the next window.
    pub(crate) fn steers_jobs(&self, roster: Roster) -> bool {
        // Failed nodes that hold every slot halt a rollout without closing its gate.
        let was_halted = roster.release.current().is_some_and(|it| it.phase == Some(RolloutPhase::Halted));
        roster.policy.order == Order::ByJob
            && matches!(self.closed, None | Some(Reason::OutsideWindow))
            && self.canaries.is_none()
            && self.leaving.is_none()
            && !was_halted
            && !roster.is_held
    }
}
