//! Decisions about components on views that are awkward to set up in a real cluster.

mod gate;
mod handover;
mod ownership;
mod plugin_change;

use gpu_driver_api::{Status, keys};
use gpu_driver_decide::{Decision, Failure, Feedback, Input, Site, Target, Update, Write};
use gpu_driver_model::{Node, Scheduling};
use gpu_driver_sim::Sim;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::PodSpec;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

const TOOLKIT: &str = "nvidia-container-toolkit-daemonset";
const VALIDATOR: &str = "nvidia-operator-validator";
const PLUGIN: &str = "nvidia-device-plugin-daemonset";

fn applied<T: DeserializeOwned>(object: Value) -> Update<T> {
    Update::Applied(from_value(object).unwrap())
}

/// A cluster whose pods are as a test puts them.
struct World {
    cluster: Sim,
    status: Status,
    feedback: Feedback,
}

impl World {
    fn new(runtimes: &[&str]) -> Self {
        let image = |name: &str| match name {
            "DRIVER_MANAGER_IMAGE" | "CONTAINER_TOOLKIT_IMAGE" | "DEVICE_PLUGIN_IMAGE" => {
                "registry.example/it:1".into()
            }
            _ => String::new(),
        };
        let cluster = Sim::new(Site::from_environment("gpu-operator", image));
        let (status, feedback) = Default::default();
        let mut world = Self { cluster, status, feedback };
        runtimes.iter().for_each(|runtime| world.add_node(runtime));
        world
    }

    fn add_node(&mut self, runtime: &str) {
        let labels = json!({keys::GPU_PRESENT: "true", keys::MIG_CAPABLE: "true"});
        let metadata =
            json!({"name": format!("gpu-{}", self.cluster.objects().nodes.len()), "labels": labels});
        let node =
            json!({"metadata": metadata, "status": {"nodeInfo": {"containerRuntimeVersion": runtime}}});
        self.cluster.apply(Input::Nodes(applied(node)));
    }

    fn node(&self, node: usize) -> &Node {
        &self.cluster.objects().nodes[&format!("gpu-{node}")]
    }

    fn label(&mut self, node: usize, key: &str, value: &str) {
        self.cluster.edit_node(&format!("gpu-{node}"), |it| it.labels = it.labels.with(key, Some(value)));
    }

    fn offer_gpus(&mut self, node: usize, count: u32) {
        self.cluster.edit_node(&format!("gpu-{node}"), |it| it.allocatable_gpus = count);
    }

    fn daemon_set(&self, name: &str) -> &DaemonSet {
        &self.cluster.objects().sets[name].0
    }

    fn set_policy(&mut self, annotations: Value, mut spec: Value, status: Value) {
        spec["driver"]["useNvidiaDriverCRD"] = true.into();
        let metadata = json!({"name": "policy", "uid": "policy", "annotations": annotations});
        self.cluster
            .apply(Input::Policies(applied(json!({"metadata": metadata, "spec": spec, "status": status}))));
    }

    fn decide(&mut self) -> Decision {
        self.cluster.decide("2026-01-01T00:00:00Z".parse().unwrap(), &self.feedback)
    }

    fn writes(&mut self) -> Vec<Write> {
        self.decide().writes
    }

    /// Carries out all writes but those to pods and resources, and returns the names of the DaemonSets.
    fn settle(&mut self) -> Vec<String> {
        for _ in 0..8 {
            for write in self.writes() {
                match write {
                    Write::ApplyCompanion(_) | Write::PatchNode { .. } | Write::PutDaemonSet(_) => {
                        self.cluster.write(write);
                    }
                    Write::SetStatus { status, resource, .. } if resource.name == "policy" => {
                        self.status = *status
                    }
                    _ => {}
                }
            }
        }
        self.cluster.objects().sets.keys().cloned().collect()
    }

    fn template(&self, daemon_set: &str) -> Value {
        json!(self.daemon_set(daemon_set).spec.as_ref().unwrap().template)
    }

