use std::fmt::Display;
use std::path::PathBuf;

/// Why there is no client, or why it cannot send a request.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is neither a kubeconfig nor a pod's ServiceAccount.
    #[error("{0}")]
    NoCluster(String),
    /// A kubeconfig file cannot be read.
    #[error("cannot read {}: {problem}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A field of the kubeconfig, or an environment variable, cannot be used.
    #[error("{name}: {problem}")]
    Setting {
        /// The field or variable.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A request got no answer.
    #[error("{0}")]
    Unreachable(String),
    /// The OIDC provider gave no new token.
    #[error("cannot renew the OIDC token: {0}; log in again")]
    Renewal(String),
}

impl Error {
    pub(crate) fn setting(name: &str, problem: impl Display) -> Self {
        Self::Setting { name: name.into(), problem: problem.to_string() }
    }

    /// For `map_err`.
    pub(crate) fn in_field<E: Display>(name: &str) -> impl FnOnce(E) -> Self {
        move |problem| Self::setting(name, problem)
    }
}
