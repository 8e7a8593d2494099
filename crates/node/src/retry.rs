use std::time::Duration;

use gpu_driver_model::Backoff;
use tokio::time::Instant;

use crate::RequestError;

const REQUEST_BACKOFF: Backoff = Backoff::new(Duration::from_millis(40), Duration::from_secs(4));

/// Counts failures in a row, to pause for longer after each.
pub(crate) struct Failures {
    backoff: Backoff,
    count: u32,
}

impl Failures {
    pub(crate) fn new(backoff: Backoff) -> Self {
        Self { backoff, count: 0 }
    }

    /// Counts one more, and gives the pause before the next attempt.
    pub(crate) fn next_pause(&mut self) -> Duration {
        self.count = self.count.saturating_add(1);
        self.backoff.pause(self.count, fastrand::u64(..))
    }

    /// As [`Self::next_pause`], but at least as long as the API server asked for with `error`.
    pub(crate) fn pause_after(&mut self, error: &RequestError) -> Duration {
        self.next_pause().max(error.retry_after().unwrap_or_default())
    }

    pub(crate) fn reset(&mut self) {
        self.count = 0;
    }
}

/// The attempts at one request, which end when the caller's patience has run out.
pub(crate) struct Retries {
    failures: Failures,
    give_up_at: Instant,
}

impl Retries {
    pub(crate) fn new(patience: Duration) -> Self {
        Self { failures: Failures::new(REQUEST_BACKOFF), give_up_at: after(patience) }
    }

    /// Waits for the next attempt, or gives the error back if there is to be none.
    pub(crate) async fn wait_after(&mut self, error: RequestError) -> Result<(), RequestError> {
        let next = Instant::now() + self.failures.pause_after(&error);
        if !is_transient(&error) || next > self.give_up_at {
            return Err(error);
        }
        tracing::debug!("trying again: {error}");
        tokio::time::sleep_until(next).await;
        Ok(())
    }
}

/// Whether trying again can help: no answer, a conflict, an expired version, throttling or a server error.
pub(crate) fn is_transient(error: &RequestError) -> bool {
    error.code().is_none_or(|code| matches!(code, 409 | 410 | 429 | 500..))
}

/// Repeats a request after conflicts and outages, for as long as `patience`.
pub(crate) async fn with_retries<T, F>(patience: Duration, request: impl Fn() -> F) -> Result<T, RequestError>
where
    F: Future<Output = Result<T, RequestError>>,
{
    let mut retries = Retries::new(patience);
    loop {
        match request().await {
            Ok(answer) => return Ok(answer),
            Err(error) => retries.wait_after(error).await?,
        }
    }
}

/// The moment `duration` from now. One too long for the clock, such as [`Duration::MAX`], never comes.
pub fn after(duration: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    Instant::now() + duration.min(CENTURY)
}
