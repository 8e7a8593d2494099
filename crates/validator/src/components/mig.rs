//! Keeping off the GPUs while the MIG manager partitions them.
//!
//! It never retries a busy GPU, and it deletes the validator's pod only afterwards. But it first says `pending`,
//! and then waits for the other components to stop.

use std::future::ready;

use futures::StreamExt;
use gpu_driver_api::keys::MIG_CONFIG_STATE;
use tracing::warn;

use crate::wake::Waiter;
use crate::{Connect, Error, Settings, cluster};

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
    let mut partitions = nodes.map(|node| {
        node.inspect_err(unknown).ok().map(|node| node.label(MIG_CONFIG_STATE) == Some("pending"))
    });

    let mut waiter = Waiter::on(&settings.output_dir);
    if partitions.next().await == Some(Some(true)) {
        waiter.explain(&format!("the MIG manager is partitioning the GPUs, by the label {MIG_CONFIG_STATE}"));
        partitions.by_ref().any(|partitions| ready(partitions == Some(false))).await;
        waiter.done();
    }
    tokio::select! {
        result = check => result,
        true = partitions.any(|partitions| ready(partitions == Some(true))) => {
            Err(Error::Gpu("the MIG manager has begun to partition the GPUs; they are checked afterwards".into()))
        }
    }
}
