//! The operator counts a DaemonSet's pods while it assesses each node, and `placement::readiness` counts
//! them for importers. On random histories of a driver, the two must agree.
use std::collections::BTreeSet;

use fastrand::Rng;
use gpu_driver_api::{State, Status, keys};
use gpu_driver_decide::{Feedback, Input, Site, Update, WatchedDaemonSet, Write};
use gpu_driver_model::{Node, Pod};
use gpu_driver_placement::{REVISION_LABEL, Readiness, Revision, readiness};
use gpu_driver_sim::Sim;
use k8s_openapi::api::apps::v1::DaemonSet;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const NAMESPACE: &str = "gpu-operator";

fn parse<T: DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}

fn owned_by(set: &DaemonSet) -> Value {
    json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "driver", "uid": set.metadata.uid, "controller": true}])
}

fn node(name: &str, mut labels: Value, taints: &[Value]) -> Node {
    labels[keys::GPU_PRESENT] = "true".into();
    parse(json!({
        "metadata": {"name": name, "labels": labels},
        "spec": {"taints": taints},
        "status": {"nodeInfo": {"osImage": "Ubuntu 24.04"}},
    }))
}

/// One driver, and every template that its DaemonSet has had.
struct History {
    cluster: Sim,
    daemon_set: DaemonSet,
    revisions: Vec<Revision>,
}

impl History {
    fn random(random: &mut Rng) -> Self {
        let mut cluster = Sim::new(Site::new(NAMESPACE, "registry.example/manager:1"));
        cluster
            .apply(Input::GpuClusters(Update::Applied(parse(json!({"metadata": {"name": "gpu-cluster"}})))));
        cluster.apply(Input::Nodes(Update::Applied(node("first", json!({}), &[]))));
        let mut history = Self { cluster, daemon_set: DaemonSet::default(), revisions: Vec::new() };

        let mut spec = json!({"version": "1", "upgradePolicy": {"autoUpgrade": random.bool()}});
        history.store(&spec);
        for _ in 0..random.usize(..4) {
            // With two values to a field, some edits are reverts.
            let value = random.u8(1..=2).to_string();
            match random.u8(..4) {
                0 => spec["version"] = json!(value),
                1 => spec["resources"] = json!({"limits": {"cpu": value}}),
                2 => spec["tolerations"] = json!([{"key": format!("taint-{value}"), "operator": "Exists"}]),
                _ => spec["annotations"] = json!({"example.com/note": value}),
            }
            history.store(&spec);
        }
        history
    }

    fn writes(&mut self) -> Vec<Write> {
        self.cluster.decide("2026-01-01T00:00:00Z".parse().unwrap(), &Feedback::default()).writes
    }

    /// Applies a spec, and does what the API server and the DaemonSet controller would.
    fn store(&mut self, spec: &Value) {
        let metadata = json!({"name": "default", "uid": "driver", "finalizers": [keys::FINALIZER]});
        self.cluster
            .apply(Input::Drivers(Update::Applied(parse(json!({"metadata": metadata, "spec": spec})))));
        for write in self.writes() {
            if !matches!(write, Write::PutDaemonSet(_)) {
                continue;
            }
            self.cluster.write(write);
            let set = self.cluster.objects().sets.values().next().unwrap().0.clone();
            let generation = self.revisions.len() + 1;
            let revision: Revision = parse(json!({
                "metadata": {
                    "name": format!("revision-{generation}"),
                    "labels": {REVISION_LABEL: generation.to_string()},
                    "ownerReferences": owned_by(&set),
                },
                "data": {"spec": {"template": json!(set)["spec"]["template"]}},
            }));
            self.cluster.apply(Input::Revisions(Update::Applied(revision.clone())));
            self.revisions.push(revision);
            self.daemon_set = *set;
        }
    }

