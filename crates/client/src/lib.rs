//! The kubectl plugin's client, from any kubeconfig and proxy that kubectl takes.
//!
//! It is made of kube's layers, with what kube's own client lacks: kubectl's reading of `KUBECONFIG` and the
//! proxy variables, a login to a SOCKS proxy, version 1 client certificates, and saving a renewed OIDC token.
//! Unlike the other libraries, this one chooses the TLS library: rustls with ring.
//!
//! ```no_run
//! # async fn example() -> Result<(), gpu_driver_client::Error> {
//! let client = gpu_driver_client::connect(None, Some("staging"))?;
//! # Ok(())
//! # }
//! ```

mod credentials;
mod error;
mod kubeconfig;
mod no_proxy;
mod oidc;
mod proxy;
mod tls;
mod transport;

use std::path::Path;

use kube::Client;
use kube::client::ConfigExt;
use tower::{ServiceBuilder, ServiceExt};

use crate::credentials::Credentials;
pub use crate::error::Error;
use crate::kubeconfig::Target;

/// A client for `context`, or else for the current one. It never repeats a request by itself.
///
/// Without `kubeconfig` it reads `KUBECONFIG` or else `~/.kube/config`, and if those name no context it takes
/// the pod's ServiceAccount. Call it within a tokio runtime. It runs any credential plugin.
pub fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Client, Error> {
    let Target { mut config, proxy, files } = kubeconfig::load(kubeconfig, context)?;
    let Credentials { layer, oidc } = Credentials::take_from(&mut config, files)?;
    let transport = transport::open(&config, proxy)?;

    let send = tower::service_fn(move |mut request: http::Request<kube::client::Body>| {
        let (transport, oidc) = (transport.clone(), oidc.clone());
        async move {
            if let Some(oidc) = oidc {
                let authorization = oidc.lock().await.authorization().await?;
                request.headers_mut().insert(http::header::AUTHORIZATION, authorization);
            }
            Ok::<_, tower::BoxError>(transport.oneshot(request).await?)
        }
    });
    let impersonation = config.extra_headers_layer().map_err(Error::in_field("as"))?;
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(layer)
        .layer(impersonation)
        .service(send);
    Ok(Client::new(service, config.default_namespace))
}
