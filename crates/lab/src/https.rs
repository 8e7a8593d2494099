//! HTTPS servers on loopback, under the API server's own certificate, which its clients already trust.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::serve::Listener;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;

use crate::control_plane::{CERTIFICATE, KEY};
use crate::{Lab, locked};

impl Lab {
    /// TLS for a server on loopback, with the API server's certificate.
    pub fn server_tls(&self) -> Result<Arc<ServerConfig>> {
        let plane = &self.cluster.plane;
        let chain = CertificateDer::pem_file_iter(plane.file(CERTIFICATE))?.collect::<Result<_, _>>()?;
        let key = PrivateKeyDer::from_pem_file(plane.file(KEY))?;
        #[allow(deprecated, reason = "it is the provider that kube uses; it lacks post-quantum key exchange")]
        let builder = ServerConfig::builder_with_provider(Arc::new(ring::default_provider()));
        let config = builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key)?;
        Ok(Arc::new(config))
    }

    /// Serves `router` until the lab ends, and returns its URL.
    pub async fn serve_https(&self, router: Router) -> Result<String> {
        let listener = TlsListener {
            tcp: TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?,
            acceptor: TlsAcceptor::from(self.server_tls()?),
            handshakes: JoinSet::new(),
        };
        let url = format!("https://{}", listener.local_addr()?);
        locked(&self.tasks).spawn(async { axum::serve(listener, router).await.unwrap_or_default() });
        Ok(url)
    }
}

struct TlsListener {
    tcp: TcpListener,
    acceptor: TlsAcceptor,
    /// They run side by side, so that a frozen client holds up no other.
    handshakes: JoinSet<io::Result<(TlsStream<TcpStream>, SocketAddr)>>,
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            tokio::select! {
                (stream, peer) = Listener::accept(&mut self.tcp) => {
                    let acceptor = self.acceptor.clone();
                    self.handshakes.spawn(async move {
                        stream.set_nodelay(true)?;
                        Ok((acceptor.accept(stream).await?, peer))
                    });
                }
                Some(handshake) = self.handshakes.join_next() => if let Ok(Ok(connection)) = handshake {
                    return connection;
                },
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
