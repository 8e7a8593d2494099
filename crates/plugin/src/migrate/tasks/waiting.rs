//! Waiting for the cluster.

use std::time::Duration;

use tokio::time::Instant;

use crate::Error;

const PATIENCE: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_millis(500);

/// Waits until `missing` finds nothing missing.
pub(super) async fn wait(missing: impl AsyncFn() -> Result<Option<String>, Error>) -> Result<(), Error> {
    let deadline = Instant::now() + PATIENCE;
    while let Some(what) = missing().await? {
        if Instant::now() > deadline {
            return Err(Error::NotApplicable(format!(
                "after 5 minutes {what}; put that right, and run the script again"
            )));
        }
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}
