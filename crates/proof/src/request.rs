//! The operator's writes, read once into the form in which a world carries them out.

use std::fmt;

use gpu_driver_api::keys;
use gpu_driver_decide::{Target, Write};
use gpu_driver_model::{NodePatch, Pod, Scheduling};
use gpu_driver_render::trial;
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::{Value, json};

use crate::shared::{Shared, digest};
use crate::store::{Companion, Template};
use crate::version_of;
use crate::world::IMAGE_VERSION;

/// One write of the operator's.
pub struct Request {
    pub(crate) write: Write,
    pub(crate) target: Target,
    pub(crate) body: Body,
    summary: String,
}

pub(crate) enum Body {
    /// `driver` is given if the patch starts, fails or ends an upgrade.
    PatchNode {
        name: String,
        at: String,
        patch: NodePatch,
        takes_slot: bool,
        driver: Option<String>,
    },
    Fence {
        pod: String,
        token: String,
    },
    DeletePod {
        pod: String,
        at: Option<String>,
        successor: Option<Pod>,
    },
    CreatePod(Pod),
    PutSet {
        name: String,
        at: Option<String>,
        template: Shared<Template>,
    },
    DeleteSet {
        name: String,
        at: String,
    },
    PutCompanion(Shared<Companion>),
    DeleteCompanion(String),
    SetFinalizers {
        name: String,
        at: String,
        finalizers: Vec<String>,
    },
    SetStatus {
        name: String,
        at: String,
        status: Shared<Value>,
    },
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

impl Request {
    /// `None` for what a world does not have: a namespace, and resources other than NVIDIADrivers.
    pub(crate) fn of(write: Write) -> Option<Shared<Self>> {
        let target = write.target();
        if matches!(&target, Target::Resource(id) | Target::Finalizers(id) if id.kind != gpu_driver_decide::ResourceKind::NvidiaDriver)
        {
            return None;
        }
        // What tells two requests with the same summary apart.
        let mut detail = 0;
        let (summary, body) = match write.clone() {
            Write::PatchNode { name, resource_version: at, patch, takes_slot, transition } => {
                let changes = format!("{patch:?}");
                detail = digest(&(&changes, &at, takes_slot, transition.as_ref().map(|(id, _)| id)));
                let labels =
                    [keys::UPGRADE_STATE, keys::POOL].into_iter().filter_map(|key| patch.new_label(key));
                let summary = ["patch", &name].into_iter().chain(labels).collect::<Vec<_>>().join(" ");
                let driver = transition.map(|(id, _)| id.name);
                (summary, Body::PatchNode { name, at, patch, takes_slot, driver })
            }
            Write::Fence(pod, token) => {
                detail = digest(&pod.resource_version);
                (format!("fence {} {token}", pod.name), Body::Fence { pod: pod.name, token })
            }
            Write::Evict(pod) => {
                detail = digest(&pod.uid);
                (format!("evict {}", pod.name), Body::DeletePod { pod: pod.name, at: None, successor: None })
            }
            Write::DeletePod { pod, resource_version: at, successor } => {
                let successor = successor.and_then(|pod| serde_json::from_value(json!(pod)).ok());
                detail = digest(&(&pod.uid, &at, &successor));
                (format!("delete {}", pod.name), Body::DeletePod { pod: pod.name, at, successor })
            }
            Write::CreatePod(node, pod) => {
                let pod: Pod = serde_json::from_value(json!(pod)).ok()?;
                (format!("create {} on {node}", pod.name), Body::CreatePod(pod))
            }
            Write::PutDaemonSet(set) => {
                let (name, at) = (set.metadata.name.clone()?, set.metadata.resource_version.clone());
                let template = template(trial::as_stored(&set))?;
                detail = digest(&(&template, &at));
                let summary = format!("put {name} {}", crate::store::version(template.newest()));
                (summary, Body::PutSet { name, at, template })
            }
            Write::DeleteDaemonSet { name, resource_version: at } => {
                (format!("delete {name} at {at}"), Body::DeleteSet { name, at })
            }
            Write::ApplyCompanion(it) => {
                let key = format!("{:?} {}", it.kind, it.name);
                let mut body = it.body;
                body["metadata"]["uid"] = json!(key);
                let companion = Shared::from(Companion { key, kind: it.kind, body });
                detail = digest(&companion);
                (format!("apply {}", companion.key), Body::PutCompanion(companion))
            }
            Write::DeleteCompanion(kind, name, _) => {
                (format!("delete {kind:?} {name}"), Body::DeleteCompanion(format!("{kind:?} {name}")))
            }
            Write::SetFinalizers { resource, resource_version: at, finalizers } => {
                let summary = format!("finalizers of {resource} at {at}: {finalizers:?}");
                (summary, Body::SetFinalizers { name: resource.name, at, finalizers })
            }
            Write::SetStatus { resource, resource_version: at, status, .. } => {
                let status = json!(status);
                let phase = status["rollout"]["phase"].as_str().unwrap_or_default();
                let (summary, status) = (format!("status of {resource}: {phase}"), Shared::from(status));
                detail = digest(&(&status, &at));
                (summary, Body::SetStatus { name: resource.name, at, status })
            }
            Write::LabelNamespace(_) | Write::Share(_) => return None,
        };
        Some(Shared::known_by(digest(&(&summary, detail)), Self { write, target, body, summary }))
    }

    /// Whether it is a node patch, after whose failure the node is read again.
    pub fn patches_node(&self) -> bool {
        matches!(self.body, Body::PatchNode { .. })
    }
}

fn template(mut object: DaemonSet) -> Option<Shared<Template>> {
    object.metadata.resource_version = None;
    let json = json!(object);
    let pod = &json["spec"]["template"];
    let apart =
        &pod["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][0];
    let rule = &apart["labelSelector"]["matchExpressions"][0];
    let exclusive = apart["topologyKey"] == keys::HOSTNAME
        && rule["key"] == keys::COMPONENT
        && rule["values"].as_array().is_some_and(|values| values.contains(&keys::DRIVER_COMPONENT.into()));
    let meant = json!(trial::as_meant(object.clone()));
    let is_on_trial = meant["spec"] != json["spec"];
    let template = Template {
        on_trial: is_on_trial.then(|| pod_of(&meant)).flatten(),
        spec_digest: digest(&json["spec"]),
        owner_uid: json["metadata"]["ownerReferences"][0]["uid"].as_str().unwrap_or_default().into(),
        scheduling: Scheduling::from(object.spec.as_ref()?.template.spec.as_ref()?),
        pod: pod_of(&json)?,
        exclusive,
        object,
    };
    Some(Shared::known_by(digest(&json), template))
}

fn pod_of(daemon_set: &Value) -> Option<Pod> {
    let mut pod = daemon_set["spec"]["template"].clone();
    pod["metadata"]["namespace"] = daemon_set["metadata"]["namespace"].clone();
    pod["metadata"]["ownerReferences"] = json!([{"kind": "DaemonSet", "controller": true}]);
    let image = pod["spec"]["containers"][0]["image"].as_str().unwrap_or_default();
    pod["metadata"]["labels"][IMAGE_VERSION] = version_of(image).into();
    serde_json::from_value(pod).ok()
}
