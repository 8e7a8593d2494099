//! What `/readyz` answers.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

/// Longer than the longest pause between retries, so a lasting failure never looks healed in between.
const FAILURE_LASTS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Health(Mutex<State>);

#[derive(Default)]
struct State {
    role: Role,
    /// With until when it counts.
    failure: Option<(String, Instant)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Role {
    #[default]
    Starting,
    Standby,
    Leading,
}

impl Health {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It has no view of the cluster, and knows of no other leader.
    pub(crate) fn starting(&self) {
        self.state().role = Role::Starting;
    }

    /// Another replica holds the lease.
    pub(crate) fn standby(&self) {
        self.state().role = Role::Standby;
    }

    pub(crate) fn synced(&self) {
        *self.state() = State { role: Role::Leading, failure: None };
    }

    /// The failure counts for longer if the API server has asked for a pause.
    pub(crate) fn failed(&self, problem: String, retry_after: Option<Duration>) {
        let until = Instant::now() + FAILURE_LASTS + retry_after.unwrap_or_default();
        self.state().failure = Some((problem, until));
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.state().role == Role::Leading
    }

    /// What it is doing, or why it is not ready.
    pub(crate) fn readiness(&self) -> Result<&'static str, String> {
        let state = self.state();
        match (&state.failure, state.role) {
            (Some((problem, until)), _) if Instant::now() < *until => Err(problem.clone()),
            (_, Role::Starting) => Err("waiting for the first list of every watch".into()),
            (_, Role::Standby) => Ok("standing by"),
            (_, Role::Leading) => Ok("ok"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_outlasts_the_pause_that_the_api_server_asks_for() {
        let (health, pause) = (Health::default(), FAILURE_LASTS * 3);
        health.synced();
        let retry_at = Instant::now() + pause;
        health.failed("throttled".into(), Some(pause));
        assert!(health.state().failure.as_ref().is_some_and(|(_, until)| *until > retry_at));
        assert_eq!(health.readiness(), Err("throttled".into()));
    }
}
