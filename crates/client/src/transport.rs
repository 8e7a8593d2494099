//! Sending HTTP requests to one server, over the connectors that kube's own client is made of.

use std::error::Error as _;
use std::time::Duration;

use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper::rt::{Read, Write};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::Config;
use kube::client::Body;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Service, ServiceExt};

use crate::proxy::Proxy;
use crate::{Error, tls};

/// As in kubectl.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub(crate) type Transport = BoxCloneSyncService<Request<Body>, Response<Incoming>, Error>;

pub(crate) fn open(config: &Config, proxy: Option<Proxy>) -> Result<Transport, Error> {
    let tls = tls::for_cluster(config)?;
    let name = config.tls_server_name.clone().map(ServerName::try_from);
    let name = name.transpose().map_err(Error::in_field("tls-server-name"))?;
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_connect_timeout(config.connect_timeout);
    tcp.set_keepalive(Some(KEEPALIVE));
    let Some(proxy) = proxy else { return Ok(over(tcp, tls, name, String::new())) };

    let way = format!("through the proxy {}: ", proxy.address);
    if proxy.is_socks() {
        let mut socks = SocksV5::new(proxy.address, tcp);
        if let Some((user, password)) = proxy.login {
            socks = socks.with_auth(user, password);
        }
        return Ok(over(socks.map_request(with_port), tls, name, way));
    }
    // As in kubectl, an HTTPS proxy is trusted on the same terms as the server.
    let mut tunnel = Tunnel::new(proxy.address.clone(), HttpsConnector::from((tcp, tls.clone())));
    if let Some(authorization) = proxy.authorization() {
        tunnel = tunnel.with_auth(authorization);
    }
    Ok(over(tunnel.map_request(with_port), tls, name, way))
}

/// Both proxy connectors take a missing port for 443, whatever the scheme.
fn with_port(server: Uri) -> Uri {
    let host = server.host().filter(|_| server.scheme_str() == Some("http") && server.port().is_none());
    host.and_then(|host| format!("http://{host}:80").parse().ok()).unwrap_or(server)
}

/// `name` is expected in the server's certificate, in place of its host. `way` starts each error.
fn over<C>(connector: C, tls: ClientConfig, name: Option<ServerName<'static>>, way: String) -> Transport
where
    C: Service<Uri, Future: Send, Error: Into<BoxError>> + Clone + Send + Sync + 'static,
    C::Response: Connection + Read + Write + Send + Unpin,
{
    let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = name {
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let connector = builder.enable_http1().wrap_connector(connector);
    let client = Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
    Transport::new(client.map_err(move |error| Error::Unreachable(format!("{way}{}", cause(&error)))))
}

/// The outermost error says only "client error".
fn cause(error: &legacy::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source());
    let mut words: Vec<_> = causes.map(ToString::to_string).collect();
    words.dedup();
    if words.is_empty() { error.to_string() } else { words.join(": ") }
}
