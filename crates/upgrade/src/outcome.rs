//! What the planner answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpu_driver_api::{Reason, Remedy, Rollout, UpgradeState, ValidationTest};
use gpu_driver_model::{NodePatch, Pod};
use jiff::{SignedDuration, Timestamp};

use crate::checks::Test;
use crate::deadlines::earlier;
use crate::task::Task;
use crate::wait::Wait;

/// What to do now for one fleet.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Plan<'a> {
    /// What to write. No step depends on another. Those that move an upgrade on come before label updates.
    pub steps: Vec<Step<'a>>,
    /// What each unfinished node waits for, by its index in [`Fleet::members`](crate::Fleet::members).
    pub waits: BTreeMap<usize, Wait>,
    /// How the fleet stands.
    pub report: Report,
}

/// What a [`Planner`](crate::Planner) answers. Nodes are given by name.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Changes<'a> {
    /// All of [`Plan::steps`].
    pub steps: Vec<Step<'a, &'a str>>,
    /// The nodes that it has looked at, each with what it waits for unless it is finished. For the others, what was
    /// last said still holds.
    pub waits: Vec<(Arc<str>, Option<Wait>)>,
}

/// How a fleet stands as a whole.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// Why nothing may be restarted on the fleet's nodes now, if a pause or the maintenance windows say so.
    pub closed: Option<Reason>,
    /// When to plan again if nothing changes before.
    pub wake_at: Option<Timestamp>,
    /// The state of the rollout, to be stored and given back as [`Release::stored`](crate::Release::stored).
    pub rollout: Rollout,
    /// How many nodes are upgrading, waiting and failed.
    pub tally: Tally,
    /// What a person has asked for that is not done, and how to ask for it.
    pub notes: Vec<String>,
    /// Whether a step lets a failed node go on, so that the tally is about to be out of date.
    pub is_recovering: bool,
}

impl Report {
    /// Asks for another plan at `at`, unless one is due earlier.
    pub(crate) fn wake(&mut self, at: Option<Timestamp>) {
        self.wake_at = earlier(self.wake_at, at);
    }
}

/// Counts of a fleet's nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tally {
    /// Nodes that have started an upgrade and have not failed.
    pub upgrading: usize,
    /// Nodes that need an upgrade and had not started it before this plan.
    pub waiting: usize,
    /// Nodes whose upgrade or first install has failed.
    pub failed: usize,
    /// Those of them whose first install has. They are not cordoned, and hold no slot.
    pub failed_installs: usize,
    /// How many more nodes the policy's limits would let start.
    pub slots: usize,
}

/// One thing to do to one node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step<'a, Node = usize> {
    /// The node. In a [`Plan`], it is an index into [`Fleet::members`](crate::Fleet::members).
    pub member: Node,
    /// What to do.
    pub action: Action<'a>,
    /// Whether the step starts or resumes the node's upgrade. If so, set
    /// [`Member::admitting`](crate::Member::admitting) from sending it until the node has been read again, or
    /// later plans could start more nodes than the policy allows.
    pub takes_slot: bool,
}

/// A write.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "most are patches")]
pub enum Action<'a> {
    /// Patch the node, on condition that it has not changed since it was read.
    Patch {
        /// The changes.
        patch: NodePatch,
        /// Whether to also set the label [`Keys::pool`](crate::Keys::pool) to `none` in the same patch, so
        /// that the node's DaemonSet no longer selects it and removes the driver pod.
        detach: bool,
        /// The change of state, if it is worth an Event.
        transition: Option<Transition>,
    },
    /// Prove that the pod watch has shown every pod that was bound to the node before its cordon.
    ///
    /// The safe way only reads: list the node's pods, wait until the watch has got as far, and set
    /// [`Member::passed_fence`](crate::Member::passed_fence) to this value. The other is to set the annotation
    /// [`Keys::fence`](crate::Keys::fence) of this pod to it, and wait for that on the watch; but admission may
    /// refuse that write, or rewrite the pod and so restart its containers.
    Fence(&'a Pod, String),
    /// Evict these pods.
    Evict(Vec<&'a Pod>),
    /// Delete the driver pod, on condition that its UID is the same.
    Replace(&'a Pod),
    /// Delete a driver pod that has not started, on condition that its resource version is the same.
    Discard(&'a Pod),
    /// Start pulling the new driver's images on the node, and report on that in [`Member::pull`](crate::Member::pull).
    PrePull,
    /// Create the pod of one of `validation.tests`.
    Test(Box<TestPod>),
}

/// A pod that runs a test once, with all the GPUs of a cordoned node.
///
/// Label it [`Keys::test`](crate::Keys::test) and report it in [`Member::test_pods`](crate::Member::test_pods). Delete
/// it once its node needs another driver, or [`Standing::keeps_test_pod`](crate::Standing::keeps_test_pod) denies it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TestPod {
    /// The name that it must have.
    pub name: String,
    /// What it runs.
    pub test: ValidationTest,
    /// How long it may take.
    pub timeout: Option<SignedDuration>,
    /// If set, it runs no test: it resets the node's sick GPUs, or reboots the node unless that has a new boot ID.
    pub remedy: Option<Remedy>,
}

impl TestPod {
    pub(crate) fn new(name: String, test: &Test) -> Self {
        Self { name, test: test.given.clone(), timeout: test.timeout, remedy: None }
    }

    pub(crate) fn for_remedy(name: String, remedy: Remedy, timeout: Option<SignedDuration>) -> Self {
        Self { name, test: ValidationTest::default(), timeout, remedy: Some(remedy) }
    }
}

/// A node has started, failed or finished.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transition {
    /// Its new state.
    pub state: UpgradeState,
    /// For a failure, the cause.
    pub detail: String,
    /// For a node that has finished, how long its upgrade took.
    pub out_of_service: Option<SignedDuration>,
    /// The version of the driver that it ran before. Empty if it had none, or that is not known.
    pub from_version: String,
    /// The version that it gets. Empty if it is to have no driver.
    pub to_version: String,
    /// The ID of the rollout.
    pub rollout: String,
    /// The pods that have been evicted from it so far, each as `namespace/name`.
    pub evicted: Vec<String>,
    /// Its maintenance.
    pub tasks: Vec<Task>,
}

impl Transition {
    pub(crate) fn to(state: UpgradeState) -> Self {
        Self {
            state,
            detail: String::new(),
            out_of_service: None,
            from_version: String::new(),
            to_version: String::new(),
            rollout: String::new(),
            evicted: Vec::new(),
            tasks: Vec::new(),
        }
    }
}
