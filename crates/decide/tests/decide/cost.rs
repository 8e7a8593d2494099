//! A decision costs what has changed.

use gpu_driver_api::{Reason, keys};
use gpu_driver_decide::{Decision, Feedback, Input, Site, Update};
use gpu_driver_model::Pod;
use gpu_driver_sim::Sim;
use jiff::Timestamp;
use serde_json::{from_value, json};

/// The default components on every node, and a job on each.
struct Fleet(Sim);

impl Fleet {
    fn new(nodes: usize) -> Self {
        let image = |name: &str| if name.ends_with("_IMAGE") { "registry.example/it:1" } else { "" }.into();
        let mut fleet = Self(Sim::new(Site::from_environment("gpu-operator", image)));
        let policy = json!({
            "apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "policy"},
            "spec": {"driver": {"useNvidiaDriverCRD": true}},
        });
        fleet.0.submit(&policy, Timestamp::UNIX_EPOCH).unwrap();
        for name in (0..nodes).map(|node| format!("gpu-{node:04}")) {
            let info =
                json!({"osImage": "Ubuntu 24.04.1 LTS", "containerRuntimeVersion": "containerd://2.1.0"});
            let metadata = json!({"name": name, "uid": name, "labels": {keys::GPU_PRESENT: "true"}});
            let node = json!({"metadata": metadata, "status": {"nodeInfo": info}});
            fleet.0.apply(Input::Nodes(Update::Applied(from_value(node).unwrap())));
            fleet.0.run_pod(job(&name), &name);
        }
        fleet.set_version("580.65.06", 5);
        fleet
    }

    fn set_version(&mut self, version: &str, at_once: usize) {
        let policy = json!({"maxParallelUpgrades": at_once, "maxUnavailable": "100%"});
        let driver = json!({
            "apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": {"name": "default"},
            "spec": {"version": version, "upgradePolicy": policy},
        });
        self.0.submit(&driver, Timestamp::UNIX_EPOCH).unwrap();
    }

    fn decide(&mut self) -> Decision {
        self.0.decide(Timestamp::UNIX_EPOCH, &Feedback::default())
    }

    /// Makes all writes. Driver pods that are deleted stay, so nodes that start stay in mid-upgrade.
    fn finish_writes(&mut self) -> Decision {
        for _ in 0..self.0.objects().nodes.len() + 30 {
            let decision = self.decide();
            let made = decision.writes.iter().filter(|write| self.0.write((*write).clone())).count();
            if !self.0.run_daemon_sets() && made == 0 {
                return self.decide();
            }
        }
        panic!("it never stops writing: {:?}", self.decide().writes);
    }

    /// How many nodes are assessed after an event of each pod of a node.
    fn cost_of_events_on(&mut self, node: &str) -> Vec<usize> {
        let pods: Vec<_> = self.0.objects().pods_on(node).cloned().collect();
        let cost = |mut pod: Pod| {
            pod.labels = pod.labels.with("example.com/seen", Some("true"));
            self.0.apply(Input::Pods(Update::Applied(pod)));
            self.decide().nodes_assessed
        };
        pods.into_iter().map(cost).collect()
    }
}

