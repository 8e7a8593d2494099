use gpu_driver_api::Reason;
use gpu_driver_node::{DrainError, RequestError};

/// Why the node is not ready for a driver container.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A request to the API server failed for good.
    #[error("cannot {0}: {1}")]
    Request(&'static str, RequestError),
    /// An operation on the node's operating system failed.
    #[error(transparent)]
    Host(#[from] gpu_driver_host::Error),
    /// nouveau has the GPUs and could not be unloaded.
    #[error("{0}; blacklist nouveau on the node and reboot it")]
    Nouveau(gpu_driver_host::Error),
    /// Pods could not be evicted.
    #[error("cannot empty the node: {0}{advice}", advice = drain_advice(.0))]
    Drain(DrainError),
    /// These pods did not stop in time after their node label was paused.
    #[error("paused pods did not stop: {}; look at their events and finalizers", .0.join(", "))]
    OperandsRemain(Vec<String>),
    /// The driver is in use, for each of these reasons.
    #[error("the driver is in use: {}. Stop what holds it; the next run then goes on", .0.join("; "))]
    Busy(Vec<String>),
    /// The loaded driver seems to be the node's own, but its `nvidia-smi` failed like this.
    #[error(
        "no driver container loaded this driver, and the node's nvidia-smi fails: {0}. Repair or remove the \
         node's driver, or set FORCE_REINSTALL=true to unload it"
    )]
    HostDriverFailing(String),
    /// The caller asked for a stop.
    #[error("stopped by a signal before the node was ready")]
    Interrupted,
    /// The run failed with the first error, and putting the node back failed with the second.
    #[error("{0}. Also, {1}")]
    CleanUp(Box<Error>, Box<Error>),
    /// The driver is loaded, but by no driver container, and the node has no `nvidia-smi`.
    #[error(
        "no driver container loaded this driver, and the node has no nvidia-smi. To keep it, label the node \
         nvidia.com/gpu.deploy.driver=false. To replace it, remove it from the node, or set FORCE_REINSTALL=true"
    )]
    ForeignDriver,
}

impl Error {
    /// For `map_err`: `action` completes "cannot ...".
    pub(crate) fn during(action: &'static str) -> impl Fn(RequestError) -> Self {
        move |error| Self::Request(action, error)
    }

    /// Joins the results of a step and of the clean-up after it. If both failed, both errors are kept.
    pub(crate) fn combine<T>(step: Result<T, Self>, clean_up: Result<(), Self>) -> Result<T, Self> {
        match (step, clean_up) {
            (Err(first), Err(second)) => Err(Self::CleanUp(first.into(), second.into())),
            (step, clean_up) => clean_up.and(step),
        }
    }
}

fn drain_advice(error: &DrainError) -> &'static str {
    match error {
        DrainError::Forbidden(obstacle) if obstacle.reason == Reason::UnmanagedPod => {
            "; delete it, or set DRAIN_USE_FORCE=true"
        }
        DrainError::Forbidden(obstacle) if obstacle.reason == Reason::EmptyDirPod => {
            "; delete it, or set DRAIN_DELETE_EMPTYDIR_DATA=true"
        }
        DrainError::TimedOut(_) => "; DRAIN_TIMEOUT_SECONDS sets how long to wait",
        _ => "",
    }
}
