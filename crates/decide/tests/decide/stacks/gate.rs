//! What holds the restart of a component.

use super::*;

const MPS: &str = "nvidia-device-plugin-mps-control-daemon";

fn job() -> Value {
    let container = json!({"resources": {"limits": {"nvidia.com/gpu": "1"}}});
    json!({
        "metadata": {"namespace": "team", "name": "job", "uid": "job"},
        "spec": {"nodeName": "gpu-0", "containers": [container]}, "status": {"phase": "Running"},
    })
}

impl World {
    fn deleted(&mut self) -> Vec<String> {
        self.settle();
        let name = |write| if let Write::DeletePod { pod, .. } = write { Some(pod.name) } else { None };
        self.writes().into_iter().filter_map(name).collect()
    }

    fn set_profiles(&mut self, own: &str, other: &str) {
        let config_map = json!({"metadata": {"name": "profiles"}, "data": {"own": own, "other": other}});
        self.cluster.apply(Input::ConfigMaps(applied(config_map)));
    }

    /// One node that shares its GPUs by MPS, with a job.
    fn with_mps(spec: &Value) -> Self {
        let mut world = Self::new(&["containerd://2.1.0"]);
        world.label(0, "nvidia.com/mps.capable", "true");
        world.label(0, "nvidia.com/device-plugin.config", "own");
        world.set_profiles("a", "b");
        world.set_policy(json!({}), spec.clone(), Value::Null);
        world.settle();
        world.run_pod(TOOLKIT, 0, true);
        world.settle();
        [PLUGIN, MPS].into_iter().for_each(|daemon_set| world.run_pod(daemon_set, 0, true));
        world.cluster.apply(Input::Pods(applied(job())));
        assert_eq!(world.deleted(), [""; 0]);
        world
    }
}

fn sharing() -> Value {
    json!({"devicePlugin": {"config": {"name": "profiles", "default": "other"}}, "gfd": {"enabled": false}})
}

#[test]
fn an_edit_of_a_profile_restarts_only_its_own_nodes_once_they_are_idle() {
    let mut world = World::with_mps(&sharing());
    world.set_profiles("a", "edited");
    assert_eq!(world.deleted(), [""; 0]);
    assert!(world.status.components.iter().all(|it| it.name != "mps" || it.updated == 1));

    world.set_profiles("edited", "edited");
    assert_eq!(world.deleted(), [""; 0]);
    assert!(json!(world.status).to_string().contains("stays until the node has no GPU pod"));
    assert!(world.cluster.apply(Input::Pods(Update::Deleted(from_value(job()).unwrap()))));
    assert_eq!(world.deleted(), [format!("{PLUGIN}-0")]);
    world.run_pod(PLUGIN, 0, true);
    assert_eq!(world.deleted(), [format!("{MPS}-0")]);
}

#[test]
fn a_new_image_restarts_the_plugin_beside_a_job_and_not_the_mps_daemon() {
    let (mut world, mut spec) = (World::with_mps(&sharing()), sharing());
    spec["devicePlugin"]["image"] = "registry.example/it:2".into();
    world.set_policy(json!({}), spec, Value::Null);
    assert_eq!(world.deleted(), [format!("{PLUGIN}-0")]);
    world.run_pod(PLUGIN, 0, true);
    assert_eq!(world.deleted(), [""; 0]);
    world.cluster.apply(Input::Pods(Update::Deleted(from_value(job()).unwrap())));
    assert_eq!(world.deleted(), [format!("{MPS}-0")]);
}

#[test]
fn the_policys_pause_and_windows_hold_a_node_that_has_a_driver_of_its_own() {
    let later = json!({"windows": [{"start": "12:00", "end": "13:00"}]});
    for (policy, is_held) in [(json!({}), false), (json!({"paused": true}), true), (later, true)] {
        let (mut world, mut spec) = (World::with_mps(&sharing()), sharing());
        spec["toolkit"]["env"] = json!([{"name": "A", "value": "b"}]);
        spec["driver"]["upgradePolicy"] = policy.clone();
        world.set_policy(json!({}), spec, Value::Null);
        assert_eq!(world.deleted().is_empty(), is_held, "{policy}");
    }
}

#[test]
fn a_gpu_cluster_without_a_dra_plugin_takes_nothing_away() {
    let mut world = World::with_mps(&sharing());
    world.cluster.apply(Input::Pods(Update::Deleted(from_value(job()).unwrap())));
    for (is_enabled, keeps_plugin) in [(false, true), (true, false)] {
        let cluster =
            json!({"metadata": {"name": "gpu-cluster"}, "spec": {"draDriver": {"enabled": is_enabled}}});
        world.cluster.apply(Input::GpuClusters(applied(cluster)));
        world.settle();
        assert_eq!(world.node(0).labels.is_true(keys::deploy::DEVICE_PLUGIN), keeps_plugin);
    }
}

