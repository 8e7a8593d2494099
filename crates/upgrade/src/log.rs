//! A node's latest maintenance. It bounds the repairs, and is the evidence for whoever looks at the node.

use gpu_driver_api::keys::MAINTENANCE_LOG;
use gpu_driver_model::{Node, NodePatch};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::task::Task;

const MOST_ENTRIES: usize = 10;

/// One time out of service, in the annotation [`MAINTENANCE_LOG`]. Fields may be added, with defaults, but never changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct LogEntry {
    /// When the node was cordoned.
    pub started: Timestamp,
    /// What was done, in order.
    pub tasks: Vec<Task>,
    /// The fault that a repair was for.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fault: String,
    /// Whether a person asked for that repair. Earlier ones then no longer count against the node.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_asked_for: bool,
    /// `Done`, `Superseded`, or why it has failed. Empty until then.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub outcome: String,
    /// For how long the node was out of service until then.
    pub seconds: u32,
    /// How many pods were evicted.
    pub evictions: u32,
}

impl LogEntry {
    /// Those of a node, the latest first.
    pub fn all(node: &Node) -> Vec<Self> {
        let text = node.annotations.get(MAINTENANCE_LOG);
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// Changes the entry of the outage that `started` then, or adds one.
    pub(crate) fn edit(node: &Node, started: Timestamp, patch: &mut NodePatch, edit: impl FnOnce(&mut Self)) {
        let mut all = Self::all(node);
        if all.first().is_none_or(|latest| latest.started != started) {
            all.insert(0, Self { started, ..Self::default() });
        }
        let mut before = all[0].clone();
        edit(&mut all[0]);
        // A new request in the same outage must not wipe out what has been tried.
        let is_retried = !before.outcome.is_empty() && all[0].outcome.is_empty();
        if is_retried || before.tasks.iter().any(|task| !all[0].tasks.contains(task)) {
            if before.outcome.is_empty() {
                before.outcome = "Superseded".into();
            }
            all.insert(1, before);
        }
        all.truncate(MOST_ENTRIES);
        patch.annotate(node, MAINTENANCE_LOG, serde_json::to_string(&all).ok().as_deref());
    }
}
