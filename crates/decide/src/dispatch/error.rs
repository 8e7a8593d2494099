//! What the API server's refusals mean.

use std::time::Duration;

use crate::decision::Write;

/// Why a request failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WriteError {
    /// The HTTP status. `None` if the API server did not answer.
    pub code: Option<u16>,
    /// What went wrong.
    pub message: String,
    /// How long the API server asked its client to wait.
    pub retry_after: Option<Duration>,
}

impl WriteError {
    /// A failure that asks for no particular wait.
    pub fn new(code: Option<u16>, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), retry_after: None }
    }

    /// Whether it only means that the object has changed or gone, which a watch is about to show.
    pub(super) fn is_outdated(&self, write: &Write) -> bool {
        let creates =
            matches!(write, Write::CreatePod(..) | Write::ApplyCompanion(_) | Write::PutDaemonSet(_));
        match self.code {
            _ if self.is_from_admission() => false,
            Some(409) => !matches!(write, Write::Evict(_)),
            Some(404) => !creates,
            _ => false,
        }
    }

    /// Whether a webhook or a policy has said no. Those choose their own status, which so means nothing.
    pub fn is_from_admission(&self) -> bool {
        ["admission webhook", "calling webhook", "ValidatingAdmissionPolicy"]
            .iter()
            .any(|it| self.message.contains(it))
    }

    /// Whether the request itself is unwelcome, so that sending it again changes nothing.
    pub(super) fn is_denial(&self) -> bool {
        matches!(self.code, Some(400 | 403 | 422)) || self.message.contains("denied the request")
    }

    /// Whether a PodDisruptionBudget has refused an eviction.
    pub(super) fn is_from_budget(&self) -> bool {
        let names_budget =
            ["disruption budget", "PodDisruptionBudget"].iter().any(|it| self.message.contains(it));
        names_budget && !self.is_from_admission()
    }

    /// Whether the API server itself is overloaded, so that every request should wait.
    pub(super) fn is_throttling(&self) -> bool {
        self.code == Some(429) && !self.is_from_budget() && !self.is_from_admission()
    }
}