    /// Gives a node a pod of a DaemonSet's present template.
    fn run_pod(&mut self, daemon_set: &str, node: usize, is_ready: bool) {
        self.put_pod(
            daemon_set,
            node,
            json!({"phase": "Running", "containerStatuses": [{"ready": is_ready}]}),
        );
    }

    fn put_pod(&mut self, daemon_set: &str, node: usize, status: Value) {
        let mut pod = self.pod_of(daemon_set, node);
        pod["status"] = status;
        self.cluster.apply(Input::Pods(applied(pod)));
    }

    fn pod_of(&self, daemon_set: &str, node: usize) -> Value {
        let mut pod = self.template(daemon_set);
        let name = format!("{daemon_set}-{node}");
        (pod["metadata"]["name"], pod["metadata"]["uid"]) = (json!(name), json!(name));
        pod["metadata"]["namespace"] = "gpu-operator".into();
        let uid = &self.daemon_set(daemon_set).metadata.uid;
        pod["metadata"]["ownerReferences"] = json!([{"kind": "DaemonSet", "uid": uid, "controller": true}]);
        pod["spec"]["nodeName"] = json!(self.node(node).name);
        pod
    }

    fn replaced_on(&mut self) -> Vec<String> {
        let node = |write| if let Write::DeletePod { pod, .. } = write { Some(pod.node) } else { None };
        self.writes().into_iter().filter_map(node).collect()
    }
}

fn conditions(generation: Option<i64>) -> Value {
    let ready = json!({
        "type": "Ready", "status": "True", "reason": "Reconciled", "message": "",
        "lastTransitionTime": "2025-01-01T00:00:00Z", "observedGeneration": generation,
    });
    json!({"state": "ready", "conditions": [ready]})
}

#[test]
fn a_resource_of_the_first_release_gets_nothing_until_its_owner_asks() {
    let spec = json!({"migManager": {"config": {"default": "all-disabled"}}});
    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), spec.clone(), conditions(Some(1)));
    for _ in ["with the release's status", "with its own"] {
        assert_eq!(world.settle(), [""; 0]);
        assert!(
            world.status.not_acted_on[0]
                .contains("kubectl annotate --overwrite clusterpolicies.nvidia.com/policy")
        );
        world.set_policy(json!({}), spec.clone(), json!(world.status));
    }
    let labels = &world.node(0).labels;
    assert!(labels.is_true(keys::deploy::DEVICE_PLUGIN) && !labels.contains(keys::MIG_CONFIG), "{labels:?}");

    world.set_policy(json!({keys::DEPLOY_COMPONENTS: "true"}), spec, json!(world.status));
    assert!(world.settle().contains(&TOOLKIT.into()));
}

#[test]
fn a_resource_of_nvidias_operator_is_managed_and_stays_so() {
    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), json!({}), conditions(None));
    world.settle();
    world.set_policy(json!({}), json!({}), json!(world.status));
    world.settle();
    assert_eq!(world.status.components[1].name, "toolkit");
}

#[test]
fn an_unreadable_field_of_a_component_stops_only_that_one() {
    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), json!({"devicePlugin": {"env": "none"}}), Value::Null);
    let names = world.settle();
    assert!(names.contains(&TOOLKIT.into()) && !names.contains(&PLUGIN.into()), "{names:?}");
    let error = &world.status.conditions[1].message;
    assert!(error.starts_with("Failed to reconcile state-device-plugin: spec.devicePlugin.env"), "{error}");
}

#[test]
fn a_runtime_keeps_its_daemon_set_when_another_becomes_the_most_common() {
    let mut world = World::new(&["cri-o://1.34.0"]);
    world.set_policy(json!({}), json!({}), Value::Null);
    world.settle();
    let before = world.template(TOOLKIT);
    for runtime in ["containerd://2.1.0", "containerd://2.1.0", "other://1"] {
        world.add_node(runtime);
    }
    assert!(world.settle().contains(&format!("{TOOLKIT}-containerd")));
    assert_eq!(world.template(TOOLKIT), before);
    assert!(world.status.blockers.iter().any(|it| it.node == "gpu-3" && it.reason == "UnknownRuntime"));
}

