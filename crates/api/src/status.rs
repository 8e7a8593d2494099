use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

names! {
    /// The summary of a resource.
    #[derive(Default)]
    pub enum State {
        /// An older ClusterPolicy is in force.
        Ignored = "ignored",
        /// Every node has the driver and the components that the spec asks for.
        Ready = "ready",
        /// Something is under way, or wrong. The conditions say what.
        #[default]
        NotReady = "notReady",
        /// The ClusterPolicy does not hand drivers to NVIDIADriver resources.
        Disabled = "disabled",
    }
}

/// What the operator last saw and decided.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Status {
    /// The summary.
    pub state: State,
    /// The operator's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// `Ready`, `Error`, `Progressing`, `ComponentsManaged` and `FieldsKept`; and, while true, `Reconciling` or `Stalled`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The generation of the spec that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// How many nodes are where.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nodes: Option<NodeCounts>,
    /// The DaemonSets, one for each pool of nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pools: Vec<PoolStatus>,
    /// Up to 20 of the nodes that hold things up, the most pressing first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blockers: Vec<Blocker>,
    /// Up to 20 of the nodes that have a sick GPU, each with the GPU, the cause and the remedy.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unhealthy_nodes: Vec<Blocker>,
    /// The current rollout.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,
    /// The last 10 rollouts, the present one first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<crate::RolloutRecord>,
    /// How long the nodes that are left will take at the pace so far, besides any wait for a window. Absent while one waits for a person.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_seconds_left: Option<i64>,
    /// What the spec asks for that this operator does not do.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub not_acted_on: Vec<String>,
    /// The components of a ClusterPolicy or a GPUCluster, in the order in which they start on a node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub components: Vec<ComponentStatus>,
}

/// One component, such as the container toolkit or the device plugin.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ComponentStatus {
    /// Its name, which for most is its key in the spec.
    pub name: String,
    /// `ready` or `notReady`.
    pub state: State,
    /// Nodes that should run it.
    pub desired: i32,
    /// Those of them with a ready pod.
    pub ready: i32,
    /// Those of them whose pod has the settings of the spec.
    pub updated: i32,
    /// What is wrong with it, and which of its objects are left to someone else.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

/// Counts of a driver's nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeCounts {
    /// Nodes that should run this driver.
    pub desired: i32,
    /// Those of them with a ready pod of this driver, of any version.
    pub ready: i32,
    /// Those of them whose pod matches the spec.
    pub updated: i32,
    /// Nodes that have been admitted to an upgrade and have not failed.
    pub upgrading: i32,
    /// Nodes that need an upgrade and have not started it.
    pub waiting: i32,
    /// Nodes whose upgrade has failed.
    pub failed: i32,
}

/// One pool of nodes that share an image.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct PoolStatus {
    /// The name of its DaemonSet.
    pub name: String,
    /// The driver image.
    pub image: String,
    /// How many nodes should run it.
    pub nodes: i32,
}

/// [`Status::blockers`] has no more than this many.
pub const MOST_BLOCKERS: usize = 20;

/// A node that holds things up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Blocker {
    /// Its name.
    pub node: String,
    /// The component that is held up on it. Absent for the driver.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub component: Option<String>,
    /// What it waits for, in one word.
    pub reason: String,
    /// The details.
    pub message: String,
    /// Since when.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
}

names! {
    /// How far a rollout has come.
    pub enum RolloutPhase {
        /// The canaries are upgrading.
        Canary = "Canary",
        /// The canaries must stay healthy.
        Soaking = "Soaking",
        /// The canaries have passed and a person must consent.
        AwaitingPromotion = "AwaitingPromotion",
        /// Nodes start as the budget allows.
        Progressing = "Progressing",
        /// Failures keep further nodes from starting.
        Halted = "Halted",
        /// The driver that worked before is in force, not the spec's.
        RolledBack = "RolledBack",
        /// Every node has had this driver.
        Complete = "Complete",
    }
}

section! {
    /// The rollout of one revision of a driver. The operator reads this back; it is its memory.
    pub struct Rollout {
        /// Identifies this attempt.
        id: String,
        /// The fingerprint of the driver pod that the spec asks for.
        revision: String,
        /// The same, less the contents of its ConfigMaps and Secrets. New contents go on with this rollout.
        driver: String,
        /// The same, less the settings of the pod. An abort lasts until this changes.
        install: String,
        /// Which defaults apply to it. Absent on one that an earlier release began.
        defaults: i64,
        /// The version that the spec asks for.
        version: String,
        /// Fingerprints of what the pods take from OpenShift. A change to one starts a new rollout.
        platform: BTreeMap<String, String>,
        /// How far it has come.
        phase: RolloutPhase,
        /// Why it has halted or rolled back.
        message: String,
        /// The nodes that go first.
        canaries: Vec<String>,
        /// Since when all canaries have been healthy.
        soaking_since: Time,
        /// The rest of the fleet may follow the canaries.
        canaries_passed: bool,
        /// Up to 10 nodes whose loss would count against the new driver: it has failed on them, or is not proven.
        on_trial: Vec<NodeRef>,
        /// The nodes that were so lost.
        lost: Vec<String>,
        /// The fingerprint of the node selector, as it was before any edit that is still taking the driver off nodes.
        selector: String,
        /// How far such an edit has come.
        removal: Removal,
        /// When the next maintenance window opens, while none is open.
        next_window: Time,
        /// The last value of the retry annotation that was acted on.
        retried: String,
        /// The spec has returned to `lastReady`, so nodes go back at once.
        reverts: bool,
        /// A person has ended it.
        aborted: bool,
        /// The pause annotation, as it was understood.
        pause: Request,
        /// The expedite annotation, as it was understood.
        expedite: Request,
        /// The abort annotation, as it was understood.
        abort: Request,
        /// The driver to roll back to: the one that most healthy nodes ran when the rollout began, and this
        /// one once it is complete.
        last_ready: LastReady,
    }
}

section! {
    /// One node, and no other of the same name.
    pub struct NodeRef {
        /// Its name.
        name: String,
        /// Its UID.
        uid: String,
    }
}

section! {
    /// Taking the driver off the nodes that an edited selector no longer matches.
    pub struct Removal {
        /// Identifies the edit.
        id: String,
        /// The value of the promote annotation that it waits for, if it does.
        awaits: String,
        /// A person has agreed to leave the driver with no node.
        confirmed: bool,
        /// The nodes that go first.
        canaries: Vec<String>,
        /// Since when they have all been without the driver.
        soaking_since: Time,
        /// The rest may follow the canaries.
        canaries_passed: bool,
    }
}

section! {
    /// What a person has asked for with an annotation.
    pub struct Request {
        /// The annotation's value.
        value: String,
        /// The one rollout that it applies to. A pause applies to all.
        rollout: String,
        /// When it ends.
        until: Time,
    }
}

section! {
    /// A driver to roll back to.
    pub struct LastReady {
        /// Its fingerprint.
        revision: String,
        /// Its image, without the pool's suffix.
        image: String,
        /// What its pods are made from, as JSON.
        pod: String,
        /// The fingerprint of its module parameters.
        parameters: String,
    }
}
