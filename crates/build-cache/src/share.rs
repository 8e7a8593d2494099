//! Serving entries to other nodes, and fetching theirs.
//!
//! The transfer is plain HTTP. What makes it safe is the checksum, which comes from the operator.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header::CONTENT_LENGTH;
use axum::http::{StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::get;
use gpu_driver_model::build::{Entry, OFFERS, Offer};
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tracing::info;

use crate::attempt::Attempt;
use crate::digest::CHUNK;
use crate::outcome::{Doing, Error};
use crate::store::Store;

/// A NetworkPolicy drops packets without an answer, and a node may be out of service meanwhile.
const FIRST_ANSWER: Duration = Duration::from_secs(5);
/// After this, compiling would have been as quick.
const WHOLE_TRANSFER: Duration = Duration::from_secs(120);
const LOOK_AGAIN: Duration = Duration::from_secs(2);

/// Ends once there is nothing to serve, and the operator then chooses another builder.
pub(crate) async fn serve(store: Store, address: SocketAddr) -> Result<(), Error> {
    let Some(Attempt::Built(entry)) = Attempt::last() else { return Ok(()) };
    let listener = TcpListener::bind(address).await.doing(format!("listen on {address}"))?;
    info!("serving on {}", listener.local_addr().unwrap_or(address));
    let path = store.path(&entry);
    let is_gone = async {
        while path.exists() {
            sleep(LOOK_AGAIN).await;
        }
        info!("the cache no longer has {entry}");
    };
    tokio::select! {
        end = axum::serve(listener, Router::new().fallback(get(send)).with_state(store)) => end.doing("serve"),
        () = is_gone => Ok(()),
    }
}

async fn send(State(store): State<Store>, uri: Uri) -> Result<impl IntoResponse, StatusCode> {
    let entry = uri.path().strip_prefix('/').and_then(Entry::parse).ok_or(StatusCode::NOT_FOUND)?;
    let file = tokio::fs::File::open(store.path(&entry)).await.or(Err(StatusCode::NOT_FOUND))?;
    let size = file.metadata().await.or(Err(StatusCode::NOT_FOUND))?.len();
    let chunks = futures::stream::try_unfold(file, async |mut file| {
        let mut chunk = Vec::with_capacity(CHUNK);
        io::Result::Ok((file.read_buf(&mut chunk).await? > 0).then_some((chunk, file)))
    });
    Ok(([(CONTENT_LENGTH, size)], Body::from_stream(chunks)))
}

/// What the operator lists for `key`. Nothing, unless sharing is on.
pub(crate) fn offers(key: &str) -> Vec<Offer> {
    let list = std::fs::read_to_string(Path::new(OFFERS.0).join(OFFERS.1)).unwrap_or_default();
    list.lines().filter_map(Offer::parse).filter(|offer| offer.entry.key == key).collect()
}

pub(crate) async fn fetch(store: &Store, offer: &Offer) -> io::Result<Entry> {
    let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
    let request = client.get(offer.to_string().parse().map_err(io::Error::other)?);
    let response = timeout(FIRST_ANSWER, request).await?.map_err(io::Error::other)?;
    let size = response.headers().get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse::<u64>().ok());
    let size = size.filter(|_| response.status().is_success());
    let mut left = size.ok_or_else(|| io::Error::other(format!("it answers {}", response.status())))?;

    let (mut draft, mut body) = (store.draft(&offer.entry.key, left)?, response.into_body());
    let transfer = async {
        while let Some(frame) = body.frame().await {
            let chunk = frame.map_err(io::Error::other)?.into_data().unwrap_or_default();
            left = left.checked_sub(chunk.len() as u64).ok_or(io::ErrorKind::FileTooLarge)?;
            draft.content().write_all(&chunk)?;
        }
        io::Result::Ok(())
    };
    timeout(WHOLE_TRANSFER, transfer).await??;
    if draft.entry() != offer.entry {
        return Err(io::Error::other("what it sends has the wrong checksum"));
    }
    draft.publish()
}