/// Ten nodes with a ready toolkit, whose settings have since changed.
fn outdated(daemonsets: Value) -> World {
    let mut world = World::new(&["containerd://2.1.0"; 10]);
    world.set_policy(json!({}), json!({}), Value::Null);
    world.settle();
    (0..10).for_each(|node| world.run_pod(TOOLKIT, node, true));
    (0..10).for_each(|node| world.run_pod(PLUGIN, node, true));
    world.set_policy(json!({}), json!({"toolkit": {"version": "2"}, "daemonsets": daemonsets}), Value::Null);
    world.settle();
    world
}

#[test]
fn pods_are_replaced_within_the_budget_and_one_that_does_not_come_up_counts() {
    let mut world = outdated(json!({"rollingUpdate": {"maxUnavailable": "15%"}}));
    assert_eq!(world.replaced_on(), ["gpu-0", "gpu-1"]);
    world.run_pod(TOOLKIT, 0, false);
    world.run_pod(TOOLKIT, 1, true);
    assert_eq!(world.replaced_on(), ["gpu-2"]);
    world.run_pod(TOOLKIT, 2, false);
    assert_eq!(world.replaced_on(), [""; 0]);
}

#[test]
fn under_on_delete_no_pod_is_replaced_and_status_lists_them() {
    let mut world = outdated(json!({"updateStrategy": "OnDelete"}));
    assert_eq!(world.replaced_on(), [""; 0]);
    assert!(world.status.blockers.iter().any(|it| it.node == "gpu-3" && it.reason == "ComponentOutdated"));
}

#[test]
fn a_refused_deletion_is_the_components_trouble_and_not_its_nodes() {
    let mut world = outdated(json!({}));
    let deletion = world.writes().into_iter().find(|write| matches!(write, Write::DeletePod { .. })).unwrap();
    assert!(deletion.node().is_none() && matches!(deletion.target(), Target::Pod(_)));
    world.feedback.objects.insert(deletion.target(), Failure::new("denied by a webhook".into(), true));
    world.settle();
    assert!(world.status.components[1].message.starts_with("denied by a webhook"), "{:?}", world.status);
}

#[test]
fn only_a_plugin_for_nvidias_gpus_keeps_ours_away() {
    for (name, image, is_rival) in [
        ("plugin", "nvcr.io/nvidia/k8s-device-plugin:v0.17.0", true),
        ("nvidia-gpu-device-plugin-large-cos", "gke.example/plugin:1", true),
        ("amdgpu-device-plugin", "rocm/k8s-device-plugin:1", false),
        ("nvidia-device-plugin-node-feature-discovery-worker", "example/nfd:1", false),
        ("nvidia-device-plugin-mps-control-daemon", "nvcr.io/nvidia/k8s-device-plugin:v0.17.0", false),
    ] {
        let mut world = World::new(&["containerd://2.1.0"]);
        let template = json!({"spec": {"containers": [{"image": image}]}});
        let theirs =
            json!({"metadata": {"name": name, "namespace": "kube-system"}, "spec": {"template": template}});
        world.cluster.apply(Input::Outlines(applied(theirs)));
        world.set_policy(json!({}), json!({}), Value::Null);
        assert_eq!(world.settle().contains(&PLUGIN.into()), !is_rival, "{name}");
    }
}

