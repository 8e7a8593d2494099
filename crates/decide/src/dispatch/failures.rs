//! Writes that keep failing, and when each may be tried again.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use gpu_driver_model::Backoff;
use gpu_driver_model::syntax::one_line;

use super::uptime::Uptime;
use crate::decision::{Failure, Feedback, Target, Write};

pub(super) const FIRST_PAUSE: Duration = Duration::from_millis(200);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const BACKOFF: Backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);

/// Why a write failed.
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
            Some(409) => !matches!(write, Write::Evict(_)),
            Some(404) => !creates,
            _ => false,
        }
    }

    /// Whether the API server is overloaded. A disruption budget refuses an eviction with the same status.
    pub(super) fn is_throttling(&self) -> bool {
        self.code == Some(429) && !self.message.contains("disruption budget")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Failures(BTreeMap<Target, Failing>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Failing {
    node: Option<String>,
    pub(super) message: String,
    /// How often in a row.
    pub(super) count: u32,
    pub(super) retry_at: Uptime,
}

impl Failures {
    pub(super) fn record(&mut self, write: &Write, error: &WriteError, now: Uptime) -> &Failing {
        let target = write.target();
        let count = self.0.get(&target).map_or(0, |before| before.count).saturating_add(1);
        // Each target gets its own jitter, so that writes which failed together are not retried together.
        let mut seed = DefaultHasher::new();
        target.hash(&mut seed);
        let pause = BACKOFF.pause(count, seed.finish()).max(error.retry_after.unwrap_or_default());
        let message = one_line(&format!("cannot {write}: {}", error.message));
        let failing = Failing { node: write.node().map(Into::into), message, count, retry_at: now + pause };
        self.0.remove(&target);
        self.0.entry(target).or_insert(failing)
    }

    pub(super) fn forget(&mut self, target: &Target) {
        self.0.remove(target);
    }

    /// Forgets the failures whose pause is over and that no longer matter. Returns whether there were any.
    pub(super) fn forget_unless(&mut self, matters: impl Fn(&Target) -> bool, now: Uptime) -> bool {
        let before = self.0.len();
        self.0.retain(|target, failing| now < failing.retry_at || matters(target));
        self.0.len() < before
    }

    pub(super) fn retry_at(&self, target: &Target) -> Option<Uptime> {
        Some(self.0.get(target)?.retry_at)
    }

    /// When the next pause ends.
    pub(super) fn next_retry(&self, now: Uptime) -> Option<Uptime> {
        self.0.values().map(|failing| failing.retry_at).filter(|at| *at > now).min()
    }

    pub(super) fn report(&self, feedback: &mut Feedback, now: Uptime) {
        for (target, failing) in &self.0 {
            let failure = Failure::new(failing.message.clone(), now < failing.retry_at);
            match &failing.node {
                Some(node) => feedback.nodes.insert(node.clone(), failure),
                None => feedback.objects.insert(target.clone(), failure),
            };
        }
    }
}
