//! Sending HTTP requests to one server.

use std::error::Error as _;
use std::sync::Arc;

use http::{Request, Response, header};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::Body;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use crate::Error;
use crate::connector::Connector;
use crate::proxy::Proxy;

/// For each connection, and so each watch. Left alone, it grows to 400 KB with the first list and stays so.
/// A response's headers must fit; the API server cuts its warnings at 4,096 characters.
const BUFFER_BYTES: usize = 32 * 1024;

pub(crate) struct Transport {
    client: Client<HttpsConnector<Connector>, Body>,
    proxy: Option<Proxy>,
}

impl Transport {
    /// `server_name` is expected in the server's certificate, in place of the host in its URL.
    pub(crate) fn new(
        tls: ClientConfig,
        server_name: Option<&str>,
        proxy: Option<Proxy>,
    ) -> Result<Arc<Self>, Error> {
        let connector = Connector { proxy: proxy.clone(), proxy_tls: Arc::new(tls.clone()) };
        let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = server_name {
            let name = ServerName::try_from(name.to_owned()).map_err(Error::in_field("tls-server-name"))?;
            builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let connector = builder.enable_http1().wrap_connector(connector);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .http1_max_buf_size(BUFFER_BYTES)
            .build(connector);
        Ok(Arc::new(Self { client, proxy }))
    }

    pub(crate) async fn send(&self, mut request: Request<Body>) -> Result<Response<Incoming>, Error> {
        let forwarding = self.proxy.as_ref().filter(|proxy| proxy.forwards_to(request.uri()));
        if let Some(authorization) = forwarding.and_then(Proxy::authorization) {
            request.headers_mut().insert(header::PROXY_AUTHORIZATION, authorization);
        }
        self.client.request(request).await.map_err(|error| {
            // The outermost error says only "client error".
            let causes = std::iter::successors(error.source(), |cause| (*cause).source());
            let mut words: Vec<_> = causes.map(ToString::to_string).collect();
            words.dedup();
            let cause = if words.is_empty() { error.to_string() } else { words.join(": ") };
            Error::Unreachable(match &self.proxy {
                Some(proxy) => format!("through the proxy {}: {cause}", proxy.address),
                None => cause,
            })
        })
    }
}
