//! The objects of a bug report, and what is trimmed from them.

use std::cmp::Reverse;

use gpu_driver_api::keys::{self, nfd};
use gpu_driver_decide::ResourceKind;
use gpu_driver_model::Node;
use kube::Client;
use kube::api::ListParams;
use serde_json::{Value, json};

use super::{Gathered, logs};
use crate::fetch::{Collection, name_of, text};

const MOST_EVENTS: usize = 2000;
/// Of further pods, as of healthy ones, only an outline is kept.
const MOST_WHOLE_PODS: usize = 500;
/// The operator's namespace may be shared. An object there is ours if its name or its labels have one of these.
const OWN_NAMES: [&str; 4] = ["nvidia", "gpu", "dcgm", "node-feature-discovery"];

impl Gathered {
    /// Returns the pods whose logs are of interest.
    pub(super) async fn add_objects(&mut self, client: &Client) -> Vec<Value> {
        let namespace = self.namespace.clone();
        let own = |group, plural| Collection::v1(group, plural, Some(&namespace));
        let resources = |kind: ResourceKind| Collection::of(&kind.api(), None);
        let named = |name: &str| format!("metadata.name={name}");
        type Trim = fn(Value) -> Option<Value>;
        let kinds: [(_, _, _, Trim); _] = [
            ("nvidiadrivers.json", resources(ResourceKind::NvidiaDriver), String::new(), Some),
            ("clusterpolicies.json", resources(ResourceKind::ClusterPolicy), String::new(), Some),
            ("gpuclusters.json", resources(ResourceKind::GpuCluster), String::new(), Some),
            ("namespace.json", Collection::v1("", "namespaces", None), named(&namespace), Some),
            ("lease.json", own("coordination.k8s.io", "leases"), named(keys::LEASE), Some),
            ("resourcequotas.json", own("", "resourcequotas"), String::new(), Some),
            ("deployments.json", own("apps", "deployments"), String::new(), if_ours),
            ("daemonsets.json", own("apps", "daemonsets"), String::new(), if_ours),
        ];
        for (file, kind, fields, trim) in kinds {
            let objects = self.list(client, file, kind, &fields, trim).await;
            self.objects.extend(objects.map(|objects| (file, objects)));
        }
        self.add_nodes(client).await;
        self.add_events(client, "events.json", &namespace, "").await;
        self.add_events(client, "upgrade-events.json", "default", "reason=GPUDriverUpgrade").await;
        self.add_pods(client, own("", "pods")).await
    }

    /// Masks each object's given values before `trim` sees it. A failure is noted under the name of the file.
    async fn list(
        &mut self,
        client: &Client,
        file: &str,
        kind: Collection,
        fields: &str,
        mut trim: impl FnMut(Value) -> Option<Value>,
    ) -> Option<Vec<Value>> {
        let selection =
            ListParams { field_selector: (!fields.is_empty()).then(|| fields.into()), ..Default::default() };
        let listed = kind.list_trimmed(client, selection, |object| {
            self.mask.add_given_values(&object);
            trim(object)
        });
        listed.await.map_err(|error| self.left_out.push(format!("{file}: {error}"))).ok()
    }

    async fn add_nodes(&mut self, client: &Client) {
        let (file, kind) = ("nodes.json", Collection::v1("", "nodes", None));
        let Some(mut nodes) = self.list(client, file, kind, "", |node| Some(trimmed_node(&node))).await
        else {
            return;
        };
        nodes.sort_by_key(|node| {
            let labels = &node["metadata"]["labels"];
            let is_done = labels[keys::UPGRADE_STATE] == gpu_driver_api::UpgradeState::Done.as_str();
            (labels[keys::GPU_PRESENT] != "true", is_done)
        });
        self.objects.push((file, nodes));
    }