fn job(name: &str) -> Pod {
    let owners = json!([{"kind": "Job", "uid": "job", "controller": true}]);
    let containers = json!([{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]);
    let metadata = json!({"name": name, "namespace": "default", "ownerReferences": owners});
    from_value(json!({"metadata": metadata, "spec": {"containers": containers}})).unwrap()
}

#[test]
fn an_event_of_one_pod_has_one_node_assessed_in_any_fleet() {
    for nodes in [100, 5000] {
        let mut fleet = Fleet::new(nodes);
        fleet.finish_writes();
        let mut costs = fleet.cost_of_events_on("gpu-0050");
        assert!(costs.len() > 5, "a node has only {} pods", costs.len());

        fleet.set_version("595.91.07", 5);
        let tally = fleet.finish_writes().overview.drivers.into_values().next().unwrap().tally;
        assert_eq!((tally.upgrading, tally.waiting), (5, nodes - 5));
        costs.extend(["gpu-0000", "gpu-0060"].into_iter().flat_map(|node| fleet.cost_of_events_on(node)));
        assert!(costs.iter().all(|cost| *cost == 1), "{nodes} nodes: {costs:?}");
        assert_eq!(fleet.decide().nodes_assessed, 0);
    }
}

#[test]
fn an_event_that_changes_nothing_of_note_calls_for_no_decision() {
    let mut fleet = Fleet::new(3);
    fleet.finish_writes();
    fleet.set_version("595.91.07", 1);
    fleet.finish_writes();
    let pods = fleet.0.objects().pods_on("gpu-0001").filter(|pod| pod.driver.is_none());
    for mut pod in pods.cloned().collect::<Vec<_>>() {
        pod.resource_version.push('0');
        assert!(!fleet.0.apply(Input::Pods(Update::Applied(pod))));
    }
}

#[test]
fn a_job_that_comes_to_a_node_is_never_taken_for_one_of_its_components() {
    let mut fleet = Fleet::new(1);
    fleet.finish_writes();
    let before = fleet.0.explain(Timestamp::UNIX_EPOCH);
    fleet.0.run_pod(job("another"), "gpu-0000");
    assert_eq!(fleet.0.explain(Timestamp::UNIX_EPOCH), before);
}

#[test]
fn with_no_limit_nodes_are_cordoned_only_as_fast_as_they_are_served() {
    let mut fleet = Fleet::new(250);
    fleet.finish_writes();
    fleet.set_version("595.91.07", 0);
    let starts = |write: &&_| matches!(write, gpu_driver_decide::Write::PatchNode { takes_slot: true, .. });
    let mut most = 0;
    for _ in 0..20 {
        let decision = fleet.decide();
        most = most.max(decision.writes.iter().filter(starts).count());
        decision.writes.into_iter().for_each(|write| _ = fleet.0.write(write));
    }
    assert_eq!(most, 100);
    // A node that only waits for its own kubelet holds no other back.
    let report = fleet.finish_writes().overview.drivers.into_values().next().unwrap();
    assert_eq!(report.reasons, [(Reason::Restarting, 250)].into());
}

#[test]
fn only_a_component_on_its_way_up_or_down_can_wait_for_its_decision() {
    let mut fleet = Fleet::new(1);
    fleet.finish_writes();
    let pods: Vec<_> = fleet.0.objects().pods().cloned().collect();
    assert!(pods.iter().any(Pod::is_driver) && pods.iter().any(|pod| pod.component.is_some()));
    for mut pod in pods {
        let is_component = pod.component.is_some();
        assert!(!Input::Pods(Update::Applied(pod.clone())).can_wait(), "{} is ready", pod.name);
        assert_eq!(Input::Pods(Update::Deleted(pod.clone())).can_wait(), is_component, "{}", pod.name);
        pod.ready = false;
        assert_eq!(Input::Pods(Update::Applied(pod)).can_wait(), is_component);
    }
}

#[test]
fn with_no_limit_no_more_nodes_start_while_pods_have_yet_to_reach_their_kubelets() {
    let mut fleet = Fleet::new(110);
    fleet.finish_writes();
    fleet.set_version("595.91.07", 100);
    fleet.finish_writes();
    let components: Vec<_> =
        fleet.0.objects().pods().filter(|pod| pod.component.is_some()).cloned().collect();
    for (awaits_kubelet, upgrading) in [(true, 100), (false, 110)] {
        for mut pod in components.iter().cloned() {
            pod.awaits_kubelet = awaits_kubelet;
            fleet.0.apply(Input::Pods(Update::Applied(pod)));
        }
        fleet.set_version("595.91.07", 0);
        assert_eq!(
            fleet.finish_writes().overview.drivers.into_values().next().unwrap().tally.upgrading,
            upgrading
        );
    }
}
