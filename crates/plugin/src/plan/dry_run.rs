//! Finding out what the API server would store for each object of a manifest.

use gpu_driver_api::keys;
use gpu_driver_decide::ResourceKind;
use gpu_driver_node::{RequestError, send};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Secret};
use kube::Client;
use kube::api::{ApiResource, DynamicObject, GetParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use serde_json::{Value, json};

use super::report::Applied;
use crate::error::Error;
use crate::json::merge;
use crate::manifest::Manifest;

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// An object that drivers or components are made from.
pub(super) struct Subject {
    /// Such as `NVIDIADriver/training`.
    title: String,
    name: String,
    requests: Request,
    object: Value,
}

pub(super) struct Outcome {
    pub(super) object: Value,
    pub(super) applied: Applied,
    /// Whether the API server has defaulted and admitted it.
    pub(super) checked: bool,
}

/// The objects that bear on drivers or components, and the titles of the others.
pub(super) fn sort(
    manifest: &Manifest,
    operator_namespace: &str,
    default_namespace: &str,
) -> Result<(Vec<Subject>, Vec<String>), Error> {
    let contents = [ApiResource::erase::<ConfigMap>(&()), ApiResource::erase::<Secret>(&())];
    let resources: Vec<_> = ResourceKind::ALL.iter().map(|kind| kind.api()).collect();
    let nodes = ApiResource::erase::<Node>(&());
    let (mut subjects, mut others) = (Vec::<Subject>::new(), Vec::new());
    for object in manifest.objects() {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).filter(|text| !text.is_empty());
        let (kind, version) = (text("/kind").unwrap_or_default(), text("/apiVersion").unwrap_or_default());
        let title = format!("{kind}/{}", text("/metadata/name").unwrap_or_default());
        let invalid = |problem: String| Error::Manifest { name: title.clone(), problem };
        let in_namespace = text("/metadata/namespace").unwrap_or(default_namespace) == operator_namespace;
        let content =
            contents.iter().find(|api| in_namespace && (&*api.kind, &*api.api_version) == (kind, version));
        // The API group must match as well: other products have a kind named ClusterPolicy too.
        let resource = resources
            .iter()
            .find(|api| api.kind.eq_ignore_ascii_case(kind) && version.starts_with("nvidia.com/"));
        let node = Some(&nodes).filter(|_| (kind, version) == ("Node", "v1"));
        let Some(api) = resource.or(content).or(node) else {
            others.push(title);
            continue;
        };
        if (&*api.kind, &*api.api_version) != (kind, version) {
            return Err(invalid(format!("write `apiVersion: {}` and `kind: {}`", api.api_version, api.kind)));
        }
        let is_name =
            |name: &&str| name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'));
        let name = text("/metadata/name").filter(is_name).ok_or_else(|| {
            invalid("metadata.name must be set, in lower-case letters, digits, `-` and `.`".into())
        })?;
        let mut object = object.clone();
        if node.is_some() {
            let meta = &object["metadata"];
            let given =
                |key: &str| Some(&meta[key]).filter(|it| it.is_object()).cloned().unwrap_or(json!({}));
            let metadata =
                json!({"name": name, "labels": given("labels"), "annotations": given("annotations")});
            object = json!({"apiVersion": version, "kind": kind, "metadata": metadata});
        }
        let namespace = content.map(|_| operator_namespace);
        if let Some(metadata) = object["metadata"].as_object_mut() {
            metadata.remove("namespace");
        }
        let requests = Request::new(<DynamicObject as kube::Resource>::url_path(api, namespace));
        // Applied in turn, the last copy of an object replaces the others.
        subjects.retain(|earlier| earlier.title != title);
        subjects.push(Subject { title, name: name.into(), requests, object });
    }
    if subjects.is_empty() {
        return Err(Error::NotFound(format!(
            "the input has no NVIDIADriver, ClusterPolicy, GPUCluster or Node, and no ConfigMap or Secret of namespace {operator_namespace}"
        )));
    }
    Ok((subjects, others))
}