#[test]
fn nvidias_finalizer_is_removed_once_the_daemon_sets_of_a_deleted_gpu_cluster_are_gone() {
    let mut world = World::new(&[]);
    let metadata = json!({
        "name": "gpu-cluster", "uid": "cluster", "finalizers": [keys::REFERENCE_FINALIZER, "example.com/other"],
        "deletionTimestamp": "2025-01-01T00:00:00Z",
    });
    world.cluster.apply(Input::GpuClusters(applied(json!({"metadata": metadata}))));
    let owners = json!([{"apiVersion": "nvidia.com/v1alpha1", "kind": "GPUCluster", "name": "gpu-cluster", "uid": "cluster"}]);
    for name in ["nvidia-dra-driver-kubelet-plugin", "nvidia-dra-validator"] {
        world
            .cluster
            .apply(Input::Sets(applied(json!({"metadata": {"name": name, "ownerReferences": owners}}))));
    }
    for name in ["nvidia-dra-validator", "nvidia-dra-driver-kubelet-plugin"] {
        let targets: Vec<_> = world
            .writes()
            .iter()
            .map(Write::target)
            .filter(|it| !matches!(it, Target::Resource(_)))
            .collect();
        assert_eq!(targets, [Target::DaemonSet(name.into())]);
        world
            .cluster
            .apply(Input::Sets(Update::Deleted(from_value(json!({"metadata": {"name": name}})).unwrap())));
    }
    let writes = world.writes();
    assert!(
        matches!(&writes[..], [Write::SetFinalizers { finalizers, .. }] if finalizers == &["example.com/other"])
    );
}

#[test]
fn a_new_pod_holds_the_rest_until_it_has_stayed_ready() {
    for (ready_since, restarts, holds) in
        [("23:59:58", 0, true), ("23:59:50", 0, false), ("23:59:50", 1, true), ("23:58:00", 1, false)]
    {
        let mut world = outdated(json!({}));
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": format!("2025-12-31T{ready_since}Z")});
        let container = json!({"ready": true, "restartCount": restarts});
        world.put_pod(
            TOOLKIT,
            0,
            json!({"phase": "Running", "conditions": [ready], "containerStatuses": [container]}),
        );
        assert_eq!(world.replaced_on().is_empty(), holds, "{ready_since} {restarts}");
    }
}

/// Three nodes on which all that is on works.
fn working() -> World {
    let mut world = World::new(&["containerd://2.1.0"; 3]);
    (0..3).for_each(|node| world.offer_gpus(node, 8));
    world.set_policy(json!({}), json!({}), Value::Null);
    for daemon_set in [TOOLKIT, PLUGIN, VALIDATOR] {
        world.settle();
        (0..3).for_each(|node| world.run_pod(daemon_set, node, true));
    }
    world
}

#[test]
fn a_plugin_that_runs_and_offers_no_gpu_holds_the_rest() {
    let mut world = working();
    world.set_policy(json!({}), json!({"devicePlugin": {"version": "2"}}), Value::Null);
    world.settle();
    world.run_pod(PLUGIN, 0, true);
    assert_eq!(world.replaced_on(), ["gpu-1"]);
    world.offer_gpus(0, 0);
    assert_eq!(world.replaced_on(), [""; 0]);
    world.settle();
    assert!(world.status.blockers[0].message.ends_with("offers no GPU"), "{:?}", world.status.blockers);
}

#[test]
fn our_plugin_stays_beside_a_later_rival_also_between_two_pods() {
    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), json!({"toolkit": {"enabled": false}}), Value::Null);
    world.settle();
    world
        .cluster
        .apply(Input::Outlines(applied(json!({"metadata": {"name": PLUGIN, "namespace": "kube-system"}}))));
    world.settle();
    assert!(world.node(0).labels.is_true(keys::deploy::DEVICE_PLUGIN));
    assert!(world.status.not_acted_on.concat().contains("ours runs too where DaemonSet kube-system/"));
}

