//! The request for each kind of write.

use gpu_driver_api::Status;
use gpu_driver_api::keys::FIELD_MANAGER;
use gpu_driver_decide::{Input, ResourceKind, Share, Write};
use gpu_driver_model::{Claim, NodeMaintenance};
use gpu_driver_node::{RequestError, evict, patch_node, send};
use gpu_driver_render::{Companion, CompanionKind};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams, Preconditions};
use kube::core::Request;
use kube::{Client, Resource};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

type Built = Result<http::Request<Vec<u8>>, kube::core::request::Error>;

fn daemon_sets(namespace: &str) -> Request {
    Request::new(DaemonSet::url_path(&(), Some(namespace)))
}

pub(crate) fn pods(namespace: &str) -> Request {
    Request::new(format!("/api/v1/namespaces/{namespace}/pods"))
}

fn companions(kind: CompanionKind, version: &str, namespace: &str) -> Request {
    let (group, plural) = kind.resource();
    Request::new(DynamicObject::url_path(
        &gpu_driver_watch::api_resource(group, version, plural),
        kind.is_namespaced().then_some(namespace),
    ))
}

fn merge(collection: &Request, name: &str, patch: Value) -> Built {
    collection.patch(name, &PatchParams::default(), &Patch::Merge(patch))
}

fn apply(collection: &Request, name: &str, object: &impl serde::Serialize) -> Built {
    collection.patch(name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(object))
}

pub(crate) fn body(object: &impl serde::Serialize) -> Result<Vec<u8>, kube::core::request::Error> {
    serde_json::to_vec(object).map_err(kube::core::request::Error::SerializeBody)
}

fn set_finalizers(kind: ResourceKind, name: &str, resource_version: &str, finalizers: &[String]) -> Built {
    merge(
        &kind.requests(),
        name,
        json!({"metadata": {"resourceVersion": resource_version, "finalizers": finalizers}}),
    )
}

fn put_daemon_set(namespace: &str, set: &DaemonSet) -> Built {
    let set = &gpu_driver_render::trial::as_stored(set);
    match (&set.metadata.name, &set.metadata.resource_version) {
        (Some(name), Some(_)) => daemon_sets(namespace).replace(name, &PostParams::default(), body(set)?),
        _ => daemon_sets(namespace).create(&PostParams::default(), body(set)?),
    }
}

fn delete(
    collection: &Request,
    name: &str,
    uid: Option<&String>,
    resource_version: Option<&String>,
) -> Built {
    let preconditions =
        Some(Preconditions { uid: uid.cloned(), resource_version: resource_version.cloned() });
    collection.delete(name, &DeleteParams { preconditions, ..DeleteParams::background() })
}

/// One with a resource version replaces the object, which unlike an apply also drops other writers' fields.
fn write_companion(companion: &Companion, namespace: &str) -> Built {
    let Companion { kind, name, body: object, .. } = companion;
    let version = object["apiVersion"].as_str().and_then(|it| it.rsplit('/').next()).unwrap_or("v1");
    let collection = companions(*kind, version, namespace);
    if object["metadata"]["resourceVersion"].is_null() {
        apply(&collection, name, object)
    } else {
        collection.replace(name, &PostParams::default(), body(object)?)
    }
}

async fn delete_companion(
    client: &Client,
    kind: CompanionKind,
    namespace: &str,
    name: &str,
    uid: &str,
) -> Result<(), RequestError> {
    // A propagation policy would override the finalizer `orphan`, which an anchor may have.
    let preconditions = Some(Preconditions { uid: Some(uid.into()), resource_version: None });
    let params = DeleteParams { preconditions, ..DeleteParams::default() };
    // The write does not say which version of the DRA API the cluster serves.
    let versions = if kind.resource().0 == "resource.k8s.io" { Claim::VERSIONS } else { &["v1"] };
    let mut result = Ok(());
    for version in versions {
        let request = companions(kind, version, namespace).delete(name, &params);
        result = send::<IgnoredAny>(client, request).await.map(drop);
        if !result.as_ref().is_err_and(|error| error.code() == Some(404)) {
            break;
        }
    }
    result
}

