//! A Kubernetes client from any kubeconfig and proxy that kubectl takes. All the programs connect with it.
//!
//! kube's own client differs from kubectl's in how it reads `NO_PROXY` and `KUBECONFIG`, cannot log in to a
//! SOCKS proxy, and does not save a renewed OIDC token. It also holds one copy of its HTTP code for each kind
//! of proxy. Unlike the other libraries, this one chooses the TLS library: rustls with ring.
//!
//! ```no_run
//! use gpu_driver_client::{Source, connect};
//!
//! # async fn example() -> Result<(), gpu_driver_client::Error> {
//! let client = connect(&Source::Usual, Some("staging"))?;
//! # Ok(())
//! # }
//! ```

mod connector;
mod credentials;
mod error;
mod kubeconfig;
mod no_proxy;
mod oidc;
mod proxy;
mod tls;
mod transport;

use kube::Client;
use kube::client::ConfigExt;
use tower::ServiceBuilder;

use crate::credentials::Credentials;
pub use crate::error::Error;
pub use crate::kubeconfig::Source;
use crate::kubeconfig::Target;
use crate::transport::Transport;

/// A client for `context`, or else for the current one. It never repeats a request by itself.
///
/// Call it within a tokio runtime. It runs the kubeconfig's credential plugin, if there is one.
pub fn connect(source: &Source, context: Option<&str>) -> Result<Client, Error> {
    tls::prefer_x25519();
    let Target { mut config, proxy, files } = source.load(context)?;
    let Credentials { layer, oidc } = Credentials::take_from(&mut config, files)?;
    let transport = Transport::new(tls::for_cluster(&config)?, config.tls_server_name.as_deref(), proxy)?;

    let send = tower::service_fn(move |mut request: http::Request<kube::client::Body>| {
        let (transport, oidc) = (transport.clone(), oidc.clone());
        async move {
            if let Some(oidc) = oidc {
                let authorization = oidc.lock().await.authorization().await?;
                request.headers_mut().insert(http::header::AUTHORIZATION, authorization);
            }
            Ok::<_, tower::BoxError>(transport.send(request).await?)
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
