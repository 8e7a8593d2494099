//! Upgrades under a profile other than NVIDIA's, from JSON, through the example's operator.

#[path = "../../examples/network_driver/cluster.rs"]
mod cluster;
#[path = "../../examples/network_driver/operator.rs"]
mod operator;

use cluster::Cluster;
use gpu_driver_api::{Reason, keys};
use gpu_driver_model::{Claims, Node};
use gpu_driver_upgrade::{Action, Fleet, Member, Need, Policy, Profile, Standing, Wait, plan};
use jiff::Timestamp;
use operator::Operator;
use serde_json::{Value, from_value, json};

const STATE: &str = "example.com/nic-driver-upgrade-state";
const RDMA: &str = "example.com/rdma-shared";

struct Network {
    cluster: Cluster,
    operator: Operator,
    sent: Vec<String>,
}

impl Network {
    fn new(nodes: &[&str], policy: Value) -> Self {
        let operator = Operator::new("v2", policy).unwrap();
        Self { cluster: Cluster::new(nodes, "v1", "v2"), operator, sent: Vec::new() }
    }

    /// Plans once, with the pods as the pod watch shows them. Gives the number of requests, and the waits.
    fn reconcile(&mut self, seen_pods: &[Value]) -> (usize, Vec<Wait>) {
        let (requests, waits) =
            self.operator.reconcile(&self.cluster.nodes, seen_pods, Timestamp::UNIX_EPOCH).unwrap();
        for request in &requests {
            self.cluster.serve(request);
            self.sent.push(request.to_string());
        }
        (requests.len(), waits.into_values().collect())
    }

    #[track_caller]
    fn settle(&mut self) -> Vec<Reason> {
        loop {
            if let (0, waits) = self.reconcile(&self.cluster.pods.clone()) {
                return waits.iter().map(|wait| wait.reason).collect();
            }
            assert!(self.sent.len() < 100, "the planner never stops writing: {:?}", self.sent.last());
        }
    }

    fn removals(&self) -> Vec<&str> {
        self.sent.iter().map(String::as_str).filter(|request| !request.starts_with("patch")).collect()
    }
}

/// A node's annotations, less the record of its upgrade, which it must have.
fn without_record(node: &Value) -> Value {
    let mut annotations = node["metadata"]["annotations"].clone();
    annotations.as_object_mut().unwrap().remove("example.com/nic-driver-upgrade.last").unwrap();
    annotations
}

#[test]
fn a_network_driver_is_upgraded_and_only_its_users_are_evicted() {
    // Node `b` is cordoned by an administrator, and so counts as unavailable throughout.
    let mut network = Network::new(&["a", "b"], json!({"maxUnavailable": 2}));
    network.cluster.add_job("a", "storage", RDMA);
    network.cluster.add_job("b", "training", "nvidia.com/gpu");
    network.cluster.nodes[1]["spec"] = json!({"unschedulable": true});

    assert_eq!(network.settle(), []);
    assert_eq!(network.removals(), ["delete pod v1-b", "evict pod storage", "delete pod v1-a"]);
    assert_eq!(network.cluster.driver_images(), ["v2", "v2"]);
    for (node, cordoned) in network.cluster.nodes.iter().zip([Value::Null, json!(true)]) {
        assert_eq!(node["metadata"]["labels"], json!({STATE: "upgrade-done"}));
        assert_eq!(without_record(node), json!({}));
        assert_eq!(node["spec"]["unschedulable"], cordoned);
    }
}

#[test]
fn the_fence_keeps_the_driver_under_a_job_that_the_watch_has_not_shown() {
    let mut network = Network::new(&["a"], json!({}));
    let stale = network.cluster.pods.clone();
    network.cluster.add_job("a", "unseen", RDMA);
    for _ in 0..10 {
        network.reconcile(&stale);
    }
    assert!(network.removals().is_empty());
    assert_eq!(
        network.cluster.pods[0]["metadata"]["annotations"],
        json!({"example.com/nic-driver-upgrade.fence": "after-1"})
    );

    network.settle();
    assert_eq!(network.removals(), ["evict pod unseen", "delete pod v1-a"]);
}

