use gpu_driver_node::RequestError;

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A request to the API server failed.
    #[error("cannot {action}: {cause}")]
    Request {
        /// What was tried, such as `read node gpu-1`.
        action: String,
        /// What went wrong.
        cause: RequestError,
    },
    /// A manifest cannot be used.
    #[error("{name}: {problem}")]
    Manifest {
        /// Its file.
        name: String,
        /// What is wrong, and how to mend it.
        problem: String,
    },
    /// The command names nothing that exists, or does not say which of several is meant.
    #[error("{0}")]
    NotFound(String),
    /// The command makes no sense in the cluster's present state.
    #[error("{0}")]
    NotApplicable(String),
    /// What the operator has put on the cluster cannot be taken off.
    #[error(transparent)]
    Cleanup(gpu_driver_setup::Error),
    /// A report cannot be written in the format asked for.
    #[error("cannot write the report: {0}")]
    Format(String),
    /// A file cannot be written.
    #[error("cannot write {path}: {problem}")]
    File {
        /// Its path.
        path: String,
        /// What went wrong.
        problem: String,
    },
}

impl Error {
    /// For `map_err`.
    pub(crate) fn during(action: impl Into<String>) -> impl FnOnce(RequestError) -> Self {
        |cause| Self::Request { action: action.into(), cause }
    }

    pub(crate) fn no_node(name: &str) -> Self {
        Self::NotFound(format!("there is no node {name:?}; `kubectl get nodes` lists them"))
    }
}
