//! Telling the cluster what the validator's main container finds. While nothing changes, no request is made.

use std::path::Path;
use std::time::Duration;

use tokio::sync::watch;
use tracing::{info, warn};

use super::fault::Fault;
use crate::{Connect, Error, Settings, cluster, files};

/// Exists while this pod may have the condition. It is in an `emptyDir`, which lasts as long as the pod's status.
const REPORTED: &str = "/var/lib/nvidia-validator/reported";
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub(super) async fn keep_reporting(
    settings: &Settings,
    connect: Connect<'_>,
    mut faults: watch::Receiver<Option<Fault>>,
) {
    let mut pause = FIRST_PAUSE;
    loop {
        let fault = faults.borrow_and_update().clone();
        let is_done = tell(settings, connect, fault.as_ref()).await;
        tokio::select! {
            changed = faults.changed() => match changed {
                Ok(()) => pause = FIRST_PAUSE,
                Err(_) => return,
            },
            () = tokio::time::sleep(pause), if !is_done => pause = LONGEST_PAUSE.min(pause * 2),
        }
    }
}

/// Returns whether nothing is left to try again.
async fn tell(settings: &Settings, connect: Connect<'_>, fault: Option<&Fault>) -> bool {
    let needs_new_pod = fault.is_some_and(Fault::needs_new_pod);
    if needs_new_pod && validate_again(settings, connect).await {
        return true;
    }
    let written = set_condition(settings, connect, fault).await;
    written.inspect_err(|error| warn!("cannot update this pod's status: {error}")).is_ok() && !needs_new_pod
}

async fn set_condition(
    settings: &Settings,
    connect: Connect<'_>,
    fault: Option<&Fault>,
) -> Result<(), Error> {
    let note = Path::new(REPORTED);
    match fault {
        Some(fault) => {
            // First, since a request whose answer is lost may still have been carried out.
            std::fs::write(note, "").map_err(|cause| Error::file("write", note, cause))?;
            cluster::report(settings, connect, Some(&fault.to_string())).await?;
            info!("put the cause into this pod's status");
        }
        None if note.exists() => {
            cluster::report(settings, connect, None).await?;
            files::remove(note)?;
            info!("took the cause out of this pod's status");
        }
        None => {}
    }
    Ok(())
}

async fn validate_again(settings: &Settings, connect: Connect<'_>) -> bool {
    let deleted = cluster::delete_this_pod(settings, connect).await;
    match &deleted {
        Ok(()) => info!("deleted this pod, so that its successor validates the driver"),
        Err(error) => warn!("delete this pod to validate the driver again; it cannot do so itself: {error}"),
    }
    deleted.is_ok()
}