#[test]
fn a_driver_pod_whose_fence_cannot_be_read_is_not_deleted() {
    let policy = Policy::new(&Default::default()).unwrap();
    let cluster = Cluster::new(&["a"], "v1", "v2");
    // Deserializing directly recognises only NVIDIA's driver pods.
    let pod = from_value(cluster.pods[0].clone()).unwrap();
    let mut node: Node = from_value(cluster.nodes[0].clone()).unwrap();
    let mut fences = 0;
    for _ in 0..5 {
        let (seen, standing) = (node.clone(), Standing::of(&node));
        let members = [Member::with_driver_pod(&seen, &standing, &[], Some(&pod), Need::Reinstall)];
        let plan = plan(&Fleet::new(&members), &policy, Timestamp::UNIX_EPOCH);
        match &plan.steps[0].action {
            Action::Patch { patch, .. } => patch.apply(&mut node),
            Action::Fence(..) if plan.waits[&0].detail.contains("Profile::read_pod") => fences += 1,
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(fences, 4);
}

#[test]
fn nvidias_keys_are_neither_written_nor_obeyed() {
    let policy = json!({"maxUnavailable": 2, "order": "IdleFirst", "waitForIdleSeconds": 60});
    let mut network = Network::new(&["a", "b"], policy);
    // Node `a` is in the middle of an upgrade of its GPU driver, with a validator that is not ready.
    let labels = json!({keys::UPGRADE_STATE: "upgrade-failed", keys::UPGRADE_SKIP: "true"});
    let annotations = json!({
        keys::PROGRESS: "{}", keys::OPERATOR_CORDON: "false", keys::MANAGER_CORDON: "false",
        keys::REFERENCE_CORDON: "true", keys::UPGRADE_REQUESTED: "true", keys::SAFE_LOAD: "true",
    });
    let node = &mut network.cluster.nodes[0];
    node["metadata"]["labels"] = labels;
    node["metadata"]["annotations"] = annotations.clone();
    node["spec"] = json!({"unschedulable": true});
    let validator = network.cluster.add_job("a", "validator", "cpu");
    validator["metadata"]["labels"] = json!({"app": "nvidia-operator-validator"});
    validator["status"]["phase"] = json!("Pending");
    network.cluster.add_job("b", "storage", RDMA);

    assert_eq!(network.settle(), [Reason::WaitingForIdle]);
    assert_eq!(network.cluster.driver_images(), ["v2", "v1"]);
    assert_eq!(without_record(&network.cluster.nodes[0]), annotations);
    assert_eq!(network.cluster.nodes[0]["spec"]["unschedulable"], true);
    assert_eq!(
        network.cluster.nodes[1]["spec"]["taints"][0]["key"],
        "example.com/nic-driver-upgrade.waiting-for-idle"
    );

    for json in &network.cluster.nodes {
        let profile = &network.operator.profile;
        let (mut node, _) = profile.read_node(json).unwrap();
        let patch = profile.forget(&node);
        network.sent.push(patch.to_json("1").to_string());
        patch.apply(&mut node);
        assert!(!node.labels.contains(STATE) && node.taints.is_empty() && profile.forget(&node).is_empty());
    }
    assert_eq!(network.sent.iter().find(|request| request.contains("nvidia.com")), None);
}

#[test]
fn a_drain_spares_pods_with_the_profiles_label() {
    let mut network = Network::new(&["a"], json!({"drain": {"enable": true, "force": true}}));
    network.cluster.add_job("a", "bare", RDMA)["metadata"]["ownerReferences"] = json!([]);
    network.cluster.add_job("a", "spared", "cpu")["metadata"]["labels"] =
        json!({"example.com/nic-driver-upgrade-drain.skip": "true"});
    network.cluster.add_job("a", "other", "cpu")["metadata"]["labels"] = json!({keys::DRAIN_SKIP: "true"});
    network.settle();
    assert_eq!(network.removals(), ["evict pod bare", "evict pod other", "delete pod v1-a"]);
}

#[test]
fn a_node_that_is_uncordoned_during_validation_is_cordoned_again() {
    let mut network = Network::new(&["a"], json!({"validation": {"podSelector": "app=link-test"}}));
    let validator = network.cluster.add_job("a", "validator", "cpu");
    validator["metadata"]["labels"] = json!({"app": "link-test"});
    validator["status"]["phase"] = json!("Pending");
    assert_eq!(network.settle(), [Reason::Validating]);
    network.cluster.nodes[0]["spec"] = json!({});
    assert_eq!(network.settle(), [Reason::Validating]);
    assert_eq!(network.cluster.nodes[0]["spec"], json!({"unschedulable": true}));
}

#[test]
fn a_node_that_was_read_for_another_driver_is_not_touched() {
    let profile = Network::new(&[], json!({})).operator.profile;
    let policy = Policy::new(&Default::default()).unwrap().with_profile(profile);
    let node = Node::default();
    let standing = Standing::of(&node);
    let members = [Member::new(&node, &standing, &[], Need::Reinstall)];
    let plan = plan(&Fleet::new(&members), &policy, Timestamp::UNIX_EPOCH);
    assert!(plan.steps.is_empty());
    assert!(plan.waits[&0].detail.contains("read_node"));
}

#[test]
fn a_pod_uses_the_driver_by_resource_or_by_claim() {
    let profile = Profile::new("example.com/nic", "app=nic", &["example.com/vf", "nic.example.com"]).unwrap();
    let policy = Policy::default().with_profile(profile.clone()).for_vgpu_hosts();
    let holds = |spec: Value, claims: &Claims| {
        policy.holds_gpu(&profile.read_pod(&json!({"spec": spec})).unwrap(), claims)
    };

    for (name, amount, expected) in [
        ("example.com/vf", "1", true),
        ("example.com/vf", "0", false),
        ("example.com/vfio", "1", false),
        ("nvidia.com/gpu", "1", false),
    ] {
        let spec = json!({"initContainers": [{"resources": {"requests": {name: amount}}}]});
        assert_eq!(holds(spec, &Claims::default()), expected, "{name}: {amount}");
    }
    for (driver, admin, expected) in
        [("nic.example.com", false, true), ("nic.example.com", true, false), ("gpu.nvidia.com", false, false)]
    {
        let devices = json!({"results": [{"driver": driver, "adminAccess": admin}]});
        let claim = json!({"metadata": {"name": "c"}, "status": {"allocation": {"devices": devices}}});
        let claims = Claims::from_iter([profile.read_claim(&claim).unwrap()]);
        assert_eq!(
            holds(json!({"resourceClaims": [{"resourceClaimName": "c"}]}), &claims),
            expected,
            "{driver}"
        );
    }
}

#[test]
fn a_bad_profile_is_refused_with_the_argument_at_fault() {
    for (prefix, driver_pods, device, field) in [
        ("nvidia.com/gpu-driver", "app=nic", "a.io/vf", "prefix"),
        ("nic", "app=nic", "a.io/vf", "prefix"),
        ("a.io/", "app=nic", "a.io/vf", "prefix"),
        ("a.io/a-name-of-22-character", "app=nic", "a.io/vf", "prefix"),
        ("a.io/nic", "", "a.io/vf", "driver_pods"),
        ("a.io/nic", "app!=job", "a.io/vf", "driver_pods"),
        ("a.io/nic", "app=a b", "a.io/vf", "driver_pods"),
        ("a.io/nic", "app=nic", "*", "devices"),
        ("a.io/nic", "app=nic", "a.io/", "devices"),
    ] {
        assert_eq!(
            Profile::new(prefix, driver_pods, &[device]).unwrap_err().field,
            field,
            "{prefix} {driver_pods}"
        );
    }
    Profile::new("a.io/name-of-21-characters", "app=nic", &["a.io/*"]).unwrap();
}

#[test]
fn the_default_profile_has_nvidias_keys() {
    let profile = Profile::default();
    let ours = profile.keys();
    for (key, released) in [
        (&ours.state, keys::UPGRADE_STATE),
        (&ours.skip, keys::UPGRADE_SKIP),
        (&ours.pool, keys::POOL),
        (&ours.enabled, keys::UPGRADE_ENABLED),
        (&ours.requested, keys::UPGRADE_REQUESTED),
        (&ours.safe_load, keys::SAFE_LOAD),
        (&ours.progress, keys::PROGRESS),
        (&ours.cordon, keys::OPERATOR_CORDON),
        (&ours.waiting_for_idle, keys::WAITING_FOR_IDLE_TAINT),
        (&ours.drain_skip, keys::DRAIN_SKIP),
        (&ours.fence, keys::FENCE),
    ] {
        assert_eq!(key, released);
    }
}
