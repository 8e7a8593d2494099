//! A client that records the manager's requests on their way to the API server, and can lose them.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http::{Method, Request, Response};
use kube::Client;
use kube::client::Body;
use serde_json::Value;
use tokio::sync::Notify;

#[derive(Clone, Debug)]
pub(crate) struct Exchange {
    pub(crate) method: Method,
    pub(crate) uri: String,
    pub(crate) body: Value,
    pub(crate) code: u16,
}

impl Exchange {
    pub(crate) fn is_write(&self) -> bool {
        self.method != Method::GET && self.code < 300 && !self.uri.contains("dryRun")
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Trouble {
    #[default]
    None,
    /// This write, counted from 1, is made, but its answer is held back until [`Tap::let_go`].
    HoldAfterWrite(usize),
    /// The answer to the first request is held back until [`Tap::let_go`].
    HoldFirstAnswer,
    /// The connection fails for each request whose body matches.
    Outage(fn(&Value) -> bool),
    /// Each request takes effect, but is answered only if the same one has been made before.
    LoseFirstAnswers,
    /// Claims are served at `v1beta1` only, as in Kubernetes 1.32.
    BetaClaims,
}

#[derive(Default)]
pub(crate) struct Tap {
    exchanges: Mutex<Vec<Exchange>>,
    trouble: Mutex<Trouble>,
    holding: Notify,
    let_go: Notify,
}

impl Tap {
    pub(crate) fn client(self: &Arc<Self>, inner: &Client) -> Client {
        let (tap, inner) = (self.clone(), inner.clone());
        Client::new(tower::service_fn(move |request| tap.clone().forward(inner.clone(), request)), "default")
    }

    pub(crate) fn cause(&self, trouble: Trouble) {
        *locked(&self.trouble) = trouble;
    }

    pub(crate) async fn holds_an_answer(&self) {
        self.holding.notified().await;
    }

    pub(crate) fn let_go(&self) {
        self.let_go.notify_one();
    }

    pub(crate) fn exchanges(&self) -> Vec<Exchange> {
        locked(&self.exchanges).clone()
    }

    pub(crate) fn writes(&self) -> Vec<Exchange> {
        self.exchanges().into_iter().filter(Exchange::is_write).collect()
    }

    async fn forward(self: Arc<Self>, inner: Client, request: Request<Body>) -> io::Result<Response<Body>> {
        let (mut head, bytes) = request.into_parts();
        let bytes = bytes.collect_bytes().await.map_err(io::Error::other)?;
        let (method, uri) = (head.method.clone(), head.uri.to_string());
        let body = serde_json::from_slice(&bytes).unwrap_or_default();
        let trouble = *locked(&self.trouble);
        if matches!(trouble, Trouble::Outage(matches) if matches(&body)) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        if matches!(trouble, Trouble::BetaClaims) {
            let unserved = uri.replace("resource.k8s.io/v1/", "resource.k8s.io/v0/");
            head.uri = unserved.replace("/v1beta1/", "/v1/").parse().map_err(io::Error::other)?;
        }

        let response = inner.send(Request::from_parts(head, bytes.into())).await.map_err(io::Error::other)?;
        let exchange = Exchange { method, uri, body, code: response.status().as_u16() };
        let is_repeat =
            self.exchanges().iter().any(|old| old.uri == exchange.uri && old.body == exchange.body);
        locked(&self.exchanges).push(exchange.clone());
        if matches!(trouble, Trouble::LoseFirstAnswers) && !is_repeat {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let holds = match trouble {
            Trouble::HoldAfterWrite(count) => exchange.is_write() && count == self.writes().len(),
            Trouble::HoldFirstAnswer => self.exchanges().len() == 1,
            _ => false,
        };
        if holds {
            self.holding.notify_one();
            self.let_go.notified().await;
        }
        Ok(response)
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
