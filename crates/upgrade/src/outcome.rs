//! What the planner answers.

use gpu_driver_api::{Reason, Rollout, UpgradeState};
use gpu_driver_model::{NodePatch, Pod};
use jiff::{SignedDuration, Timestamp};

/// What to do now for one fleet.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Plan<'a> {
    /// What to write. The steps are independent, and the pressing ones come first.
    pub steps: Vec<Step<'a>>,
    /// What each unfinished node waits for.
    pub waits: Vec<Wait>,
    /// When to plan again if nothing changes before.
    pub wake_at: Option<Timestamp>,
    /// The state of the rollout, to be stored and given back as [`Release::stored`](crate::Release::stored).
    pub rollout: Rollout,
    /// How many nodes are where.
    pub tally: Tally,
}

impl Plan<'_> {
    pub(crate) fn wake(&mut self, at: Option<Timestamp>) {
        self.wake_at = self.wake_at.into_iter().chain(at).min();
    }
}

/// Counts of a fleet's nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Admitted, and not failed.
    pub upgrading: usize,
    /// In need of an upgrade, and not admitted.
    pub waiting: usize,
    /// Failed.
    pub failed: usize,
    /// How many more nodes the budget would admit.
    pub slots: usize,
}

/// One thing to do to one node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step<'a> {
    /// The node, as an index into [`Fleet::members`](crate::Fleet::members).
    pub member: usize,
    /// What to do.
    pub action: Action<'a>,
    /// Set [`Member::admitting`](crate::Member::admitting) from sending this step until its result is known.
    pub takes_slot: bool,
}

/// A write. Not marked `non_exhaustive`: a caller that skipped a new kind would stall upgrades.
#[derive(Clone, Debug)]
pub enum Action<'a> {
    /// Patch the node, on condition that it has not changed since it was read.
    Patch {
        /// The changes.
        patch: NodePatch,
        /// In the same patch, take the node out of its pool, so that its DaemonSet removes the driver pod.
        detach: bool,
        /// The change of state, if it is worth an Event.
        transition: Option<Transition>,
    },
    /// Set the fence annotation of the driver pod to this value.
    Fence(&'a Pod, String),
    /// Evict these pods.
    Evict(Vec<&'a Pod>),
    /// Delete the driver pod, on condition that its UID is the same.
    Replace(&'a Pod),
    /// Delete a driver pod that has not started, on condition that its resource version is the same.
    Discard(&'a Pod),
    /// Start pulling the new images.
    PrePull,
}

/// A node has started, failed or finished.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transition {
    /// Its new state.
    pub state: UpgradeState,
    /// For a failure, the cause.
    pub detail: String,
    /// At the end, how long the node was held.
    pub out_of_service: Option<SignedDuration>,
}

/// Why a node is not finished.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wait {
    /// The node, as an index into [`Fleet::members`](crate::Fleet::members).
    pub member: usize,
    /// The kind of reason.
    pub reason: Reason,
    /// The details. Empty where the reason says it all.
    pub detail: String,
    /// Since when, if that is recorded.
    pub since: Option<Timestamp>,
}

impl Wait {
    /// A wait whose beginning is not recorded.
    pub fn new(member: usize, reason: Reason, detail: String) -> Self {
        Self { member, reason, detail, since: None }
    }
}