#[test]
fn no_deploy_label_brings_our_plugin_to_a_rivals_node() {
    let theirs = json!({"metadata": {"name": PLUGIN, "namespace": "kube-system"}});
    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), json!({"toolkit": {"enabled": false}}), Value::Null);
    world.settle();
    world.cluster.apply(Input::Outlines(applied(theirs.clone())));
    world.add_node("containerd://2.1.0");
    world.settle();
    let ours = Scheduling::from(&from_value::<PodSpec>(world.template(PLUGIN)["spec"].take()).unwrap());
    let selected =
        |world: &World| [0, 1].map(|node| world.node(node)).map(|it| ours.selects(&it.name, &it.labels));

    // What the MIG manager writes, also while the plugin's spec is faulty.
    for (value, plugin) in
        [("paused-for-mig-change", json!({})), ("true", json!({})), ("true", json!({"env": "none"}))]
    {
        world.set_policy(
            json!({}),
            json!({"toolkit": {"enabled": false}, "devicePlugin": plugin}),
            Value::Null,
        );
        world.label(1, keys::deploy::DEVICE_PLUGIN, value);
        world.settle();
        assert_eq!(selected(&world), [true, false], "{value}");
        assert_eq!(
            world.node(1).labels.get(keys::deploy::DEVICE_PLUGIN),
            Some(value),
            "it fights the manager"
        );
    }
    world.cluster.apply(Input::Outlines(Update::Deleted(from_value(theirs).unwrap())));
    world.settle();
    assert_eq!(selected(&world), [true, true]);
}

#[test]
fn the_mig_manager_gets_fallback_layouts_unless_someone_else_has_made_them() {
    const LAYOUTS: &str = "default-mig-parted-config";
    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), json!({"migManager": {"image": "registry.example/mig:1"}}), Value::Null);
    let writes_them = |world: &mut World| {
        world.writes().iter().any(|write| matches!(write, Write::ApplyCompanion(it) if it.name == LAYOUTS))
    };
    assert!(writes_them(&mut world));
    world.cluster.apply(Input::ConfigMaps(applied(json!({"metadata": {"name": LAYOUTS}}))));
    assert!(!writes_them(&mut world));
}

#[test]
fn a_validator_that_fails_before_the_plugin_can_start_is_named_and_replaced() {
    let mut world = working();
    world.run_pod(PLUGIN, 0, false);
    let crash = json!({"name": "driver-validation", "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
    world.put_pod(VALIDATOR, 0, json!({"phase": "Pending", "initContainerStatuses": [crash]}));
    world.set_policy(
        json!({}),
        json!({"validator": {"driver": {"env": [{"name": "MENDED", "value": "true"}]}}}),
        Value::Null,
    );
    world.settle();
    assert_eq!(world.replaced_on(), ["gpu-0"]);
    assert!(
        world.status.blockers.iter().any(|it| it.message.contains("driver-validation: CrashLoopBackOff"))
    );
}

#[test]
fn a_pod_that_nvidias_unfinished_rollout_has_not_reached_is_outdated() {
    let ours = working();
    for (updated, replaced) in [(3, &[][..]), (2, &["gpu-0"][..])] {
        let mut theirs = json!(ours.daemon_set(TOOLKIT));
        handover::with_nvidias_defaults(&mut theirs);
        theirs["metadata"]["annotations"] = json!({"deprecated.daemonset.template.generation": "2"});
        theirs["spec"]["template"]["metadata"]["annotations"] = json!({});
        theirs["status"] =
            json!({"observedGeneration": 1, "currentNumberScheduled": 3, "updatedNumberScheduled": updated});
        let mut world = World::new(&["containerd://2.1.0"; 3]);
        world.cluster.apply(Input::Sets(applied(theirs)));
        for (node, generation) in ["1", "2", "2"].into_iter().enumerate() {
            let mut pod = world.pod_of(TOOLKIT, node);
            pod["metadata"]["labels"]["pod-template-generation"] = generation.into();
            pod["status"] = json!({"phase": "Running", "containerStatuses": [{"ready": true}]});
            world.cluster.apply(Input::Pods(applied(pod)));
        }
        world.set_policy(json!({}), json!({}), Value::Null);
        world.settle();
        (0..3).for_each(|node| world.run_pod(PLUGIN, node, true));
        assert_eq!(world.replaced_on(), replaced);
    }
}
