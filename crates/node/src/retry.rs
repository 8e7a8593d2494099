use std::time::Duration;

use tokio::time::Instant;

use crate::RequestError;

/// Pauses that grow between attempts, until the caller's patience has run out.
pub(crate) struct Backoff {
    pause: Duration,
    give_up_at: Instant,
}

impl Backoff {
    const FIRST_PAUSE: Duration = Duration::from_millis(20);
    const LONGEST_PAUSE: Duration = Duration::from_secs(4);

    pub(crate) fn new(patience: Duration) -> Self {
        Self { pause: Self::FIRST_PAUSE, give_up_at: after(patience) }
    }

    /// Waits for the next attempt, or gives the error back if there is to be none.
    pub(crate) async fn pause_after(&mut self, error: RequestError) -> Result<(), RequestError> {
        let next = Instant::now() + self.pause.max(error.retry_after().unwrap_or_default());
        if !is_transient(&error) || next > self.give_up_at {
            return Err(error);
        }
        tracing::debug!("trying again: {error}");
        self.pause = (self.pause * 2).min(Self::LONGEST_PAUSE);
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
    let mut backoff = Backoff::new(patience);
    loop {
        match request().await {
            Ok(answer) => return Ok(answer),
            Err(error) => backoff.pause_after(error).await?,
        }
    }
}

/// The moment `duration` from now. One too long for the clock, such as [`Duration::MAX`], never comes.
pub fn after(duration: Duration) -> Instant {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    Instant::now() + duration.min(CENTURY)
}
