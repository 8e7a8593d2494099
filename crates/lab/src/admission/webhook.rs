//! Admission webhooks whose answers come from a closure.

use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use super::{Admission, GROUP, PROBE_RESOURCE, Requests};
use crate::Lab;
use crate::cluster::JSON;
use crate::control_plane::CERTIFICATE;

const PROBE_REFUSAL: &str = "the webhook is in force";

/// What a webhook is asked about.
#[derive(Clone, Debug)]
pub struct Review {
    /// The object's name; empty if it is yet to be generated.
    pub name: String,
    /// Its namespace, if it has one.
    pub namespace: String,
    /// The object as it would become; `null` for a deletion.
    pub object: Value,
    /// The object as it is; `null` for a creation.
    pub old_object: Value,
    /// Whether the request is only a dry run.
    pub dry_run: bool,
}

/// What a webhook does about a request.
#[derive(Clone, Debug)]
pub enum Answer {
    /// Lets it through.
    Allow,
    /// Refuses it with this HTTP status, such as 403 or 429, and this message.
    Refuse(u16, String),
    /// Lets it through with this in place of its object. Only a mutating webhook may.
    Rewrite(Value),
    /// Never answers, so that the request fails with 500 when the webhook's time is up.
    Hang,
}

/// A webhook to be given to [`Lab::add_webhook`].
#[derive(Clone)]
#[must_use]
pub struct Webhook {
    kind: &'static str,
    requests: Requests,
    timeout_seconds: u8,
    answer: Arc<dyn Fn(Review) -> Answer + Send + Sync>,
}

impl Webhook {
    /// One that is asked about `requests` after all rewriting.
    pub fn validating(requests: Requests, answer: impl Fn(Review) -> Answer + Send + Sync + 'static) -> Self {
        Self {
            kind: "ValidatingWebhookConfiguration",
            requests,
            timeout_seconds: 10,
            answer: Arc::new(answer),
        }
    }

    /// One that may rewrite `requests`.
    pub fn mutating(requests: Requests, answer: impl Fn(Review) -> Answer + Send + Sync + 'static) -> Self {
        Self { kind: "MutatingWebhookConfiguration", ..Self::validating(requests, answer) }
    }

    /// One that puts `mirror.example/` before each image of a pod that lacks it, as a registry mirror's does.
    pub fn mirroring_images(requests: Requests) -> Self {
        Self::mutating(requests, |mut review| {
            for list in ["/spec/initContainers", "/spec/containers"] {
                let containers = review.object.pointer_mut(list).and_then(Value::as_array_mut);
                for container in containers.into_iter().flatten() {
                    let image = container["image"].as_str().unwrap_or_default();
                    let image = image.trim_start_matches("mirror.example/");
                    container["image"] = format!("mirror.example/{image}").into();
                }
            }
            Answer::Rewrite(review.object)
        })
    }

    /// How long the API server waits for it, from 1 to 30 seconds, in place of Kubernetes' default of 10.
    pub fn timeout_seconds(self, timeout_seconds: u8) -> Self {
        Self { timeout_seconds, ..self }
    }

    async fn respond(&self, body: &[u8]) -> Result<String> {
        let request = serde_json::from_slice::<Value>(body)?["request"].take();
        let answer = if request["resource"]["resource"] == PROBE_RESOURCE {
            Answer::Refuse(403, PROBE_REFUSAL.into())
        } else {
            (self.answer)(review_of(&request))
        };
        let mut response = match answer {
            Answer::Allow => json!({"allowed": true}),
            Answer::Refuse(code, message) => {
                json!({"allowed": false, "status": {"code": code, "message": message}})
            }
            Answer::Rewrite(object) => {
                let patch = serde_json::to_vec(&json_patch::diff(&request["object"], &object))?;
                json!({"allowed": true, "patchType": "JSONPatch", "patch": ByteString(patch)})
            }
            Answer::Hang => std::future::pending().await,
        };
        response["uid"] = request["uid"].clone();
        Ok(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
            .to_string())
    }
}

fn review_of(request: &Value) -> Review {
    let text = |field: &str| request[field].as_str().unwrap_or_default().to_owned();
    Review {
        name: text("name"),
        namespace: text("namespace"),
        object: request["object"].clone(),
        old_object: request["oldObject"].clone(),
        dry_run: request["dryRun"] == true,
    }
}

impl Lab {
    /// Serves `webhook` on loopback, registers it, and returns once it is in force. It fails closed.
    pub async fn add_webhook(&self, webhook: Webhook) -> Result<Admission> {
        let serving = webhook.clone();
        let router = Router::new().fallback(async move |body: Bytes| match serving.respond(&body).await {
            Ok(review) => Ok(([(CONTENT_TYPE, JSON)], review)),
            Err(error) => Err((StatusCode::BAD_REQUEST, format!("{error:#}"))),
        });
        let url = self.serve_https(router).await?;
        let authority = ByteString(std::fs::read(self.cluster.plane.file(CERTIFICATE))?);
        let admission = Admission::new(&[webhook.kind]);
        self.create(json!({
            "apiVersion": format!("{GROUP}/v1"), "kind": webhook.kind, "metadata": {"name": admission.name},
            "webhooks": [{
                "name": admission.name,
                "clientConfig": {"url": url, "caBundle": authority},
                "rules": webhook.requests.rules(),
                "matchConditions": [{"name": "chosen", "expression": webhook.requests.expression(&admission.name)}],
                "timeoutSeconds": webhook.timeout_seconds,
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
            }],
        }))
        .await?;
        self.until_in_force(admission, PROBE_REFUSAL).await
    }
}