/// A JSON patch, because a merge patch would keep the fields that the new status no longer has.
fn replace_status(kind: ResourceKind, name: &str, resource_version: &str, status: &Status) -> Built {
    let operations = json!([
        {"op": "replace", "path": "/metadata/resourceVersion", "value": resource_version},
        {"op": "add", "path": "/status", "value": status},
    ]);
    let mut request = kind.requests().patch_subresource(
        "status",
        name,
        &PatchParams::default(),
        &Patch::Merge(operations),
    )?;
    request
        .headers_mut()
        .insert(http::header::CONTENT_TYPE, http::HeaderValue::from_static("application/json-patch+json"));
    Ok(request)
}

fn share(share: &Share) -> Built {
    let ((namespace, name), (group, version, plural)) = (share.object(), NodeMaintenance::API);
    let requests = Request::new(format!("/apis/{group}/{version}/namespaces/{namespace}/{plural}"));
    match share {
        Share::KuredLock { .. } => merge(&daemon_sets(namespace), &name, share.body()),
        Share::Ask { .. } => requests.create(&PostParams::default(), body(&share.body())?),
        Share::Join(_) | Share::Leave(_) => merge(&requests, &name, share.body()),
        Share::Withdraw(it) => delete(&requests, &name, None, Some(&it.resource_version)),
    }
}

/// Sends one write. For a node or a DaemonSet, returns the object as it now is.
pub(crate) async fn perform(
    client: &Client,
    namespace: &str,
    write: &Write,
) -> Result<Option<Input>, RequestError> {
    let create = |pod: &Pod| body(pod).and_then(|pod| pods(namespace).create(&PostParams::default(), pod));
    let request = match write {
        Write::PatchNode { name, resource_version, patch, .. } => {
            return patch_node(client, name, resource_version, patch)
                .await
                .map(|node| Some(Input::NodeReadBack(node)));
        }
        Write::Evict(pod) => return evict(client, &pod.namespace, &pod.name, &pod.uid).await.map(|()| None),
        // The ledger turns each fence into reads, so that no driver pod is ever written to.
        Write::Fence(..) => return Ok(None),
        Write::DeletePod { pod, resource_version, successor } => {
            let deletion =
                delete(&pods(&pod.namespace), &pod.name, Some(&pod.uid), resource_version.as_ref());
            match successor {
                Some(successor) => send::<IgnoredAny>(client, deletion).await.map(|_| create(successor))?,
                None => deletion,
            }
        }
        Write::CreatePod(_, pod) => create(pod),
        Write::PutDaemonSet(set) => {
            return send(client, put_daemon_set(namespace, set))
                .await
                .map(|set| Some(Input::SetReadBack(set)));
        }
        Write::DeleteDaemonSet { name, resource_version } => {
            delete(&daemon_sets(namespace), name, None, Some(resource_version))
        }
        Write::ApplyCompanion(companion) => write_companion(companion, namespace),
        Write::DeleteCompanion(kind, name, uid) => {
            return delete_companion(client, *kind, namespace, name, uid).await.map(|()| None);
        }
        Write::SetFinalizers { resource, resource_version, finalizers } => {
            set_finalizers(resource.kind, &resource.name, resource_version, finalizers)
        }
        Write::SetStatus { resource, resource_version, status, .. } => {
            replace_status(resource.kind, &resource.name, resource_version, status)
        }
        Write::Share(write) => share(write),
        Write::LabelNamespace(labels) => {
            merge(&Request::new("/api/v1/namespaces"), namespace, json!({"metadata": {"labels": labels}}))
        }
    };
    send::<IgnoredAny>(client, request).await.map(|_| None)
}
