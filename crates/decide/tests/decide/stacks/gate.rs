//! What holds the restart of a component.

use gpu_driver_decide::{Ledger, Uptime};

use super::*;

const MPS: &str = "nvidia-device-plugin-mps-control-daemon";

pub(super) fn job() -> Value {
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
    let mistyped = json!({"windows": [{"start": "12:00", "end": "13:00", "timeZone": "Europe/Berln"}]});
    for (policy, is_held) in
        [(json!({}), false), (json!({"paused": true}), true), (later, true), (mistyped, true)]
    {
        let (mut world, mut spec) = (World::with_mps(&sharing()), sharing());
        spec["toolkit"]["env"] = json!([{"name": "A", "value": "b"}]);
        spec["driver"]["upgradePolicy"] = policy.clone();
        world.set_policy(json!({}), spec, Value::Null);
        assert_eq!(world.deleted().is_empty(), is_held, "{policy}");
    }
}

#[test]
fn the_mps_daemon_keeps_its_clients_while_only_its_sidecar_is_down() {
    for (down, restarts) in [(1, false), (0, true)] {
        let (mut world, mut spec) = (World::with_mps(&sharing()), sharing());
        let containers = world.template(MPS)["spec"]["containers"].clone();
        let status = |at: usize| json!({"name": containers[at]["name"], "ready": at != down});
        world.put_pod(MPS, 0, json!({"phase": "Running", "containerStatuses": [status(0), status(1)]}));
        spec["devicePlugin"]["image"] = "registry.example/it:2".into();
        world.set_policy(json!({}), spec, Value::Null);
        assert_eq!(world.deleted().contains(&format!("{MPS}-0")), restarts);
    }
}

#[test]
fn a_deletion_counts_from_the_moment_that_it_is_sent() {
    let mut world = World::new(&["containerd://2.1.0"; 2]);
    let skips_dry_run = json!({keys::SKIP_DRY_RUN: "true"});
    world.set_policy(skips_dry_run.clone(), json!({}), Value::Null);
    for daemon_set in [TOOLKIT, PLUGIN] {
        world.settle();
        (0..2).for_each(|node| world.run_pod(daemon_set, node, true));
    }
    let set_ready = |world: &mut World, is_ready: bool| {
        world.cluster.edit_node("gpu-0", |node| node.not_ready = !is_ready);
    };
    set_ready(&mut world, false);
    let edited = json!({"env": [{"name": "A", "value": "b"}]});
    world.set_policy(skips_dry_run, json!({"toolkit": edited, "devicePlugin": edited}), Value::Null);
    assert_eq!(world.deleted(), [format!("{TOOLKIT}-1")]);
    let (mut ledger, now) = (Ledger::default(), Uptime::default());
    ledger.admit(world.decide(), now);

    // The node that sorts first becomes free to go, before the watch has shown the deletion on the other.
    set_ready(&mut world, true);
    world.feedback = ledger.feedback(now);
    assert_eq!(world.deleted(), [format!("{TOOLKIT}-1"), format!("{PLUGIN}-0")]);
}

#[test]
fn a_component_that_comes_up_nowhere_stalls_its_resource() {
    let (recently, long_ago) = ("2025-12-31T23:55:00Z", "2025-12-31T23:45:00Z");
    let waiting = |reason: &str| json!({"name": "toolkit", "state": {"waiting": {"reason": reason}}});
    let mut after_reboot = waiting("PodInitializing");
    after_reboot["lastState"] = json!({"terminated": {"exitCode": 255}});
    for (created, container, is_stalled) in [
        (recently, waiting("CrashLoopBackOff"), false),
        (long_ago, waiting("CrashLoopBackOff"), true),
        (long_ago, waiting("PodInitializing"), true),
        (long_ago, after_reboot, false),
    ] {
        let mut world = World::new(&["containerd://2.1.0"]);
        let off = json!({"enabled": false});
        let spec = json!({"gfd": off, "dcgm": off, "dcgmExporter": off, "migManager": off});
        world.set_policy(json!({}), spec, Value::Null);
        world.settle();
        let mut pod = world.pod_of(TOOLKIT, 0);
        pod["metadata"]["creationTimestamp"] = created.into();
        pod["status"] = json!({"phase": "Running", "containerStatuses": [container]});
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
fn an_edit_of_a_mig_layout_is_work_only_for_the_nodes_that_would_miss_it() {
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
        world
            .cluster
            .edit_node("gpu-0", |it| it.annotations = it.annotations.with(keys::MIG_GRANTED, layout));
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
        // A manager that restarts applies the layout, so one that is known to differ takes a slot.
        let needs_slot = !world.cluster.explain(jiff::Timestamp::UNIX_EPOCH)[0].tasks.is_empty();
        let deleted = world.deleted();
        let case = format!("{layout:?} {state} {is_annotated} {edited}");
        assert_eq!(deleted.len() + usize::from(needs_slot), usize::from(restarts), "{case}");
        assert!(needs_slot || edited != file(2, 1, "") || state != "success", "{case}");
    }
}
