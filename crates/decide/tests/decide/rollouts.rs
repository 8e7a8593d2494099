//! Whole rollouts with default settings, on the cluster in memory.

mod joining;
mod maintenance;
mod memory;
mod reports;

use gpu_driver_api::{RolloutPhase, Status, keys};
use gpu_driver_decide::{Feedback, Input, Notice, ResourceId, ResourceKind, Site, Update, Write};
use gpu_driver_model::{Node, Pod};
use gpu_driver_sim::Sim;
use jiff::Timestamp;
use serde_json::{Value, from_value, json};

struct Fleet {
    sim: Sim,
    now: Timestamp,
    notices: Vec<Notice>,
    /// Of the NVIDIADriver.
    spec: Value,
    metadata: Value,
}

fn site(default_version: &str) -> Site {
    Site::from_environment("gpu-operator", |name| match name {
        "DEFAULT_DRIVER_IMAGE" => format!("nvcr.io/nvidia/driver:{default_version}"),
        "DRIVER_MANAGER_IMAGE" | "CONTAINER_TOOLKIT_IMAGE" | "DEVICE_PLUGIN_IMAGE" | "MIG_MANAGER_IMAGE" => {
            "registry.example/it:1".into()
        }
        _ => String::new(),
    })
}

impl Fleet {
    /// Nodes `gpu-0` and so on, at rest on `spec`, under a ClusterPolicy that delegates and has these sections.
    fn with_components(nodes: usize, spec: Value, mut sections: Value) -> Self {
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        let mut fleet =
            Self { sim: Sim::new(site("1")), now, notices: Vec::new(), spec, metadata: json!({}) };
        sections["driver"]["useNvidiaDriverCRD"] = true.into();
        for name in ["toolkit", "devicePlugin", "gfd", "dcgmExporter", "migManager"] {
            sections[name]["enabled"] = sections[name].is_object().into();
        }
        fleet.submit("nvidia.com/v1", "ClusterPolicy", "policy", json!({"spec": sections}));
        (0..nodes).for_each(|node| fleet.join(&format!("gpu-{node}"), json!([])));
        fleet.edit(json!({}));
        fleet
    }

    fn new(nodes: usize, spec: Value) -> Self {
        Self::with_components(nodes, spec, json!({}))
    }

    fn submit(&mut self, api_version: &str, kind: &str, name: &str, mut object: Value) {
        (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
        object["metadata"]["name"] = name.into();
        self.sim.submit(&object, self.now).unwrap();
    }

    fn set_contents(&mut self, kind: &str, name: &str, value: &str) {
        self.submit("v1", kind, name, json!({"data": {"nvidia.conf": value}}));
    }

    fn join(&mut self, name: &str, taints: Value) {
        let node = json!({
            "metadata": {"name": name, "uid": name, "labels": {keys::GPU_PRESENT: "true", "pool": "a"}},
            "spec": {"taints": taints},
            "status": {"nodeInfo": {"osImage": "Ubuntu 24.04", "containerRuntimeVersion": "containerd://2.1.0"}},
        });
        self.sim.apply(Input::Nodes(Update::Applied(from_value(node).unwrap())));
        self.sim.edit_node(name, |_| ());
    }

    fn leave(&mut self, name: &str) {
        self.pods(name).into_iter().for_each(|pod| self.sim.remove_pod(pod));
        self.sim.apply(Input::Nodes(Update::Deleted(self.node(name).clone())));
    }

    fn label(&mut self, name: &str, key: &str, value: &str) {
        self.sim.edit_node(name, |node| node.labels = node.labels.with(key, Some(value)));
    }

    fn add_job(&mut self, node: &str, has_controller: bool) {
        let owners =
            if has_controller { json!([{"kind": "ReplicaSet", "controller": true}]) } else { json!([]) };
        let pod = json!({
            "metadata": {"name": format!("job-{node}"), "namespace": "ml", "ownerReferences": owners},
            "spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
        });
        self.sim.run_pod(from_value(pod).unwrap(), node);
    }

    /// Sets these fields of the spec, and lets the fleet come to rest.
    fn edit(&mut self, fields: Value) {
        self.store(fields);
        self.rest();
    }

    fn store(&mut self, fields: Value) {
        self.spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let driver = json!({"metadata": self.metadata, "spec": self.spec});
        self.submit("nvidia.com/v1alpha1", "NVIDIADriver", "default", driver);
    }

    fn annotate(&mut self, key: &str, value: &str) {
        self.metadata["annotations"][key] = value.into();
        self.edit(json!({}));
    }

    /// Makes the writes that are due, a second later. No pod ends.
    fn step(&mut self) -> bool {
        let writes = self.sim.decide(self.now, &Feedback::default()).writes;
        let mut has_changed = false;
        for write in writes {
            if let Write::SetStatus { notices, .. } = &write {
                self.notices.extend(notices.iter().cloned());
                has_changed = true;
            }
            has_changed |= self.sim.write(write);
        }
        self.sim.run_daemon_sets() || has_changed
    }

    #[track_caller]
    fn rest(&mut self) {
        self.now += jiff::SignedDuration::from_secs(1);
        assert!((0..300).any(|_| !self.step() && !self.sim.run_kubelets()), "it never rests");
    }

    fn node(&self, name: &str) -> &Node {
        &self.sim.objects().nodes[name]
    }

    fn pods(&self, node: &str) -> Vec<Pod> {
        self.sim.objects().pods_on(node).cloned().collect()
    }

    fn jobs(&self) -> usize {
        self.sim.objects().pods().filter(|pod| pod.requests_gpu && pod.driver.is_none()).count()
    }

    fn versions(&self) -> Vec<&str> {
        self.sim
            .objects()
            .nodes
            .values()
            .map(|node| node.labels.get(keys::VERSION).unwrap_or("none"))
            .collect()
    }

    fn status(&self) -> &Status {
        self.sim.objects().drivers["default"].status.as_ref().unwrap()
    }

    fn policy_status(&self) -> &Status {
        self.sim.objects().policies["policy"].status.as_ref().unwrap()
    }

    fn phase(&self) -> RolloutPhase {
        self.status().rollout.as_ref().unwrap().phase.unwrap()
    }

    fn rollout_id(&self) -> String {
        self.status().rollout.as_ref().unwrap().id.clone().unwrap()
    }

    /// The reason and the message of a condition of the driver that is true.
    fn condition(&self, kind: &str) -> Option<String> {
        let found = self.status().conditions.iter().find(|it| it.type_ == kind && it.status == "True")?;
        Some(format!("{}: {}", found.reason, found.message))
    }

    /// The image that Kubernetes by itself would give a node.
    fn image_without_operator(&self) -> String {
        let mut sets =
            self.sim.objects().sets.values().map(|set| gpu_driver_render::trial::as_stored(&set.0));
        let set = sets.find(|set| set.metadata.name.as_ref().unwrap().contains("driver-ubuntu")).unwrap();
        gpu_driver_model::pod_spec(&set).unwrap().containers[0].image.clone().unwrap()
    }

    fn edit_status(&mut self, kind: ResourceKind, name: &str, edit: impl FnOnce(&mut Option<Status>)) {
        self.sim.edit_resource(&ResourceId { kind, name: name.into() }, |_, status| edit(status));
    }
}