impl Subject {
    pub(super) async fn try_out(self, client: &Client, server_side: Option<&str>) -> Result<Outcome, Error> {
        let Self { title, name, requests, object } = self;
        let live = match send::<Value>(client, requests.get(&name, &GetParams::default())).await {
            Ok(live) => Some(live),
            Err(error) if error.code() == Some(404) && object["kind"] == "Node" => {
                return Err(Error::no_node(&name));
            }
            Err(error) if error.code() == Some(404) => None,
            Err(error) => return Err(Error::during(format!("read {title}"))(error)),
        };
        let mut changes = object.clone();
        let last_applied =
            live.as_ref().and_then(|live| live["metadata"]["annotations"][LAST_APPLIED].as_str());
        if let Some(mut last) = last_applied.and_then(|text| serde_json::from_str::<Value>(text).ok()) {
            let asked_before = !deploys_components(&last).is_null();
            last.as_object_mut().map(|members| members.remove("metadata"));
            if asked_before && deploys_components(&object).is_null() {
                drop_annotation(&mut changes);
            }
            remove_dropped(&mut changes, &last);
        }

        let strict = |params: PatchParams| params.dry_run().validation_strict();
        let request = match (server_side, &live) {
            (Some(manager), _) => {
                requests.patch(&name, &strict(PatchParams::apply(manager).force()), &Patch::Apply(&object))
            }
            (None, Some(_)) => {
                requests.patch(&name, &strict(PatchParams::default()), &Patch::Merge(&changes))
            }
            (None, None) => {
                let params = PostParams { dry_run: true, ..PostParams::default() };
                requests.create(&params, object.to_string().into()).map(|mut request| {
                    if let Ok(uri) = format!("{}&fieldValidation=Strict", request.uri()).parse() {
                        *request.uri_mut() = uri;
                    }
                    request
                })
            }
        };
        let (object, checked) = match send::<Value>(client, request).await {
            Ok(stored) => (stored, true),
            Err(error) if lacks_permission(&error) && object["stringData"].is_null() => {
                let mut merged = live.clone().unwrap_or(json!({}));
                merge(&mut merged, changes);
                (merged, false)
            }
            Err(error) => return Err(Error::during(format!("apply {title}"))(shortened(error))),
        };
        let change = match live {
            None => "created",
            Some(live) if deploys_components(&live) != deploys_components(&object) => "changed",
            Some(live)
                if live["kind"] == "Node"
                    && ["labels", "annotations"]
                        .iter()
                        .any(|it| live["metadata"][it] != object["metadata"][it]) =>
            {
                "changed"
            }
            Some(live) if ["spec", "data"].iter().all(|part| live[part] == object[part]) => "unchanged",
            Some(_) => "changed",
        };
        Ok(Outcome { object, applied: Applied { object: title, change }, checked })
    }
}

/// The one annotation that decides as much as the spec does.
fn deploys_components(object: &Value) -> &Value {
    &object["metadata"]["annotations"][keys::DEPLOY_COMPONENTS]
}

/// Makes a merge patch remove that annotation, and no other.
fn drop_annotation(changes: &mut Value) {
    let annotations = &mut changes["metadata"]["annotations"];
    if annotations.is_null() || annotations.is_object() {
        annotations[keys::DEPLOY_COMPONENTS] = Value::Null;
    }
}

/// Whether RBAC refused the request. An admission webhook also answers 403, but its refusal must be shown.
fn lacks_permission(error: &RequestError) -> bool {
    error.code() == Some(403) && error.to_string().contains(" is forbidden: User ")
}

/// The API server quotes the whole patched object before it names the field that it does not know.
fn shortened(mut error: RequestError) -> RequestError {
    if let RequestError::Refused(status) = &mut error
        && let Some((_, fields)) = status.message.rsplit_once("strict decoding error: ")
    {
        status.message = format!("{fields}; check the spelling and the indentation");
    }
    error
}

/// As `kubectl apply` does: what was applied last time and is now left out is removed.
fn remove_dropped(changes: &mut Value, last: &Value) {
    let (Some(changes), Some(last)) = (changes.as_object_mut(), last.as_object()) else { return };
    for (key, last) in last {
        remove_dropped(changes.entry(key).or_insert(Value::Null), last);
    }
}
