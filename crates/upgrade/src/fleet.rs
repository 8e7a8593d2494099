//! What the planner is given.

use gpu_driver_api::{Reason, Rollout, keys};
use gpu_driver_model::{Claims, DaemonSetOutline, DisruptionBudget, Node, Pod};

use crate::Standing;

/// The nodes that share one policy, and what else bears on them.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Fleet<'a> {
    /// The nodes, in the order of their names.
    pub members: &'a [Member<'a>],
    /// The cluster's ResourceClaims. Without them, every pod with a claim counts as a GPU pod.
    pub claims: Option<&'a Claims>,
    /// The cluster's disruption budgets.
    pub budgets: &'a [DisruptionBudget],
    /// The cluster's DaemonSets, to tell which nodes get a validator.
    pub daemon_sets: &'a [DaemonSetOutline],
    /// Why no node may start. Those already admitted finish.
    pub hold: Option<&'a Hold>,
    /// What is being rolled out.
    pub release: Release<'a>,
}

impl<'a> Fleet<'a> {
    /// These nodes, with nothing else around them.
    pub fn new(members: &'a [Member<'a>]) -> Self {
        Self { members, ..Self::default() }
    }
}

/// One revision of a driver, and what is remembered about its rollout.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Release<'a> {
    /// The fingerprint of the driver that the spec asks for. A new one starts a new rollout.
    pub revision: &'a str,
    /// [`Plan::rollout`](crate::Plan::rollout), as last stored. Only stored canaries are admitted.
    pub stored: Option<&'a Rollout>,
    /// Whether there is another driver to roll back to.
    pub can_roll_back: bool,
    /// The value of the promote annotation.
    pub promote: Option<&'a str>,
    /// The value of the retry annotation.
    pub retry: Option<&'a str>,
}

/// What a node's driver lacks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Need {
    /// Nothing: its pod is current, or on its way out or in.
    #[default]
    None,
    /// A new pod with the same modules. Jobs can stay.
    Restart,
    /// New modules. Jobs must go first.
    Reinstall,
    /// Another driver or pool, or none. Jobs must go first.
    Move,
}

/// A reason, found outside the planner, not to start.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hold {
    /// The kind of reason.
    pub reason: Reason,
    /// The details.
    pub detail: String,
}

impl Hold {
    /// A hold for `reason`.
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, detail: detail.into() }
    }
}

/// Whether the new images are on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pull<'a> {
    /// Nothing has asked for them.
    #[default]
    NotStarted,
    /// They are being pulled.
    Pulling,
    /// The kubelet cannot pull them, for this reason.
    Failed(&'a str),
    /// They are there, or there is nothing to pull.
    Done,
}

/// One node, as the planner sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Member<'a> {
    /// The node.
    pub node: &'a Node,
    /// [`Standing::of`] the node.
    pub standing: &'a Standing,
    /// The pods on it. They must come from the same watch as the driver pod.
    pub pods: &'a [Pod],
    /// Its driver pod. If it has several, the one that must go.
    pub driver_pod: Option<&'a Pod>,
    /// What its driver lacks.
    pub need: Need,
    /// The pool that it belongs in. Empty if it is to have no driver.
    pub pool: &'a str,
    /// Why its driver pod must not be removed now.
    pub hold: Option<&'a Hold>,
    /// Whether the new images are on it.
    pub pull: Pull<'a>,
    /// The token of an [`Action::Fence`](crate::Action::Fence) that need not be awaited: since it was asked for,
    /// another pod has been changed and the pod watch has shown that change. Otherwise empty.
    pub passed_fence: &'a str,
    /// Its fence has been tried for long, and is refused or does not come back. Only then can it time out.
    pub fence_stalled: bool,
    /// Its DaemonSet is being changed, so [`Member::need`] cannot be trusted yet.
    pub settling: bool,
    /// A step that takes a slot has been sent for it, and its result is not known.
    pub admitting: bool,
    /// Its last write failed and is not due to be tried again, so it must not stand in others' way.
    pub backing_off: bool,
}

impl<'a> Member<'a> {
    /// A node whose driver pod is the first of `pods` that is labelled as one.
    pub fn new(node: &'a Node, standing: &'a Standing, pods: &'a [Pod], need: Need) -> Self {
        let driver_pod = pods.iter().find(|pod| pod.is_driver());
        Self::with_driver_pod(node, standing, pods, driver_pod, need)
    }

    /// A node whose driver pod is known.
    pub fn with_driver_pod(
        node: &'a Node,
        standing: &'a Standing,
        pods: &'a [Pod],
        driver_pod: Option<&'a Pod>,
        need: Need,
    ) -> Self {
        Self {
            node,
            standing,
            pods,
            driver_pod,
            need,
            pool: "default",
            hold: None,
            pull: Pull::NotStarted,
            passed_fence: "",
            fence_stalled: false,
            settling: false,
            admitting: false,
            backing_off: false,
        }
    }

    /// Its driver pod, unless that is already going.
    pub(crate) fn live_pod(&self) -> Option<&'a Pod> {
        self.driver_pod.filter(|pod| !pod.terminating)
    }

    /// Whether its labels still let a DaemonSet keep a pod on it.
    pub(crate) fn is_attached(&self) -> bool {
        self.node.labels.get(keys::POOL) != Some(keys::NO_POOL)
    }

    /// Whether it runs the wanted driver, ready.
    pub(crate) fn is_healthy(&self) -> bool {
        self.need == Need::None && !self.settling && self.live_pod().is_some_and(|pod| pod.ready)
    }

    /// Whether it has a reason to go through an upgrade.
    pub fn wants_upgrade(&self) -> bool {
        self.need != Need::None || self.standing.asks()
    }

    pub(crate) fn is_unavailable(&self) -> bool {
        self.node.unschedulable
            || self.node.not_ready
            || self.admitting
            // Counted even when uncordoned by hand: it is about to be cordoned again, or has no working driver.
            || self.standing.is_admitted()
    }
}
