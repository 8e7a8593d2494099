//! A proxy between the operator and the API server, which can make watches go silent without closing.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use http::header::HOST;
use http::{StatusCode, Uri};
use kube::Client;
use tokio::sync::watch;

use crate::control_plane::config_from;
use crate::{Lab, OPERATOR};

/// Passes requests on until the lab ends. Start an operator behind it with
/// [`OperatorOptions::through`](crate::OperatorOptions::through).
///
/// Resources are named by their plural, such as `nodes`. Requests other than watches are never held.
pub struct Proxy {
    relay: Arc<Relay>,
    kubeconfig: PathBuf,
}

struct Relay {
    upstream: Client,
    /// How many watches there have been. Each takes the count before it as its number.
    watches: AtomicU64,
    /// For each resource, the watches with a lower number than this are silent.
    silent_below: watch::Sender<HashMap<String, u64>>,
}

impl Lab {
    /// Starts a proxy for the operator's ServiceAccount, so the chart must be installed.
    pub async fn proxy(&self) -> Result<Proxy> {
        let mut config = config_from(&self.kubeconfig()).await?;
        // Each request brings its own token.
        config.auth_info = Default::default();
        let relay = Arc::new(Relay {
            upstream: Client::try_from(config)?,
            watches: AtomicU64::new(0),
            silent_below: watch::Sender::default(),
        });
        let serving = relay.clone();
        let router = Router::new().fallback(async move |request: Request| {
            let failure = |error| (StatusCode::BAD_GATEWAY, format!("{error:#}")).into_response();
            serving.forward(request).await.unwrap_or_else(failure)
        });
        let url = self.serve_https(router).await?;
        let name = format!("proxy-{:x}", fastrand::u64(..));
        let token = self.cluster.token_for(OPERATOR).await?;
        Ok(Proxy { relay, kubeconfig: self.cluster.plane.write_kubeconfig_at(&url, &name, &token)? })
    }
}

impl Proxy {
    /// The open watches of `resource` deliver nothing more and never end, as over a dead connection.
    /// A watch that is opened later works.
    pub fn silence_open_watches(&self, resource: &str) {
        self.silence_below(resource, self.relay.watches.load(Ordering::SeqCst));
    }

    /// So do those that are opened later, as when the API server's cache is stuck.
    pub fn silence_all_watches(&self, resource: &str) {
        self.silence_below(resource, u64::MAX);
    }

    /// The silent watches of `resource` deliver all that they held back, and go on.
    pub fn resume_watches(&self, resource: &str) {
        self.silence_below(resource, 0);
    }

    /// A kubeconfig that leads through this proxy.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    fn silence_below(&self, resource: &str, number: u64) {
        self.relay.silent_below.send_modify(|silent| _ = silent.insert(resource.into(), number));
    }
}

impl Relay {
    async fn forward(&self, request: Request) -> Result<Response> {
        let (mut head, body) = request.into_parts();
        head.headers.remove(HOST);
        let gate = watched_resource(&head.uri).map(|resource| Gate {
            resource: resource.into(),
            number: self.watches.fetch_add(1, Ordering::SeqCst),
            silent_below: self.silent_below.subscribe(),
        });
        let body = axum::body::to_bytes(body, usize::MAX).await?;
        let response = self.upstream.send(http::Request::from_parts(head, body.into())).await?.map(Body::new);
        Ok(match gate {
            Some(gate) => response.map(|events| gate.pass(events)),
            None => response,
        })
    }
}

fn watched_resource(uri: &Uri) -> Option<&str> {
    let is_watch = uri.query()?.split('&').any(|pair| matches!(pair, "watch=true" | "watch=1"));
    uri.path().rsplit('/').next().filter(|_| is_watch)
}

/// Holds back what one watch delivers, its end included, while it is to be silent.
struct Gate {
    resource: String,
    number: u64,
    silent_below: watch::Receiver<HashMap<String, u64>>,
}

impl Gate {
    fn pass(self, events: Body) -> Body {
        Body::from_stream(stream::unfold((self, events.into_data_stream()), |(mut gate, mut chunks)| async {
            let chunk = chunks.next().await;
            gate.until_open().await;
            Some((chunk?, (gate, chunks)))
        }))
    }

    async fn until_open(&mut self) {
        let is_open = |silent: &HashMap<String, u64>| {
            silent.get(&self.resource).is_none_or(|below| self.number >= *below)
        };
        self.silent_below.wait_for(is_open).await.ok();
    }
}
