//! What the lab and its background tasks share: the control plane, and requests to it by kind.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::Method;
use http::header::{ACCEPT, CONTENT_TYPE};
use k8s_openapi::api::core::v1::Pod;
use kube::core::{ApiResource, GroupVersionKind};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use crate::control_plane::ControlPlane;
use crate::{NAMESPACE, locked};

pub(crate) const JSON: &str = "application/json";
pub(crate) const MERGE_PATCH: &str = "application/merge-patch+json";
/// Kubernetes 1.29 has only the second.
const DISCOVERY: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
    application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";

pub(crate) struct Cluster {
    pub(crate) plane: ControlPlane,
    pub(crate) client: Client,
    kinds: Mutex<HashMap<String, Resource>>,
}

#[derive(Clone)]
pub(crate) struct Resource {
    group_path: String,
    plural: String,
    namespaced: bool,
}

impl Resource {
    pub(crate) fn everywhere(&self) -> String {
        format!("{}/{}", self.group_path, self.plural)
    }

    pub(crate) fn api_resource(&self, kind: &str) -> ApiResource {
        let api_version = self.group_path.trim_start_matches("/apis/").trim_start_matches("/api/");
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), &self.plural)
    }

    pub(crate) fn collection(&self, namespace: &str) -> String {
        if self.namespaced {
            format!("{}/namespaces/{namespace}/{}", self.group_path, self.plural)
        } else {
            self.everywhere()
        }
    }
}

impl Cluster {
    pub(crate) fn new(plane: ControlPlane, client: Client) -> Self {
        Self { plane, client, kinds: Mutex::default() }
    }

    pub(crate) async fn send(&self, method: Method, path: &str, media: &str, body: &Value) -> Result<Value> {
        let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
        let request = http::Request::builder().method(&method).uri(path).header(CONTENT_TYPE, media);
        self.client.request(request.body(body)?).await.with_context(|| format!("{method} {path}"))
    }

    /// The path of `name`, which is `namespace/name` outside the operator's namespace.
    pub(crate) async fn path(&self, kind: &str, name: &str) -> Result<String> {
        let (namespace, name) = name.split_once('/').unwrap_or((NAMESPACE, name));
        Ok(format!("{}/{name}", self.resource(kind).await?.collection(namespace)))
    }

    pub(crate) async fn resource(&self, kind: &str) -> Result<Resource> {
        // Discovery lists a new CRD a moment after it is established.
        for attempt in 0..30 {
            if let Some(resource) = locked(&self.kinds).get(kind) {
                return Ok(resource.clone());
            }
            tokio::time::sleep(Duration::from_millis(10 * attempt)).await;
            self.discover("/api").await?;
            self.discover("/apis").await?;
        }
        bail!("the API server has no kind {kind}")
    }

    async fn discover(&self, root: &str) -> Result<()> {
        let request = http::Request::get(root).header(ACCEPT, DISCOVERY).body(Vec::new())?;
        let groups: Value = self.client.request(request).await?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let mut kinds = locked(&self.kinds);
        for group in groups["items"].as_array().into_iter().flatten() {
            for version in group["versions"].as_array().into_iter().flatten() {
                let group_path = match group["metadata"]["name"].as_str() {
                    Some(name) => format!("{root}/{name}/{}", text(&version["version"])),
                    None => format!("{root}/{}", text(&version["version"])),
                };
                for resource in version["resources"].as_array().into_iter().flatten() {
                    // The first wins: core Events, and each group's preferred version.
                    kinds.entry(text(&resource["responseKind"]["kind"])).or_insert_with(|| Resource {
                        group_path: group_path.clone(),
                        plural: text(&resource["resource"]),
                        namespaced: resource["scope"] == "Namespaced",
                    });
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn kubeconfig_for(&self, service_account: &str) -> Result<PathBuf> {
        let token = self.token_for(service_account).await?;
        self.plane.write_kubeconfig(&format!("account-{}", service_account.replace('/', "-")), &token)
    }

    /// With the token that a kubelet would give this pod, which names the pod and its node.
    pub(crate) async fn kubeconfig_of_pod(&self, pod: &Pod) -> Result<PathBuf> {
        let account = pod.spec.as_ref().and_then(|spec| spec.service_account_name.as_deref());
        let account = format!("{}/{}", pod.namespace().unwrap_or_default(), account.unwrap_or("default"));
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name_any(), "uid": pod.uid()});
        let token = self.token(&account, bound).await?;
        self.plane.write_kubeconfig(&format!("pod-{}", pod.uid().unwrap_or_default()), &token)
    }

    pub(crate) async fn token_for(&self, service_account: &str) -> Result<String> {
        self.token(service_account, Value::Null).await
    }

    async fn token(&self, service_account: &str, bound_to: Value) -> Result<String> {
        let path = format!("{}/token", self.path("ServiceAccount", service_account).await?);
        let request = json!({"spec": {"expirationSeconds": 7 * 24 * 3600, "boundObjectRef": bound_to}});
        let granted = self.send(Method::POST, &path, JSON, &request).await?;
        Ok(granted["status"]["token"].as_str().context("the API server sent no token")?.into())
    }
}

/// The HTTP status with which the API server refused a request, if that is what `error` is.
pub fn status_code(error: &anyhow::Error) -> Option<u16> {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status.code),
        _ => None,
    }
}
