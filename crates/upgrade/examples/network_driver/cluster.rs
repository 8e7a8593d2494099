//! A stand-in for Kubernetes: nodes and pods as JSON, and a DaemonSet whose pods are ready at once.

use serde_json::{Value, json};

use super::operator::Request;

pub(crate) struct Cluster {
    pub(crate) nodes: Vec<Value>,
    pub(crate) pods: Vec<Value>,
    /// The image in the DaemonSet's template.
    new_image: String,
    resource_version: u64,
}

impl Cluster {
    /// Nodes that run `old_image`, just after their DaemonSet was changed to `new_image`.
    pub(crate) fn new(nodes: &[&str], old_image: &str, new_image: &str) -> Self {
        Self {
            nodes: nodes
                .iter()
                .map(|name| json!({"metadata": {"name": name, "resourceVersion": "1"}}))
                .collect(),
            pods: nodes.iter().map(|node| driver_pod(node, old_image)).collect(),
            new_image: new_image.into(),
            resource_version: 1,
        }
    }

    pub(crate) fn add_job(&mut self, node: &str, name: &str, resource: &str) -> &mut Value {
        let container = json!({"name": "job", "resources": {"limits": {resource: "1"}}});
        self.pods.push_mut(running_pod(node, name, "Job", container))
    }

    pub(crate) fn driver_images(&self) -> Vec<&str> {
        let drivers = self.pods.iter().filter(|pod| pod["metadata"]["labels"]["app"] == "nic-driver");
        drivers.filter_map(|pod| pod["spec"]["containers"][0]["image"].as_str()).collect()
    }

    pub(crate) fn serve(&mut self, request: &Request) {
        self.resource_version += 1;
        match request {
            Request::PatchNode { name, patch } => {
                for node in self.nodes.iter_mut().filter(|node| node["metadata"]["name"] == *name) {
                    merge(node, patch);
                    node["metadata"]["resourceVersion"] = json!(self.resource_version.to_string());
                }
            }
            Request::PatchPod { uid, patch } => {
                for pod in self.pods.iter_mut().filter(|pod| pod["metadata"]["uid"] == *uid) {
                    merge(pod, patch);
                }
            }
            Request::EvictPod { uid } => self.pods.retain(|pod| pod["metadata"]["uid"] != *uid),
            Request::DeletePod { uid } => {
                for pod in self.pods.iter_mut().filter(|pod| pod["metadata"]["uid"] == *uid) {
                    *pod = driver_pod(pod["spec"]["nodeName"].as_str().unwrap_or_default(), &self.new_image);
                }
            }
        }
    }
}

fn driver_pod(node: &str, image: &str) -> Value {
    let name = format!("{}-{node}", image.replace(':', "-"));
    let mut pod = running_pod(node, &name, "DaemonSet", json!({"name": "driver", "image": image}));
    pod["metadata"]["labels"] = json!({"app": "nic-driver"});
    pod
}

/// Its UID is its name, to keep the output readable.
fn running_pod(node: &str, name: &str, owner: &str, container: Value) -> Value {
    json!({
        "metadata": {
            "name": name, "namespace": "default", "uid": name,
            "ownerReferences": [{"kind": owner, "controller": true}],
        },
        "spec": {"nodeName": node, "containers": [container]},
        "status": {"phase": "Running", "containerStatuses": [{"ready": true}]},
    })
}

/// Applies a JSON merge patch.
fn merge(target: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else { return target.clone_from(patch) };
    let mut fields = target.as_object().cloned().unwrap_or_default();
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else {
            merge(fields.entry(key).or_insert(Value::Null), change);
        }
    }
    *target = fields.into();
}
