//! Keeping off the GPUs while the MIG manager partitions them.
//!
//! It never retries a busy GPU, and it deletes the validator's pod only afterwards. But it first says `pending`,
//! and then waits for the other components to stop.

use std::future::ready;
use std::time::Duration;

use futures::{Stream, StreamExt};
use gpu_driver_api::keys::MIG_CONFIG_STATE;
use tracing::warn;

use crate::wake::Waiter;
use crate::{Connect, Error, Settings, cluster};

/// A MIG manager that is killed or switched off leaves `pending` behind, and nothing else clears that.
const LONGEST_PARTITIONING: Duration = Duration::from_secs(300);

/// Starts the check once no partitioning is under way, and gives it up if one begins. Only the end of the process
/// makes CUDA let go of the GPUs, so that is an error.
pub(super) async fn between_partitionings<T>(
    settings: &Settings,
    connect: Connect<'_>,
    check: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    // Without the API server the MIG manager does nothing either.
    let unknown = |error: &Error| warn!("cannot tell whether the MIG manager is at work: {error}");
    let Ok(nodes) = cluster::follow_node(settings, connect).inspect_err(unknown) else { return check.await };
    let partitions = nodes.map(|node| {
        node.inspect_err(unknown).ok().map(|node| node.label(MIG_CONFIG_STATE) == Some("pending"))
    });
    in_a_pause(partitions, Waiter::on(&settings.output_dir), LONGEST_PARTITIONING, check).await
}

/// `partitions` says whether the manager is at work, if that is known.
async fn in_a_pause<T>(
    mut partitions: impl Stream<Item = Option<bool>> + Unpin,
    mut waiter: Waiter,
    patience: Duration,
    check: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    if partitions.next().await == Some(Some(true)) {
        waiter.explain(&format!("the MIG manager is partitioning the GPUs, by the label {MIG_CONFIG_STATE}"));
        let end = partitions.by_ref().any(|partitions| ready(partitions == Some(false)));
        if tokio::time::timeout(patience, end).await.is_err() {
            warn!("{MIG_CONFIG_STATE} stays pending, and is taken to be left over");
            return check.await;
        }
        waiter.done();
    }
    tokio::select! {
        result = check => result,
        true = partitions.any(|partitions| ready(partitions == Some(true))) => {
            Err(Error::Gpu("the MIG manager has begun to partition the GPUs; they are checked afterwards".into()))
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::stream;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test]
    async fn a_label_that_is_left_over_delays_the_check_and_no_more() {
        let (start, folder) = (Instant::now(), tempfile::tempdir().unwrap());
        let patience = Duration::from_millis(20);
        let left_over = stream::iter([Some(true); 2]).chain(stream::pending());
        let waited =
            in_a_pause(left_over, Waiter::on(folder.path()), patience, async { Ok(start.elapsed()) }).await;
        assert!(waited.unwrap() >= patience);
    }
}