    async fn add_events(&mut self, client: &Client, file: &'static str, namespace: &str, fields: &str) {
        let is_ours =
            |event: &Value| !fields.is_empty() || has_own_name(text(&event["involvedObject"]["name"]));
        let trim = |event: Value| is_ours(&event).then(|| trimmed_event(&event));
        let kind = Collection::v1("", "events", Some(namespace));
        let Some(mut events) = self.list(client, file, kind, fields, trim).await else { return };
        events.sort_by_cached_key(|event| Reverse(text(&event["time"]).to_owned()));
        if events.len() > MOST_EVENTS {
            self.left_out
                .push(format!("all but the latest {MOST_EVENTS} of the {} Events of {file}", events.len()));
            events.truncate(MOST_EVENTS);
        }
        self.objects.push((file, events));
    }

    async fn add_pods(&mut self, client: &Client, kind: Collection) -> Vec<Value> {
        let (mut whole, mut outlined) = (Vec::new(), 0);
        let trim = |pod: Value| {
            let pod = if_ours(pod)?;
            if logs::is_operator(&pod) || logs::is_failing(&pod) && whole.len() < MOST_WHOLE_PODS {
                whole.push(pod);
                return None;
            }
            outlined += usize::from(logs::is_failing(&pod));
            Some(outline_of_pod(&pod))
        };
        let Some(outlines) = self.list(client, "pods.json", kind, "", trim).await else { return Vec::new() };
        if outlined > 0 {
            self.left_out.push(format!("all but an outline of {outlined} more failing pods"));
        }
        self.objects.push(("pods.json", [whole.clone(), outlines].concat()));
        whole
    }
}

fn has_own_name(name: &str) -> bool {
    OWN_NAMES.iter().any(|part| name.contains(part))
}

fn if_ours(object: Value) -> Option<Value> {
    let labels = &object["metadata"]["labels"];
    let has_own_label =
        labels.as_object().is_some_and(|all| all.keys().any(|key| key.starts_with("nvidia.com/")));
    (has_own_name(name_of(&object)) || has_own_label).then_some(object)
}

fn filtered(map: &Value, keeps: impl Fn(&str) -> bool) -> Value {
    let members = map.as_object().into_iter().flatten();
    members.filter(|(key, _)| keeps(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// Without images, addresses, machine IDs, other people's annotations and the discovery labels of other hardware.
fn trimmed_node(node: &Value) -> Value {
    let (metadata, status) = (&node["metadata"], &node["status"]);
    let is_telling = |key: &str| match key.strip_prefix(nfd::PREFIX) {
        Some(feature) => {
            ["pci-", "system-os_release.", "kernel-version."].iter().any(|it| feature.starts_with(it))
        }
        None => true,
    };
    json!({
        "metadata": {
            "name": metadata["name"],
            "labels": filtered(&metadata["labels"], is_telling),
            "annotations": filtered(&metadata["annotations"], Node::keeps_annotation),
        },
        "spec": filtered(&node["spec"], |key| ["taints", "unschedulable"].contains(&key)),
        "status": {
            "allocatable": status["allocatable"],
            "conditions": status["conditions"],
            "nodeInfo": filtered(&status["nodeInfo"], |key| !["machineID", "systemUUID"].contains(&key)),
        },
    })
}

fn trimmed_event(event: &Value) -> Value {
    let times = [&event["series"]["lastObservedTime"], &event["lastTimestamp"], &event["eventTime"]];
    let time =
        times.into_iter().find(|time| time.is_string()).unwrap_or(&event["metadata"]["creationTimestamp"]);
    let about = &event["involvedObject"];
    json!({
        "time": time,
        "about": format!("{}/{}", text(&about["kind"]), text(&about["name"])),
        "type": event["type"],
        "reason": event["reason"],
        "message": event["message"],
        "count": event["series"].get("count").unwrap_or(&event["count"]),
    })
}

fn outline_of_pod(pod: &Value) -> Value {
    json!({
        "metadata": filtered(&pod["metadata"], |key| ["name", "creationTimestamp", "deletionTimestamp"].contains(&key)),
        "spec": {"nodeName": pod["spec"]["nodeName"]},
        "status": {"phase": pod["status"]["phase"]},
    })
}
