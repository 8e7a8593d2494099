//! Why a check fails or a wait goes on. The text ends up in logs and in the pod's status.

use std::io;
use std::path::PathBuf;

/// Why a check failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting that the component needs is empty.
    #[error("{0} is not set; this component needs it")]
    Unset(&'static str),
    /// A file operation failed.
    #[error("cannot {action} {}: {cause}", path.display())]
    File {
        /// What was tried, such as `write`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the kernel said.
        cause: io::Error,
    },
    /// The node has no working driver, or no longer the one that was checked.
    #[error("{0}")]
    Driver(String),
    /// The container runtime is not set up for GPUs.
    #[error("{0}")]
    Runtime(String),
    /// NVML or CUDA found a fault.
    #[error("{0}")]
    Gpu(String),
    /// The API server could not be used.
    #[error("cannot use the API server: {0}")]
    Cluster(String),
    /// The metrics server could not run.
    #[error("cannot serve metrics on port {port}: {cause}; check METRICS_PORT")]
    Serve {
        /// The port.
        port: u16,
        /// What the kernel said.
        cause: io::Error,
    },
    /// A signal came while it waited. The termination message already says what for.
    #[error("stopped by a signal")]
    Stopped,
}

impl Error {
    pub(crate) fn file(action: &'static str, path: impl Into<PathBuf>, cause: impl Into<io::Error>) -> Self {
        Self::File { action, path: path.into(), cause: cause.into() }
    }

    pub(crate) fn driver(cause: impl ToString) -> Self {
        Self::Driver(cause.to_string())
    }
}
