//! Waiting for the cluster.

use std::pin::pin;
use std::time::Duration;

use futures::{Stream, StreamExt};
use gpu_driver_model::Named;
use gpu_driver_node::{Change, RequestError};

use crate::Error;

pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// Follows a watch until `done` holds for its objects, and returns them.
pub(crate) async fn wait_until<T: Named>(
    what: &str,
    changes: impl Stream<Item = Change<T>>,
    done: impl Fn(&[T]) -> bool,
) -> Result<Vec<T>, Error> {
    let follow = async {
        let (mut changes, mut all) = (pin!(changes), Vec::new());
        while let Some(change) = changes.next().await {
            match change.into_update() {
                Ok(update) => update.fold_into(&mut all),
                Err(error) if matches!(error.code(), Some(401 | 403)) => {
                    return Err(Error::while_trying_to(format!("wait until {what}"))(error));
                }
                Err(error) => {
                    tracing::warn!("waiting until {what}: {error}");
                    continue;
                }
            }
            if done(&all) {
                break;
            }
        }
        Ok(all)
    };
    tokio::time::timeout(PATIENCE, follow).await.map_err(|_| Error::TimedOut(what.into()))?
}

pub(crate) fn absent_is_fine<T: Default>(error: RequestError) -> Result<T, RequestError> {
    if error.code() == Some(404) { Ok(T::default()) } else { Err(error) }
}
