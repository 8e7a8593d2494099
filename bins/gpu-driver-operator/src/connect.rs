//! The operator's client, which keeps dozens of connections open.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpu_driver_node::client_config;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::Client;
use kube::client::ConfigExt;
use tower::{BoxError, ServiceBuilder};

/// For each connection, and so each watch. In kube's own client it grows to 400 KB with the first list and stays
/// so. A response's headers must fit; the API server cuts its warnings at 4,096 characters.
const BUFFER_BYTES: usize = 32 * 1024;

pub(crate) fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    match kubeconfig {
        Some(path) => {
            client(&[path.into()]).with_context(|| format!("cannot use --kubeconfig {}", path.display()))
        }
        None => client(&usual_files())
            .context("no cluster to talk to; run in a pod, or set --kubeconfig or KUBECONFIG"),
    }
}

fn usual_files() -> Vec<PathBuf> {
    let files: Vec<_> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    files.into_iter().filter(|file| file.exists()).collect()
}

fn client(kubeconfigs: &[PathBuf]) -> Result<Client> {
    prefer_x25519();
    let config = client_config(kubeconfigs)?;
    if config.proxy_url.is_some() {
        return Ok(Client::try_from(config)?);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(config.connect_timeout);
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .http1_max_buf_size(BUFFER_BYTES)
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

/// P-384, which comes first otherwise, would cost a millisecond for every connection.
fn prefer_x25519() {
    #[allow(deprecated, reason = "it is what kube would choose; ring lacks post-quantum key exchange")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.sort_by_key(|group| group.name() != rustls::NamedGroup::X25519);
    // It fails only if a provider is in place already.
    _ = provider.install_default();
}
