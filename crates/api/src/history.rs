use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One rollout, under way or over.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct RolloutRecord {
    /// Its `status.rollout.id`.
    pub id: String,
    /// The version that it replaces on most nodes. Absent for a first install.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The version that the spec asked for.
    pub to: String,
    /// When it began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started: Option<Time>,
    /// When it ended. For one that is rolled back or aborted, when the last node was back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished: Option<Time>,
    /// What has become of it.
    pub outcome: RolloutOutcome,
    /// What it has cost, with the way back if there was one. A node counts once it has returned to service.
    #[serde(flatten)]
    pub cost: RolloutCost,
    /// The part of the cost that is from nodes which have since left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub departed: Option<RolloutCost>,
}

/// What a rollout has cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct RolloutCost {
    /// Nodes that have been through an upgrade.
    pub nodes: i64,
    /// Pods that were evicted from them.
    pub evictions: i64,
    /// The time from cordon to release, summed over the nodes.
    pub node_seconds_out_of_service: i64,
    /// The part of that until the nodes were empty.
    #[serde(skip_serializing_if = "is_zero")]
    pub node_seconds_emptying: i64,
    /// The part from then until their new drivers were ready.
    #[serde(skip_serializing_if = "is_zero")]
    pub node_seconds_starting_driver: i64,
    /// The part from then until their components had started and their checks had passed.
    #[serde(skip_serializing_if = "is_zero")]
    pub node_seconds_validating: i64,
}

fn is_zero(seconds: &i64) -> bool {
    *seconds == 0
}

names! {
    /// What has become of a rollout.
    #[derive(Default)]
    pub enum RolloutOutcome {
        /// It goes on, or waits.
        #[default]
        UnderWay = "UnderWay",
        /// Failures kept further nodes from starting.
        Halted = "Halted",
        /// Every node got its driver.
        Complete = "Complete",
        /// Its driver failed, and the earlier one was put back.
        RolledBack = "RolledBack",
        /// A person ended it.
        Aborted = "Aborted",
        /// Another began before it was complete.
        Superseded = "Superseded",
    }
}
