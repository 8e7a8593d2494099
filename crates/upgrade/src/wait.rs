//! Why something waits.

use gpu_driver_api::Reason;
use jiff::Timestamp;

/// Why a node, a driver or a component does not get on. Status shows it as a blocker.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Wait {
    /// The kind of reason.
    pub reason: Reason,
    /// The details. Empty where the reason says it all.
    pub detail: String,
    /// When the node entered its present state, if that is recorded on it.
    pub since: Option<Timestamp>,
}

impl Wait {
    /// A wait whose beginning is not recorded.
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, detail: detail.into(), since: None }
    }
}

impl From<Reason> for Wait {
    fn from(reason: Reason) -> Self {
        Self::new(reason, "")
    }
}
