//! The operator's requests, as the API server's audit log records them.

use std::collections::HashMap;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{Lab, NAMESPACE, OPERATOR};

pub(crate) const LOG: &str = "audit.jsonl";

/// One request made with the operator's ServiceAccount.
#[derive(Clone, Debug)]
pub struct Request {
    /// `get`, `list`, `watch`, `create`, `update`, `patch` or `delete`.
    pub verb: String,
    /// The plural, such as `nodes`; empty for discovery and health checks.
    pub resource: String,
    /// Such as `status` or `eviction`; usually empty.
    pub subresource: String,
    /// The object's name; empty for collections.
    pub name: String,
    /// Path and query.
    pub uri: String,
    /// The HTTP status of the response.
    pub code: u16,
    /// When the API server received it.
    pub time: Timestamp,
    /// When the response was complete; `None` for a watch that is still open.
    pub ended: Option<Timestamp>,
}

impl Request {
    /// Whether it asked to change anything.
    pub fn is_write(&self) -> bool {
        !matches!(self.verb.as_str(), "get" | "list" | "watch")
    }

    /// Whether it is one that an idle operator makes too: a watch, or about the lease.
    pub fn is_background(&self) -> bool {
        self.verb == "watch" || self.resource == "leases"
    }
}

pub(crate) fn policy() -> Value {
    json!({
        "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
        "rules": [{"level": "Metadata", "users": [format!("system:serviceaccount:{NAMESPACE}:{OPERATOR}")]}],
    })
}

impl Lab {
    /// Every request so far by the operator's ServiceAccount. Later calls extend the same list.
    pub fn operator_requests(&self) -> Result<Vec<Request>> {
        let log = std::fs::read_to_string(self.cluster.plane.file(LOG))?;
        // A line that does not parse is still being written, or was cut by killing the server.
        let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let (mut requests, mut open_watches) = (Vec::new(), HashMap::new());
        for event in events {
            let (request, id) = (request_in(&event)?, event["auditID"].to_string());
            // A watch is logged when it opens and again when it ends.
            match (request.verb == "watch", request.ended) {
                (true, None) => {
                    open_watches.insert(id, requests.len());
                    requests.push(request);
                }
                (true, ended) => {
                    if let Some(index) = open_watches.remove(&id) {
                        requests[index].ended = ended;
                    }
                }
                (false, Some(_)) => requests.push(request),
                (false, None) => {}
            }
        }
        Ok(requests)
    }
}

fn request_in(event: &Value) -> Result<Request> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    Ok(Request {
        verb: text(&event["verb"]),
        resource: text(&event["objectRef"]["resource"]),
        subresource: text(&event["objectRef"]["subresource"]),
        name: text(&event["objectRef"]["name"]),
        uri: text(&event["requestURI"]),
        code: event["responseStatus"]["code"].as_u64().unwrap_or_default().try_into()?,
        time: text(&event["requestReceivedTimestamp"]).parse()?,
        ended: (event["stage"] != "ResponseStarted")
            .then(|| text(&event["stageTimestamp"]).parse())
            .transpose()?,
    })
}
