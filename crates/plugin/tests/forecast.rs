//! Forecasts that span days or hundreds of nodes, which no test on a control plane can wait for.

#![cfg(test)]

use gpu_driver_api::Reason;
use gpu_driver_decide::{Feedback, Input, Site, Update};
use gpu_driver_plugin::{Effect, Plan, PlanOptions, Snapshot};
use gpu_driver_sim::Sim;
use jiff::SignedDuration;
use serde_json::{Value, from_value, json};

/// A Thursday.
const NOW: &str = "2026-03-26T12:00:00Z";

/// The plan for nodes that each run a driver pod without an owner, which must be replaced.
fn plan(count: usize, policy: Value) -> Plan {
    plan_with(count, policy, Vec::new())
}

/// The same, in a cluster that also has `more`.
fn plan_with(count: usize, policy: Value, more: Vec<Input>) -> Plan {
    let mut snapshot = Snapshot::new(Site::new("gpu-operator", "registry.example/manager:1"));
    for name in (0..count).map(|index| format!("gpu-{index:03}")) {
        let node = json!({
            "metadata": {"name": name, "labels": {"nvidia.com/gpu.present": "true"}},
            "status": {"nodeInfo": {"osImage": "Ubuntu 24.04.1 LTS"}},
        });
        let labels = json!({"app.kubernetes.io/component": "nvidia-driver"});
        let pod = json!({
            "metadata": {"name": name, "uid": name, "namespace": "gpu-operator", "labels": labels},
            "spec": {"nodeName": name, "containers": [{"image": "driver:old"}]},
            "status": {"phase": "Running", "containerStatuses": [{"ready": true}]},
        });
        snapshot.apply(Input::Nodes(Update::Applied(from_value(node).unwrap())));
        snapshot.apply(Input::Pods(Update::Applied(from_value(pod).unwrap())));
    }
    more.into_iter().for_each(|input| snapshot.apply(input));
    let object = |kind, name, spec| json!({"apiVersion": "nvidia.com/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let driver = object("NVIDIADriver", "all", json!({"version": "595.91.07", "upgradePolicy": policy}));
    let mut options = PlanOptions::default();
    options.wave_time = SignedDuration::from_mins(30);
    let objects = [object("GPUCluster", "gpu-cluster", json!({"draDriver": {"enabled": false}})), driver];
    snapshot.forecast(&objects, NOW.parse().unwrap(), options).unwrap()
}

#[test]
fn waves_fill_each_window_across_midnight_and_a_change_of_the_clocks() {
    let windows = json!([{"days": ["Sat"], "start": "23:30", "end": "00:30", "timeZone": "Europe/Berlin"}]);
    let plan = plan(3, json!({"windows": windows, "restartTimeoutSeconds": 60}));
    let waves =
        plan.waves.iter().map(|wave| (wave.starts.to_string(), wave.after.contains(&Reason::OutsideWindow)));
    let expected =
        [("2026-03-28T22:30:00Z", true), ("2026-03-28T23:00:00Z", false), ("2026-04-04T21:30:00Z", true)];
    assert_eq!(waves.collect::<Vec<_>>(), expected.map(|(starts, waited)| (starts.to_owned(), waited)));
    assert!(plan.completes(), "{plan:?}");
}

#[test]
fn a_rollout_that_can_never_start_ends_with_its_real_cause() {
    let plan = plan(1, json!({"maxUnavailable": 0, "windows": [{"start": "01:00", "end": "02:00"}]}));
    assert_eq!(plan.nodes[0].effect, Effect::Blocked);
    assert_eq!(plan.nodes[0].blocked_by.as_ref().unwrap().reason, Reason::TooManyUnavailable);
}

#[test]
fn a_node_that_lacks_a_gpu_already_is_named_and_goes_last() {
    let node = json!({
        "metadata": {"name": "gpu-000", "labels": {"nvidia.com/gpu.present": "true"}},
        "status": {
            "nodeInfo": {"osImage": "Ubuntu 24.04.1 LTS"},
            "capacity": {"nvidia.com/gpu": "8"}, "allocatable": {"nvidia.com/gpu": "7"},
        },
    });
    let driver = json!({"metadata": {"name": "all", "uid": "all"}, "spec": {"version": "580.65.06"}});
    let cluster = json!({"metadata": {"name": "gpu-cluster"}, "spec": {"draDriver": {"enabled": false}}});
    let more = vec![
        Input::Nodes(Update::Applied(from_value(node).unwrap())),
        Input::Drivers(Update::Applied(from_value(driver).unwrap())),
        Input::GpuClusters(Update::Applied(from_value(cluster).unwrap())),
    ];
    let plan = plan_with(2, json!({}), more);
    assert_eq!(plan.waves.iter().map(|wave| &*wave.nodes[0]).collect::<Vec<_>>(), ["gpu-001", "gpu-000"]);
    assert_eq!(plan.nodes[0].already_unhealthy.as_deref(), Some("it offers 7 of its 8 GPUs"));
}

#[test]
fn a_large_fleet_goes_in_waves_of_its_budget_after_the_canaries() {
    let canary = json!({"nodes": "1%", "soakSeconds": 86_400, "manual": true});
    let plan = plan(300, json!({"maxParallelUpgrades": 0, "maxUnavailable": "25%", "canary": canary}));
    assert_eq!(plan.waves.iter().map(|wave| wave.nodes.len()).collect::<Vec<_>>(), [3, 75, 75, 75, 72]);
    assert_eq!(plan.waves[1].after, [Reason::WaitingForCanary, Reason::AwaitingPromotion].into());
    assert!(plan.waves[2].after.is_empty() && plan.completes());
}

#[test]
fn a_disruption_budget_blocks_its_node_and_only_a_drain_evicts_around_it() {
    let job = |name: &str| {
        let owners = json!([{"kind": "Job", "controller": true}]);
        let pod = json!({
            "metadata": {"name": name, "uid": name, "namespace": "ml", "labels": {"app": name}, "ownerReferences": owners},
            "spec": {"nodeName": "gpu-000", "containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
            "status": {"phase": "Running", "containerStatuses": [{"ready": true}]},
        });
        Input::Pods(Update::Applied(from_value(pod).unwrap()))
    };
    let budget = json!({"metadata": {"name": "keep", "namespace": "ml"}, "spec": {"selector": {"matchLabels": {"app": "kept"}}}});
    let budget = Input::Budgets(Update::Applied(from_value(budget).unwrap()));
    for (drains, evicts) in [(false, &[][..]), (true, &["ml/other"])] {
        let more = vec![job("kept"), job("other"), budget.clone()];
        let plan = plan_with(1, json!({"drain": {"enable": drains}}), more);
        assert_eq!(plan.nodes[0].evicts, evicts);
        assert_eq!(plan.nodes[0].blocked_by.as_ref().unwrap().reason, Reason::DisruptionBudget);
    }
}

#[test]
fn a_job_is_interrupted_in_each_wave_that_has_one_of_its_nodes() {
    let pods = (0..4).map(|node| {
        let (labels, owners) = (json!({"run": (["a", "b"][node % 2])}), json!([{"kind": "Job", "controller": true}]));
        let name = format!("pod-{node}");
        let pod = json!({
            "metadata": {"name": name, "uid": name, "namespace": "ml", "labels": labels, "ownerReferences": owners},
            "spec": {"nodeName": format!("gpu-{node:03}"), "containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
        });
        Input::Pods(Update::Applied(from_value(pod).unwrap()))
    });
    for (order, times) in [("ByJob", 1), ("Name", 2)] {
        let policy = json!({"order": order, "jobs": {"labels": ["run"]}, "maxParallelUpgrades": 2, "maxUnavailable": 2});
        let plan = plan_with(4, policy, pods.clone().collect());
        let jobs: Vec<_> = plan.jobs.iter().map(|job| (job.name.as_str(), job.interruptions)).collect();
        assert_eq!(jobs, [("ml/a", times), ("ml/b", times)]);
    }
}

#[test]
fn a_change_of_plugin_goes_in_waves_too() {
    let site = |name: &str| if name.ends_with("_IMAGE") { "registry.example/it:1" } else { "" }.into();
    let mut running = Sim::new(Site::from_environment("gpu-operator", site));
    let object = |version, kind: &str, spec| json!({"apiVersion": format!("nvidia.com/{version}"), "kind": kind, "metadata": {"name": kind.to_lowercase()}, "spec": spec});
    let now = NOW.parse().unwrap();
    let driver =
        json!({"version": "595.91.07", "upgradePolicy": {"maxParallelUpgrades": 2, "maxUnavailable": 2}});
    running
        .submit(&object("v1", "ClusterPolicy", json!({"driver": {"useNvidiaDriverCRD": true}})), now)
        .unwrap();
    running.submit(&object("v1alpha1", "NVIDIADriver", driver), now).unwrap();
    for name in (0..5).map(|index| format!("gpu-{index}")) {
        let info = json!({"osImage": "Ubuntu 24.04.1 LTS", "containerRuntimeVersion": "containerd://2.1.0"});
        let metadata = json!({"name": name, "labels": {"nvidia.com/gpu.present": "true"}});
        let node = json!({"metadata": metadata, "status": {"nodeInfo": info}});
        running.apply(Input::Nodes(Update::Applied(from_value(node).unwrap())));
    }
    for _ in 0..20 {
        running
            .decide(now, &Feedback::default())
            .writes
            .into_iter()
            .for_each(|write| _ = running.write(write));
        running.run_daemon_sets();
    }

    let (mut snapshot, objects) =
        (Snapshot::new(Site::from_environment("gpu-operator", site)), running.objects());
    snapshot.apply(Input::DraVersion("v1"));
    snapshot.apply(Input::Nodes(Update::Listed(objects.nodes.values().cloned().collect())));
    let mut pods: Vec<_> = objects.pods().cloned().collect();
    // The forecast numbers its own pods in the same way.
    pods.iter_mut().for_each(|pod| pod.uid.insert_str(0, "running-"));
    snapshot.apply(Input::Pods(Update::Listed(pods)));
    snapshot.apply(Input::Sets(Update::Listed(objects.sets.values().cloned().collect())));
    snapshot.apply(Input::Policies(Update::Listed(objects.policies.values().cloned().collect())));
    snapshot.apply(Input::Drivers(Update::Listed(objects.drivers.values().cloned().collect())));
    let plan = snapshot
        .forecast(&[object("v1alpha1", "GPUCluster", json!({}))], now, PlanOptions::default())
        .unwrap();
    assert_eq!(plan.waves.iter().map(|wave| wave.nodes.len()).collect::<Vec<_>>(), [2, 2, 1], "{plan:?}");
}
