//! Runs the MIG manager behind a relay to the API server, which shows it the layout that the operator has granted
//! in place of the one that the node's label asks for. So relabelling a node takes no GPU from a job.

use std::hash::{BuildHasher, RandomState};
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::http::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use futures::{AsyncBufReadExt, TryStreamExt};
use gpu_driver_api::keys::{MIG_CONFIG, MIG_CONFIG_STATE, MIG_GATE, MIG_GRANTED};
use kube::Client;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::files::{self, Draft};
use crate::ready::Validations;
use crate::settings::VALIDATIONS;
use crate::{Connect, Error};

/// Every container has its own /dev, writable even where the image is not.
const KUBECONFIG: &str = "/dev/.mig-kubeconfig";
const JSON: &str = "application/json";
/// The validator has let go of the GPUs this long after it is told to.
const LETTING_GO: Duration = Duration::from_secs(1);

#[derive(Clone)]
struct Relay {
    client: Client,
    /// What every path starts with. On the host's network, other pods can reach the port.
    secret: String,
}

/// Ends only when the manager does.
pub(crate) async fn supervise(mut manager: Command, connect: Connect<'_>) -> Error {
    let run = async {
        files::remove(&Validations(Path::new(VALIDATIONS)).partitioning_mark())?;
        let failed = |cause| Error::Cluster(format!("the relay for the MIG manager has failed: {cause}"));
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
        let random = || RandomState::new().hash_one(0);
        let relay = Relay {
            client: connect().map_err(Error::Cluster)?,
            secret: format!("/{:x}{:x}", random(), random()),
        };
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "relay",
            "clusters": [{"name": "relay", "cluster": {"server": format!("http://{}{}", listener.local_addr().map_err(failed)?, relay.secret)}}],
            "contexts": [{"name": "relay", "context": {"cluster": "relay"}}],
        });
        Draft::new(Path::new(KUBECONFIG), config.to_string().as_bytes(), 0o600)?.publish()?;
        let routes = axum::Router::new().fallback(answer).with_state(relay);
        tokio::select! {
            served = axum::serve(listener, routes) => served.map(|()| "its relay has ended".into()).map_err(failed),
            status = manager.env("KUBECONFIG", KUBECONFIG).kill_on_drop(true).status() => {
                status.map(|status| status.to_string()).map_err(|cause| Error::file("run", "nvidia-mig-manager", cause))
            }
        }
    };
    run.await
        .map_or_else(|error| error, |how: String| Error::Gpu(format!("the MIG manager has stopped: {how}")))
}

async fn answer(
    State(relay): State<Relay>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response<Body>, (StatusCode, String)> {
    let path = uri.path_and_query().and_then(|it| it.as_str().strip_prefix(&relay.secret));
    let path = path.ok_or((StatusCode::NOT_FOUND, String::new()))?;
    relay
        .forward(method, path, &headers, body)
        .await
        .map_err(|error| (StatusCode::BAD_GATEWAY, error.to_string()))
}

impl Relay {
    async fn forward(
        &self,
        method: Method,
        path: &str,
        headers: &HeaderMap,
        body: Bytes,
    ) -> Result<Response<Body>, Box<dyn std::error::Error + Send + Sync>> {
        let (is_for_node, is_read) = (path.starts_with("/api/v1/nodes"), method == Method::GET);
        let mut request = Request::builder().method(method).uri(path).header(ACCEPT, JSON);
        if let Some(kind) = headers.get(CONTENT_TYPE) {
            request = request.header(CONTENT_TYPE, kind);
        }
        let reply = Response::builder().header(CONTENT_TYPE, JSON);
        // One node is read only to be written back, which must not undo the user's label.
        if is_for_node && is_read && !path.starts_with("/api/v1/nodes/") {
            let lines = self.client.request_stream(request.body(Vec::new())?).await?.lines();
            return Ok(reply.body(Body::from_stream(lines.map_ok(|line| with_granted_layout(&line))))?);
        }
        if is_for_node && !is_read {
            // Admission lets a manager that is not behind this relay begin only the layout that is granted.
            request = request
                .uri(format!("{path}{}fieldManager={MIG_GATE}", if path.contains('?') { '&' } else { '?' }));
            tell_validator(&body).await?;
        }
        let answer = self.client.send(request.body(body.into())?).await?;
        Ok(reply.status(answer.status()).body(Body::new(answer.into_body()))?)
    }
}

/// The manager stops the other components that have the GPUs open, and does not know that the validator has.
async fn tell_validator(node: &[u8]) -> Result<(), Error> {
    let node: Value = serde_json::from_slice(node).unwrap_or_default();
    let mark = Validations(Path::new(VALIDATIONS)).partitioning_mark();
    match node["metadata"]["labels"][MIG_CONFIG_STATE].as_str() {
        Some("pending") if !mark.exists() => {
            Draft::new(&mark, b"", 0o644)?.publish()?;
            tokio::time::sleep(LETTING_GO).await;
            Ok(())
        }
        Some("success" | "failed") => files::remove(&mark),
        _ => Ok(()),
    }
}

/// Takes a list of nodes, or one event of their watch.
fn with_granted_layout(line: &str) -> String {
    let Ok(mut answer) = serde_json::from_str::<Value>(line) else { return format!("{line}\n") };
    let show_grant = |node: &mut Value| {
        // Without a grant the operator is gone, and the label counts.
        if let Some(granted) =
            node.pointer("/metadata/annotations").and_then(|it| it.get(MIG_GRANTED)).cloned()
        {
            node["metadata"]["labels"][MIG_CONFIG] = granted;
        }
    };
    answer.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten().for_each(show_grant);
    answer.get_mut("object").into_iter().for_each(show_grant);
    format!("{answer}\n")
}