#[test]
fn a_component_that_comes_up_nowhere_stalls_its_resource() {
    for (created, is_stalled) in [("2025-12-31T23:55:00Z", false), ("2025-12-31T23:45:00Z", true)] {
        let mut world = World::new(&["containerd://2.1.0"]);
        let off = json!({"enabled": false});
        let spec = json!({"gfd": off, "dcgm": off, "dcgmExporter": off, "migManager": off});
        world.set_policy(json!({}), spec, Value::Null);
        world.settle();
        let mut pod = world.pod_of(TOOLKIT, 0);
        pod["metadata"]["creationTimestamp"] = created.into();
        let crashing = json!({"name": "toolkit", "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
        pod["status"] = json!({"phase": "Running", "containerStatuses": [crashing]});
        world.cluster.apply(Input::Pods(applied(pod)));
        world.settle();
        let stalled = world.status.conditions.iter().find(|it| it.type_ == "Stalled");
        assert_eq!(stalled.map(|it| &*it.reason), is_stalled.then_some("ComponentNotReady"));
    }
}

#[test]
fn the_toolkit_waits_for_a_plugin_that_starts_and_not_for_one_that_never_will() {
    for (created, waits) in [("2025-12-31T23:59:00Z", true), ("2025-12-31T23:50:00Z", false)] {
        let (mut world, mut spec) = (World::with_mps(&sharing()), sharing());
        let mut plugin = world.pod_of(PLUGIN, 0);
        plugin["metadata"]["creationTimestamp"] = created.into();
        world.cluster.apply(Input::Pods(applied(plugin)));
        spec["toolkit"]["env"] = json!([{"name": "A", "value": "b"}]);
        world.set_policy(json!({}), spec, Value::Null);
        assert_eq!(world.deleted().is_empty(), waits);
    }
}

#[test]
fn dra_does_not_come_to_the_jobs_of_a_plugin_that_has_gone() {
    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), json!({"toolkit": {"enabled": false}}), Value::Null);
    world.settle();
    world.cluster.apply(Input::Pods(applied(job())));
    world.cluster.apply(Input::GpuClusters(applied(json!({"metadata": {"name": "gpu-cluster"}}))));
    world.settle();
    assert!(!world.node(0).labels.contains(keys::deploy::DRA_DRIVER));
    world.cluster.apply(Input::Pods(Update::Deleted(from_value(job()).unwrap())));
    world.settle();
    assert!(world.node(0).labels.is_true(keys::deploy::DRA_DRIVER));
}

#[test]
fn an_edit_of_a_mig_layout_restarts_only_the_managers_that_would_miss_it() {
    const MANAGER: &str = "nvidia-mig-manager";
    let file = |own: u8, other: u8, more: &str| {
        let layout =
            |count| format!("\n    - {{devices: all, mig-enabled: true, mig-devices: {{1g.5gb: {count}}}}}");
        format!("version: v1\nmig-configs:\n  own:{}\n  other:{}\n{more}", layout(own), layout(other))
    };
    let added = "  new: [{devices: [0], mig-enabled: false}]";
    for (layout, state, edited, is_annotated, restarts) in [
        (Some("own"), "success", file(1, 2, ""), true, false),
        (Some("own"), "success", file(1, 1, "# a comment"), true, false),
        (Some("own"), "failed", file(1, 1, added), true, false),
        (None, "success", file(2, 2, added), true, false),
        (Some("own"), "success", file(2, 1, ""), true, true),
        (Some("own"), "pending", file(2, 1, ""), true, false),
        (Some("new"), "success", file(1, 1, added), true, false),
        (Some("new"), "failed", file(1, 1, added), true, true),
        (Some("own"), "success", "mig-configs: [".into(), true, true),
        (Some("own"), "success", format!("mig-configs: {}", "[".repeat(10_000)), true, true),
        (Some("own"), "success", file(1, 1, ""), false, false),
        (Some("own"), "success", file(1, 2, ""), false, true),
    ] {
        let mut world = World::new(&["containerd://2.1.0"]);
        layout.iter().for_each(|layout| world.label(0, keys::MIG_CONFIG, layout));
        world.label(0, keys::MIG_CONFIG_STATE, state);
        let set_file = |world: &mut World, file: &str| {
            let config_map = json!({"metadata": {"name": "layouts"}, "data": {"config.yaml": file}});
            world.cluster.apply(Input::ConfigMaps(applied(config_map)));
        };
        set_file(&mut world, &file(1, 1, ""));
        let manager = json!({"image": "registry.example/it:1", "config": {"name": "layouts"}});
        world.set_policy(
            json!({}),
            json!({"toolkit": {"enabled": false}, "migManager": manager}),
            Value::Null,
        );
        world.settle();
        let mut pod = world.pod_of(MANAGER, 0);
        pod["status"] = json!({"phase": "Running", "containerStatuses": [{"ready": true}]});
        if !is_annotated {
            pod["metadata"]["annotations"].as_object_mut().unwrap().remove(keys::PROFILES).unwrap();
        }
        world.cluster.apply(Input::Pods(applied(pod)));

        set_file(&mut world, &edited);
        let expected = Vec::from_iter(restarts.then(|| format!("{MANAGER}-0")));
        assert_eq!(world.deleted(), expected, "{layout:?} {state} {is_annotated} {edited}");
    }
}
