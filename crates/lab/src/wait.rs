//! Waiting for conditions, with failures that say what was seen.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use crate::{Lab, locked};

/// Generous, because several labs share a small machine.
const PATIENCE: Duration = Duration::from_secs(90);
const LONGEST_REST: Duration = Duration::from_millis(750);
const SAMPLE_PERIOD: Duration = Duration::from_millis(150);

impl Lab {
    /// Repeats `check` until it returns `Ok`. Write it with `anyhow::ensure!`: on time-out the error
    /// holds its last message and the end of each operator's log.
    pub async fn eventually<T, F>(&self, what: &str, check: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.eventually_within(PATIENCE, what, check).await
    }

    /// [`Lab::eventually`] with a time limit of the caller's.
    pub async fn eventually_within<T, F>(
        &self,
        limit: Duration,
        what: &str,
        mut check: impl FnMut() -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let deadline = Instant::now() + limit;
        let mut pause = Duration::from_millis(20);
        loop {
            let began = Instant::now();
            let last = match tokio::time::timeout(PATIENCE, check()).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(error)) => error,
                Err(_) => anyhow!("the check itself hung"),
            };
            if Instant::now() > deadline {
                bail!("waited {limit:?} until {what}; last seen: {last:#}\n{}", self.diagnostics());
            }
            rest(pause, began).await;
            pause = (pause * 3 / 2).min(Duration::from_millis(250));
        }
    }

    /// Repeats `check` for `period`, and fails as soon as it does: for showing that nothing happens.
    pub async fn consistently<F>(
        &self,
        period: Duration,
        what: &str,
        mut check: impl FnMut() -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        let end = Instant::now() + period;
        loop {
            let began = Instant::now();
            let is_last = began > end;
            if let Err(error) = check().await {
                bail!("it stopped being true that {what}: {error:#}\n{}", self.diagnostics());
            }
            if is_last {
                return Ok(());
            }
            // From one start to the next, so that a slow check leaves no longer gap for a lapse to hide in.
            tokio::time::sleep_until((began + SAMPLE_PERIOD).into()).await;
        }
    }

    /// The end of each operator's log, and of any control plane program that has died.
    pub fn diagnostics(&self) -> String {
        let mut processes = self.cluster.plane.processes();
        processes.retain(|process| process.exit_status().is_some());
        processes.extend(locked(&self.operators).iter().cloned());
        processes.iter().map(|process| process.log_tail()).collect::<Vec<_>>().join("\n")
    }
}

/// Longer after a slow check, which would otherwise take the CPU from what it is waiting for.
async fn rest(at_least: Duration, check_began: Instant) {
    tokio::time::sleep((2 * check_began.elapsed()).clamp(at_least, LONGEST_REST)).await;
}
