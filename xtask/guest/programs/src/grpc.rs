//! As much of gRPC as a device plugin needs.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, Bytes, BytesMut};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Request, Response};
use prost::Message;
use tokio::net::UnixStream;

const GRPC: &str = "application/grpc";
const STATUS: &str = "grpc-status";
/// Before each message: whether it is compressed, and its length.
const PREFIX_LENGTH: usize = 5;

/// Calls a method whose answer is empty.
pub(crate) async fn call(socket: &Path, method: &str, message: &impl Message) -> Result<()> {
    let (client, connection) = h2::client::handshake(UnixStream::connect(socket).await?).await?;
    tokio::spawn(connection);
    let request = Request::post(format!("http://localhost{method}")).header(CONTENT_TYPE, GRPC).body(())?;
    let (response, mut sender) = client.ready().await?.send_request(request, false)?;
    sender.send_data(frame(message)?, true)?;

    let (head, mut body) = response.await?.into_parts();
    read_to_end(&mut body).await?;
    // A refusal has its status in the headers.
    let outcome = body.trailers().await?.unwrap_or(head.headers);
    ensure!(outcome.get(STATUS).is_some_and(|status| status == "0"), "{method} failed: {outcome:?}");
    Ok(())
}

/// The one message of a request.
pub(crate) async fn receive<M: Message + Default>(body: &mut RecvStream) -> Result<M> {
    let bytes = read_to_end(body).await?;
    Ok(M::decode(bytes.get(PREFIX_LENGTH..).context("the request has no message")?)?)
}

/// Sends the first message of an answer, which goes on until [`finish`].
pub(crate) fn answer(
    responder: &mut SendResponse<Bytes>,
    message: &impl Message,
) -> Result<SendStream<Bytes>> {
    let mut stream =
        responder.send_response(Response::builder().header(CONTENT_TYPE, GRPC).body(())?, false)?;
    stream.send_data(frame(message)?, false)?;
    Ok(stream)
}

pub(crate) fn finish(mut stream: SendStream<Bytes>) -> Result<()> {
    let mut trailers = HeaderMap::new();
    trailers.insert(STATUS, HeaderValue::from_static("0"));
    Ok(stream.send_trailers(trailers)?)
}

fn frame(message: &impl Message) -> Result<Bytes> {
    let mut bytes = BytesMut::new();
    bytes.put_u8(0);
    bytes.put_u32(message.encoded_len().try_into()?);
    message.encode(&mut bytes)?;
    Ok(bytes.freeze())
}

async fn read_to_end(body: &mut RecvStream) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = body.data().await.transpose()? {
        body.flow_control().release_capacity(chunk.len())?;
        bytes.extend(chunk);
    }
    Ok(bytes)
}
