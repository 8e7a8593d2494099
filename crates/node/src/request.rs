use std::error::Error as _;
use std::time::Duration;

use gpu_driver_model::json;
use kube::Client;
use serde::de::DeserializeOwned;

/// Shorter than our own deadline, so that the API server is not still at work on a write that we have given
/// up.
const SERVER_TIMEOUT: &str = "timeout=20s";
const DEADLINE: Duration = Duration::from_secs(25);

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// The API server answered with an error.
    #[error("{}", .0.message)]
    Refused(Box<kube::core::Status>),
    /// There was no answer in time. A write may or may not have been made.
    #[error("the API server did not answer in time")]
    TimedOut,
    /// The request could not be made, or its answer not read.
    #[error("cannot reach the API server: {}", with_causes(.0))]
    Transport(Box<kube::Error>),
}

impl RequestError {
    /// The HTTP status, if the API server answered.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            _ => None,
        }
    }

    /// How long the API server asked its client to wait.
    pub fn retry_after(&self) -> Option<Duration> {
        let Self::Refused(status) = self else { return None };
        let seconds = status.details.as_ref()?.retry_after_seconds;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }
}

impl From<kube::Error> for RequestError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            other => Self::Transport(Box::new(other)),
        }
    }
}

/// Of a connection that has failed, kube says only "client error".
fn with_causes(error: &kube::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| (*cause).source()).map(ToString::to_string);
    causes.fold(
        error.to_string(),
        |all, cause| if all.contains(&cause) { all } else { format!("{all}: {cause}") },
    )
}

/// Sends one request, with a deadline. Give it a client whose `default_retry` is off: with it on, kube spends
/// minutes repeating an eviction that a disruption budget refuses.
pub async fn send<T: DeserializeOwned>(
    client: &Client,
    request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
) -> Result<T, RequestError> {
    let mut request = request.map_err(kube::Error::BuildRequest)?;
    let separator = if request.uri().query().is_some() { '&' } else { '?' };
    if let Ok(uri) = format!("{}{separator}{SERVER_TIMEOUT}", request.uri()).parse() {
        *request.uri_mut() = uri;
    }
    let body = exchange(client, request, DEADLINE).await?;
    Ok(json::read(&body).map_err(kube::Error::SerdeError)?)
}

/// The body of the answer.
pub(crate) async fn exchange(
    client: &Client,
    request: http::Request<Vec<u8>>,
    deadline: Duration,
) -> Result<String, RequestError> {
    tokio::time::timeout(deadline, answer(client, request)).await.map_err(|_| RequestError::TimedOut)?
}

/// The API server passes on a ControllerRevision's data as it got it, even if that is not UTF-8.
pub(crate) fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

async fn answer(client: &Client, request: http::Request<Vec<u8>>) -> Result<String, RequestError> {
    let (head, body) = client.send(request.map(Into::into)).await?.into_parts();
    let body = body.collect_bytes().await?;
    if head.status.is_success() {
        return Ok(text(body.into()));
    }
    // Throttling and proxies answer in plain text, with the wait in a header only.
    let plain = || kube::core::Status::failure(String::from_utf8_lossy(&body).trim(), "");
    let mut status =
        serde_json::from_slice(&body).unwrap_or_else(|_| plain()).with_code(head.status.as_u16());
    if let Some(seconds) =
        head.headers.get(http::header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse::<u32>().ok())
        && status.details.is_none()
    {
        status.details = serde_json::from_value(serde_json::json!({"retryAfterSeconds": seconds})).ok();
    }
    Err(RequestError::Refused(status.boxed()))
}
