//! Telling the cluster what the validator's main container finds. While nothing changes, no request is made.

use std::path::Path;
use std::time::Duration;

use gpu_driver_api::keys::{DRIVER_USABLE, GPU_FAULT};
use tokio::sync::watch;
use tracing::{info, warn};

use super::fault::Fault;
use crate::sick::GpuFault;
use crate::{Connect, Error, Settings, cluster, files};

/// Has a file for each condition that this pod may have. It is an `emptyDir`, which lasts as long as the pod's status.
const NOTES: &str = "/var/lib/nvidia-validator";
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// `tell` returns whether nothing is left to try again.
pub(super) async fn keep_reporting<T: Clone>(mut faults: watch::Receiver<T>, tell: impl AsyncFn(T) -> bool) {
    let mut pause = FIRST_PAUSE;
    loop {
        let fault = faults.borrow_and_update().clone();
        let is_done = tell(fault).await;
        tokio::select! {
            changed = faults.changed() => match changed {
                Ok(()) => pause = FIRST_PAUSE,
                Err(_) => return,
            },
            () = tokio::time::sleep(pause), if !is_done => pause = LONGEST_PAUSE.min(pause * 2),
        }
    }
}

pub(super) async fn of_driver(settings: &Settings, connect: Connect<'_>, fault: Option<Fault>) -> bool {
    let needs_new_pod = fault.as_ref().is_some_and(Fault::needs_new_pod);
    if needs_new_pod && validate_again(settings, connect).await {
        return true;
    }
    let cause = fault.map(|fault| fault.to_string());
    let condition = cause.as_deref().map(|cause| ["False", "CheckFailed", cause]);
    set_condition(settings, connect, (DRIVER_USABLE, "reported"), condition).await && !needs_new_pod
}

pub(super) async fn of_gpus(settings: &Settings, connect: Connect<'_>, fault: Option<GpuFault>) -> bool {
    let condition = fault.as_ref().map(|fault| ["True", fault.remedy.as_str(), &fault.cause]);
    set_condition(settings, connect, (GPU_FAULT, "reported-gpus"), condition).await
}

async fn set_condition(
    settings: &Settings,
    connect: Connect<'_>,
    (kind, note): (&str, &str),
    condition: Option<[&str; 3]>,
) -> bool {
    let note = Path::new(NOTES).join(note);
    let set = async {
        if condition.is_some() {
            // First, since a request whose answer is lost may still have been carried out.
            std::fs::write(&note, "").map_err(|cause| Error::file("write", &note, cause))?;
            cluster::report(settings, connect, kind, condition).await?;
            info!("put the cause into this pod's status");
        } else if note.exists() {
            cluster::report(settings, connect, kind, None).await?;
            files::remove(&note)?;
            info!("took the cause out of this pod's status");
        }
        Ok(())
    };
    set.await.inspect_err(|error: &Error| warn!("cannot update this pod's status: {error}")).is_ok()
}

async fn validate_again(settings: &Settings, connect: Connect<'_>) -> bool {
    let deleted = cluster::delete_this_pod(settings, connect).await;
    match &deleted {
        Ok(()) => info!("deleted this pod, so that its successor validates the driver"),
        Err(error) => warn!("delete this pod to validate the driver again; it cannot do so itself: {error}"),
    }
    deleted.is_ok()
}
