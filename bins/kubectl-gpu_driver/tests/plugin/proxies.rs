//! HTTP, HTTPS and SOCKS proxies on loopback. Each wants a login, and leads only to the lab's API server.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

/// Only these proxies know this name, so a request that arrives has gone through one.
pub(crate) const API_SERVER: &str = "api.lab.invalid";
pub(crate) const LOGIN: &str = "me:p%40ss";
const BASIC_LOGIN: &str = "Basic bWU6cEBzcw==";

#[derive(Clone)]
pub(crate) enum Protocol {
    Http,
    Https(Arc<ServerConfig>),
    Socks,
}

/// Serves until the test ends.
pub(crate) async fn start(protocol: Protocol, api_server: SocketAddr) -> Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(protocol.clone(), client, api_server));
        }
    });
    Ok(address)
}

async fn serve(protocol: Protocol, client: TcpStream, api_server: SocketAddr) -> Result<()> {
    match protocol {
        Protocol::Http => tunnel(client, api_server).await,
        Protocol::Https(tls) => tunnel(TlsAcceptor::from(tls).accept(client).await?, api_server).await,
        Protocol::Socks => socks(client, api_server).await,
    }
}

async fn tunnel(client: impl AsyncRead + AsyncWrite + Unpin, api_server: SocketAddr) -> Result<()> {
    let mut client = BufReader::new(client);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(client.read_line(&mut head).await? > 0);
    }
    ensure!(head.starts_with(&format!("CONNECT {API_SERVER}:443 ")));
    if !head.contains(BASIC_LOGIN) {
        return Ok(client.write_all(b"HTTP/1.1 407 Who are you\r\n\r\n").await?);
    }
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    relay(client, api_server).await
}

/// RFC 1928, with the login of RFC 1929.
async fn socks(mut client: TcpStream, api_server: SocketAddr) -> Result<()> {
    let connect =
        [&[5, 1, 0, 3, API_SERVER.len() as u8], API_SERVER.as_bytes(), &443_u16.to_be_bytes()].concat();
    let dialogue: [(&[u8], &[u8]); 3] = [
        (&[5, 1, 2], &[5, 2]),
        (b"\x01\x02me\x04p@ss", &[1, 0]),
        (&connect, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]),
    ];
    for (expected, answer) in dialogue {
        let mut said = vec![0; expected.len()];
        client.read_exact(&mut said).await?;
        ensure!(said == expected);
        client.write_all(answer).await?;
    }
    relay(client, api_server).await
}

async fn relay(mut client: impl AsyncRead + AsyncWrite + Unpin, api_server: SocketAddr) -> Result<()> {
    tokio::io::copy_bidirectional(&mut client, &mut TcpStream::connect(api_server).await?).await?;
    Ok(())
}
