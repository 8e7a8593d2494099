//! Opening a connection to a server, directly or through a proxy.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use rustls::ClientConfig;
use tower::{BoxError, Service, ServiceExt};

use crate::proxy::{Protocol, Proxy};

/// Both as in kubectl.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Connector {
    pub(crate) proxy: Option<Proxy>,
    /// For a proxy that is itself reached over TLS. As in kubectl, it is trusted on the same terms as the server.
    pub(crate) proxy_tls: Arc<ClientConfig>,
}

impl Connector {
    async fn open(self, server: Uri) -> Result<Stream, BoxError> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_keepalive(Some(KEEPALIVE));
        let Some(proxy) = self.proxy else {
            return Ok(Stream { io: Box::new(tcp.oneshot(server).await?), to_forwarding_proxy: false });
        };

        let to_forwarding_proxy = proxy.forwards_to(&server);
        let io: Box<dyn Io> = if proxy.protocol == Protocol::Socks {
            let mut socks = SocksV5::new(proxy.address, tcp);
            if let Some((user, password)) = proxy.login {
                socks = socks.with_auth(user, password);
            }
            Box::new(socks.oneshot(server).await?)
        } else {
            let to_proxy = HttpsConnector::from((tcp, self.proxy_tls));
            if to_forwarding_proxy {
                Box::new(to_proxy.oneshot(proxy.address).await?)
            } else {
                let mut tunnel = Tunnel::new(proxy.address.clone(), to_proxy);
                if let Some(authorization) = proxy.authorization() {
                    tunnel = tunnel.with_auth(authorization);
                }
                Box::new(tunnel.oneshot(server).await?)
            }
        };
        Ok(Stream { io, to_forwarding_proxy })
    }
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Stream, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let opening = tokio::time::timeout(CONNECT_TIMEOUT, self.clone().open(server));
        Box::pin(async move { opening.await? })
    }
}

trait Io: Read + Write + Send + Unpin {}

impl<T: Read + Write + Send + Unpin> Io for T {}

/// One type for every kind of connection, so that the HTTP code is in the program only once.
pub(crate) struct Stream {
    io: Box<dyn Io>,
    to_forwarding_proxy: bool,
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.to_forwarding_proxy)
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl Write for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
