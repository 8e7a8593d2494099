//! kube's client, as the programs that run in the cluster use it.

use std::path::PathBuf;

use kube::config::{InClusterError, Kubeconfig, KubeconfigError};
use kube::{Client, Config};

/// Why there is no client.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// There is no kubeconfig, and no ServiceAccount either.
    #[error("this is not a pod with a ServiceAccount ({0})")]
    NoPod(InClusterError),
    /// The kubeconfig, or the credentials, cannot be used.
    #[error("{0}")]
    Unusable(String),
}

/// A client for [`client_config`].
pub fn connect(kubeconfigs: &[PathBuf]) -> Result<Client, ConnectError> {
    Client::try_from(client_config(kubeconfigs)?).map_err(unusable)
}

/// The settings in these kubeconfig files or, without any, those of the pod's ServiceAccount. Missing files are
/// passed over, unless all are. A client with them never repeats a request by itself.
pub fn client_config(kubeconfigs: &[PathBuf]) -> Result<Config, ConnectError> {
    let mut config = match kubeconfigs {
        [] => Config::incluster().map_err(ConnectError::NoPod)?,
        files => read(files).map_err(unusable)?,
    };
    config.default_retry = false;
    Ok(config)
}

fn read(files: &[PathBuf]) -> Result<Config, KubeconfigError> {
    let none_exists = !files.iter().any(|file| file.exists());
    let mut files = files.iter().filter(|file| file.exists() || none_exists);
    files.try_fold(Kubeconfig::default(), |all, file| all.merge(Kubeconfig::read_from(file)?))?.try_into()
}

/// The lines after the first quote the file, and with it perhaps a key.
fn unusable(error: impl ToString) -> ConnectError {
    ConnectError::Unusable(error.to_string().lines().next().unwrap_or_default().into())
}