    fn random_node(&self, name: &str, random: &mut Rng) -> Node {
        let mut labels = json!(self.daemon_set)["spec"]["template"]["spec"]["nodeSelector"].take();
        if random.u8(..8) == 0 {
            (labels[keys::deploy::DRIVER], labels[keys::POOL]) = ("false".into(), keys::NO_POOL.into());
        }
        let taint = (random.u8(..3) == 0).then(|| json!({"key": "taint-1", "effect": "NoSchedule"}));
        node(name, labels, taint.as_slice())
    }

    /// A pod made from any of the templates.
    fn random_pod(&self, node: &Node, random: &mut Rng) -> Pod {
        let revision = random.choice(&self.revisions).unwrap();
        let mut pod = json!(revision.template);
        pod["metadata"]["name"] = format!("driver-{}", node.name).into();
        pod["metadata"]["uid"] = node.name.clone().into();
        pod["metadata"]["namespace"] = NAMESPACE.into();
        pod["metadata"]["labels"][REVISION_LABEL] = revision.hash.clone().into();
        pod["metadata"]["ownerReferences"] = owned_by(&self.daemon_set);
        if random.u8(..12) == 0 {
            pod["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
        }
        pod["spec"]["nodeName"] = node.name.clone().into();
        pod["status"] = json!({"phase": "Running", "containerStatuses": [{"ready": random.u8(..8) != 0}]});
        parse(pod)
    }

    fn driver_status(&mut self) -> Status {
        let status = self.writes().into_iter().find_map(|write| match write {
            Write::SetStatus { resource, status, .. } if resource.name == "default" => Some(*status),
            _ => None,
        });
        status.unwrap()
    }
}

fn name_of(readiness: &Readiness) -> String {
    format!("{readiness:?}").chars().take_while(char::is_ascii_alphabetic).collect()
}

#[test]
fn a_driver_is_ready_exactly_when_its_daemon_set_is() {
    let mut answers = BTreeSet::new();
    let mut reasons_compared = 0;
    for seed in 0..200 {
        let random = &mut Rng::with_seed(seed);
        let mut history = History::random(random);
        let nodes: Vec<_> = (0..random.usize(1..4))
            .map(|index| history.random_node(&format!("gpu-{index}"), random))
            .collect();
        let mut pods: Vec<_> = nodes.iter().map(|node| history.random_pod(node, random)).collect();
        pods.retain(|_| random.u8(..6) != 0);
        if random.u8(..12) == 0 {
            history.daemon_set.metadata.generation = Some(100);
            history.daemon_set.metadata.resource_version = Some("100".into());
            history
                .cluster
                .apply(Input::Sets(Update::Applied(WatchedDaemonSet(history.daemon_set.clone().into()))));
        }
        history.cluster.apply(Input::Nodes(Update::Listed(nodes.clone())));
        history.cluster.apply(Input::Pods(Update::Listed(pods.clone())));

        let published = readiness(&history.daemon_set, &history.revisions, &nodes, &pods);
        let status = history.driver_status();
        let case = format!("seed {seed}: {published:?}, but {}", json!(status));
        assert_eq!(status.state == State::Ready, published == Readiness::Ready, "{case}");

        // The reasons must agree too, wherever status gives the DaemonSet's and not a node's. A pod that is
        // terminating is left out: the operator counts it as missing, and `readiness` as not ready.
        let conditions = json!(status.conditions).to_string();
        let gives_reason = conditions.contains("DaemonSet nvidia-") || conditions.contains("has the taint");
        if gives_reason && !pods.iter().any(|pod| pod.terminating) {
            assert!(conditions.contains(&published.to_string()), "{case}");
            reasons_compared += 1;
        }
        answers.insert(name_of(&published));
    }
    let all = ["Misplaced", "Missing", "NotObserved", "Outdated", "Ready", "Tainted", "Unready"];
    assert_eq!(Vec::from_iter(answers), all, "the cases must reach every answer");
    assert!(reasons_compared >= 20, "status gave the DaemonSet's reason in only {reasons_compared} cases");
}
