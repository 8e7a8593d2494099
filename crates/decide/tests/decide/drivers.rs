//! Decisions on views that a real cluster shows too briefly to be tested there.

mod switched_off;

use gpu_driver_api::{Reason, UpgradeState, keys};
use gpu_driver_decide::{Cluster, Failure, Feedback, Input, Site, Target, Update, WatchedDaemonSet, Write};
use gpu_driver_render::{CompanionKind, PrePull};
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

const NOW: &str = "2026-01-01T00:00:00Z";

fn cluster() -> Cluster {
    let mut cluster = Cluster::new(Site::new("gpu-operator", "registry.example/manager:1"));
    cluster.apply(Input::GpuClusters(applied(json!({"metadata": {"name": "gpu-cluster"}}))));
    let node = json!({"metadata": {"name": "gpu", "labels": {keys::GPU_PRESENT: "true"}}, "status": {"nodeInfo": {"osImage": "Ubuntu 24.04"}}});
    cluster.apply(Input::Nodes(applied(node)));
    cluster
}

fn set_version(cluster: &mut Cluster, version: &str) {
    let driver = json!({"metadata": {"name": "default", "uid": "driver"}, "spec": {"version": version}});
    cluster.apply(Input::Drivers(applied(driver)));
}

fn writes(cluster: &mut Cluster, feedback: &Feedback) -> Vec<Write> {
    cluster.decide(NOW.parse().unwrap(), feedback).writes
}

/// The DaemonSet that is due, as the API server would store it.
fn stored(cluster: &mut Cluster, generation: i64) -> Option<WatchedDaemonSet> {
    let mut set = writes(cluster, &Feedback::default())
        .into_iter()
        .find_map(|write| if let Write::PutDaemonSet(set) = write { Some(set) } else { None })?;
    (set.metadata.uid, set.metadata.generation, set.metadata.resource_version) =
        (Some("set".into()), Some(generation), Some(generation.to_string()));
    Some(WatchedDaemonSet(set))
}

#[test]
fn a_revert_is_written_even_while_the_watch_still_shows_the_old_template() {
    let mut cluster = cluster();
    set_version(&mut cluster, "1");
    let first = stored(&mut cluster, 1).unwrap();
    cluster.apply(Input::Sets(Update::Applied(first.clone())));
    assert_eq!(stored(&mut cluster, 2), None);

    set_version(&mut cluster, "2");
    let second = stored(&mut cluster, 2).unwrap();
    cluster.apply(Input::SetReadBack(second));
    cluster.apply(Input::Sets(Update::Listed(vec![first])));
    set_version(&mut cluster, "1");
    assert!(json!(stored(&mut cluster, 3).unwrap().0).to_string().contains("driver:1-ubuntu24.04"));
}

#[test]
fn a_refused_finalizer_shows_in_status() {
    let mut cluster = cluster();
    set_version(&mut cluster, "1");
    let mut feedback = Feedback::default();
    let finalizers = writes(&mut cluster, &feedback)
        .iter()
        .map(Write::target)
        .find(|target| matches!(target, Target::Finalizers(_)));
    feedback.objects.insert(finalizers.unwrap(), Failure::new("denied by a webhook".into(), true));
    let told = |write: &Write| matches!(write, Write::SetStatus { status, .. } if status.conditions[1].message == "denied by a webhook");
    assert!(writes(&mut cluster, &feedback).iter().any(told));
}

#[test]
fn status_stays_small_when_thousands_of_nodes_are_stuck() {
    let mut cluster = cluster();
    let node = |index| {
        from_value(
            json!({"metadata": {"name": format!("gpu-{index}"), "labels": {keys::GPU_PRESENT: "true"}}}),
        )
        .unwrap()
    };
    cluster.apply(Input::Nodes(Update::Listed((0..5000).map(node).collect())));
    let driver =
        json!({"metadata": {"name": "default", "finalizers": [keys::FINALIZER]}, "spec": {"version": "1"}});
    cluster.apply(Input::Drivers(applied(driver)));
    let status = |write| match write {
        Write::SetStatus { resource, status, .. } if resource.name == "default" => Some(json!(status)),
        _ => None,
    };
    let status: Value = writes(&mut cluster, &Feedback::default()).into_iter().find_map(status).unwrap();
    assert_eq!(
        (&status["nodes"]["desired"], &status["blockers"][19]["reason"]),
        (&json!(5000), &json!("UnknownOS"))
    );
    assert!(status.to_string().len() < 8000);
}

#[test]
fn a_binding_is_written_only_once_its_role_exists() {
    let mut cluster = cluster();
    set_version(&mut cluster, "1");
    let set = stored(&mut cluster, 1).unwrap();
    cluster.apply(Input::Sets(Update::Applied(set)));
    let mut apply_companions = || {
        let mut kinds = Vec::new();
        for write in writes(&mut cluster, &Feedback::default()) {
            if let Write::ApplyCompanion(it) = write {
                cluster.apply(Input::Companions(it.kind, Update::Applied(it.body.into())));
                kinds.push(format!("{:?}", it.kind));
            }
        }
        kinds
    };
    assert_eq!(apply_companions(), ["ServiceAccount", "Role", "ClusterRole", "ConfigMap"]);
    assert_eq!(apply_companions(), ["RoleBinding", "ClusterRoleBinding"]);
}

/// A node that runs version 1, whose DaemonSet has moved on to version 2. Returns that too.
fn outdated(policy: Value) -> (Cluster, WatchedDaemonSet) {
    outdated_in(cluster(), policy)
}

fn outdated_in(mut cluster: Cluster, policy: Value) -> (Cluster, WatchedDaemonSet) {
    let mut roll_out = |generation: i64| {
        let spec = json!({"version": generation.to_string(), "upgradePolicy": policy});
        let metadata = json!({"name": "default", "uid": "driver", "finalizers": [keys::FINALIZER]});
        cluster.apply(Input::Drivers(applied(json!({"metadata": metadata, "spec": spec}))));
        let mut set = stored(&mut cluster, generation).unwrap();
        set.0.status = from_value(json!({"observedGeneration": generation})).unwrap();
        cluster.apply(Input::Sets(Update::Applied(set.clone())));
        set
    };
    let (mut pod, set) = (json!(roll_out(1).0)["spec"]["template"].take(), roll_out(2));
    let mut labels = pod["spec"]["nodeSelector"].clone();
    (labels[keys::GPU_PRESENT], labels[keys::UPGRADE_STATE]) = ("true".into(), "upgrade-done".into());
    let status = json!({"nodeInfo": {"osImage": "Ubuntu 24.04"}});
    cluster.apply(Input::Nodes(applied(
        json!({"metadata": {"name": "gpu", "labels": labels}, "status": status}),
    )));
    pod["metadata"]["namespace"] = "gpu-operator".into();
    pod["metadata"]["ownerReferences"] = json!([{"kind": "DaemonSet", "uid": "set", "controller": true}]);
    pod["spec"]["nodeName"] = "gpu".into();
    pod["status"] = json!({"phase": "Running", "containerStatuses": [{"ready": true}]});
    cluster.apply(Input::Pods(applied(pod)));
    (cluster, set)
}

fn applied<T: DeserializeOwned>(object: Value) -> Update<T> {
    Update::Applied(from_value(object).unwrap())
}

#[test]
fn an_outdated_node_counts_as_queued_before_it_has_the_label() {
    let (mut cluster, _) = outdated(json!({"paused": true}));
    let overview = cluster.decide(NOW.parse().unwrap(), &Feedback::default()).overview;
    let states: Vec<_> = overview.drivers.into_values().flat_map(|driver| driver.states).collect();
    assert_eq!(states, [(UpgradeState::Required, 1)]);
}

#[test]
fn a_pull_that_hangs_fails_after_half_an_hour() {
    let (mut cluster, set) = outdated(json!({"prePull": true}));
    let mut pod = json!(PrePull(&set.0).pod("gpu"));
    (pod["metadata"]["uid"], pod["metadata"]["creationTimestamp"]) = ("pull".into(), NOW.into());
    cluster.apply(Input::Pods(applied(pod)));
    let due = cluster.decide(NOW.parse().unwrap(), &Feedback::default()).wake_at.unwrap();
    assert_eq!(due.to_string(), "2026-01-01T00:30:00Z");
    let reasons = [NOW.parse().unwrap(), due].map(|now| cluster.explain(now).remove(0).wait.unwrap().0);
    assert_eq!(reasons, [Reason::PrePulling, Reason::ImagePullFailed]);
}

#[test]
fn a_node_says_why_its_daemon_set_cannot_be_created() {
    let mut cluster = cluster();
    let metadata = json!({"name": "default", "uid": "driver", "finalizers": [keys::FINALIZER]});
    cluster.apply(Input::Drivers(applied(json!({"metadata": metadata, "spec": {"version": "1"}}))));
    let name = stored(&mut cluster, 1).unwrap().0.metadata.name.unwrap();
    let mut feedback = Feedback::default();
    feedback.objects.insert(Target::DaemonSet(name), Failure::new("over quota".into(), true));
    let blockers = writes(&mut cluster, &feedback).into_iter().flat_map(|write| match write {
        Write::SetStatus { status, .. } => status.blockers,
        _ => Vec::new(),
    });
    assert_eq!(
        blockers.map(|it| (it.node, it.message)).collect::<Vec<_>>(),
        [("gpu".into(), "over quota".into())]
    );
}

#[test]
fn only_a_config_map_or_secret_that_a_driver_reads_calls_for_a_decision() {
    let mut cluster = cluster();
    let spec = json!({"version": "1", "repoConfig": {"name": "mirror"}, "secretEnv": "token"});
    cluster.apply(Input::Drivers(applied(
        json!({"metadata": {"name": "default", "uid": "driver"}, "spec": spec}),
    )));
    let named = |name: &str| applied(json!({"metadata": {"name": name}, "data": {"key": "value"}}));
    let inputs = [
        (Input::ConfigMaps(named("unrelated")), false),
        (Input::ConfigMaps(named("token")), false),
        (Input::Secrets(named("mirror")), false),
        (Input::ConfigMaps(named("mirror")), true),
        (Input::Secrets(named("token")), true),
    ];
    for (input, matters) in inputs {
        assert_eq!(stored(&mut cluster, 1), None);
        assert_eq!(cluster.apply(input), matters);
    }
    assert!(stored(&mut cluster, 1).is_some());
}

#[test]
fn no_node_starts_until_the_driver_to_roll_back_to_is_stored() {
    let policy = json!({"prePull": false});
    let (mut cluster, _) = outdated(policy.clone());
    let starts = |write: &Write| matches!(write, Write::PatchNode { takes_slot: true, .. });
    let first = writes(&mut cluster, &Feedback::default());
    assert!(!first.iter().any(starts));

    let status = first.into_iter().find_map(|write| match write {
        Write::SetStatus { resource, status, .. } if resource.name == "default" => Some(json!(status)),
        _ => None,
    });
    assert!(
        status.as_ref().unwrap()["rollout"]["lastReady"]["image"].as_str().unwrap().ends_with("driver:1")
    );
    let metadata = json!({"name": "default", "uid": "driver", "finalizers": [keys::FINALIZER]});
    let spec = json!({"version": "2", "upgradePolicy": policy});
    cluster.apply(Input::Drivers(applied(json!({"metadata": metadata, "spec": spec, "status": status}))));
    assert!(writes(&mut cluster, &Feedback::default()).iter().any(starts));
}

#[test]
fn a_daemon_set_without_its_owner_is_adopted_only_if_it_was_written_for_that_resource() {
    let reference = |kind: &str, name: &str| json!([{"apiVersion": "nvidia.com/v1alpha1", "kind": kind, "name": name, "uid": "old", "controller": true}]);
    let cases = [
        (reference("NVIDIADriver", "default"), None, true),
        (reference("NVIDIADriver", "another"), None, false),
        (reference("NicClusterPolicy", "default"), None, false),
        (Value::Null, Some(keys::DAEMON_SET_RESOURCE), true),
        (Value::Null, Some(keys::DAEMON_SET_RECORD), true),
        (Value::Null, None, false),
    ];
    for (owners, kept_annotation, is_adopted) in cases {
        let mut cluster = cluster();
        set_version(&mut cluster, "1");
        let mut set = stored(&mut cluster, 1).unwrap();
        set.0.metadata.owner_references = from_value(owners.clone()).unwrap();
        set.0.metadata.annotations.as_mut().unwrap().retain(|key, _| Some(key.as_str()) == kept_annotation);
        set.0.metadata.name = Some("restored".into());
        cluster.apply(Input::Sets(Update::Applied(set)));
        let written = stored(&mut cluster, 2).unwrap().0.metadata;
        assert_eq!(written.name.unwrap() == "restored", is_adopted, "{owners} {kept_annotation:?}");
        assert_eq!(written.owner_references.unwrap()[0].uid, "driver");
    }
}

#[test]
fn only_a_daemon_set_can_keep_our_driver_off_a_node() {
    for (kind, is_kept_off) in [("DaemonSet", true), ("Job", false)] {
        let mut cluster = cluster();
        set_version(&mut cluster, "1");
        assert!(stored(&mut cluster, 1).is_some());
        let metadata = json!({
            "name": "theirs", "namespace": "other", "labels": {"app": "nvidia-driver-daemonset"},
            "ownerReferences": [{"kind": kind, "controller": true}],
        });
        cluster.apply(Input::Pods(applied(json!({"metadata": metadata, "spec": {"nodeName": "gpu"}}))));
        assert_eq!(stored(&mut cluster, 1).is_none(), is_kept_off, "{kind}");
    }
}

fn cluster_policy(name: &str, driver: Value) -> Input {
    let metadata = json!({"name": name, "uid": name, "finalizers": [keys::FINALIZER]});
    Input::Policies(Update::Listed(vec![
        from_value(json!({"metadata": metadata, "spec": {"driver": driver}})).unwrap(),
    ]))
}

/// The node patches that are due, as text.
fn node_patches(cluster: &mut Cluster) -> String {
    let all = writes(cluster, &Feedback::default());
    let patches: Vec<_> = all.iter().filter(|write| matches!(write, Write::PatchNode { .. })).collect();
    format!("{patches:?}")
}

#[test]
fn a_delegated_upgrade_policy_outlasts_its_cluster_policy() {
    let mut cluster = cluster();
    let given = json!({"autoUpgrade": false, "podDeletion": {"resources": ["example.com/vgpu"]}});
    cluster.apply(cluster_policy("site", json!({"useNvidiaDriverCRD": true, "upgradePolicy": given})));
    let (mut cluster, _) = outdated_in(cluster, Value::Null);
    let is_in_force = |cluster: &mut Cluster| {
        let patches = node_patches(cluster);
        patches.contains("example.com/vgpu") && !patches.contains(keys::UPGRADE_ENABLED)
    };
    let is_noted = |cluster: &mut Cluster| {
        format!("{:?}", writes(cluster, &Feedback::default())).contains("no ClusterPolicy delegates any more")
    };
    assert!(is_in_force(&mut cluster) && !is_noted(&mut cluster));

    cluster.apply(Input::Policies(Update::Listed(Vec::new())));
    assert!(is_in_force(&mut cluster) && is_noted(&mut cluster));
    assert_eq!(stored(&mut cluster, 3), None);

    let mut deleting = cluster.clone();
    let metadata = json!({"name": "default", "uid": "driver", "finalizers": [keys::FINALIZER], "deletionTimestamp": NOW});
    deleting.apply(Input::Drivers(applied(json!({"metadata": metadata, "spec": {"version": "2"}}))));
    assert!(is_in_force(&mut deleting));

    cluster.apply(cluster_policy("site", json!({"useNvidiaDriverCRD": true})));
    assert!(!is_in_force(&mut cluster) && !is_noted(&mut cluster));
}

fn others_driver_pod(owners: Value) -> Value {
    let labels = json!({"app": "nvidia-driver-daemonset"});
    let metadata = json!({"name": "theirs", "namespace": "other", "uid": "theirs", "labels": labels, "ownerReferences": owners});
    json!({"metadata": metadata, "spec": {"nodeName": "gpu"}})
}

#[test]
fn another_operators_upgrade_is_left_alone_on_a_node_that_was_never_ours() {
    let pod = || Input::Pods(applied(others_driver_pod(json!([{"kind": "DaemonSet", "controller": true}]))));
    let daemon_set = || {
        let template = json!({"metadata": {"labels": {"app": "nvidia-driver-daemonset"}}, "spec": {}});
        let metadata = json!({"name": "theirs", "namespace": "other"});
        Input::Outlines(applied(json!({"metadata": metadata, "spec": {"template": template}})))
    };
    for state in ["pod-restart-required", "upgrade-done"] {
        for (other, our_record, is_forgotten) in [
            (Some(pod()), None, false),
            (Some(daemon_set()), None, false),
            (Some(pod()), Some(keys::OPERATOR_CORDON), true),
            (None, None, true),
        ] {
            let mut cluster = cluster();
            let labels = json!({keys::GPU_PRESENT: "true", keys::UPGRADE_STATE: state});
            let mut metadata =
                json!({"name": "gpu", "labels": labels, "annotations": {keys::UPGRADE_ENABLED: "true"}});
            if let Some(key) = our_record {
                metadata["annotations"][key] = "false".into();
            }
            cluster
                .apply(Input::Nodes(applied(json!({"metadata": metadata, "spec": {"unschedulable": true}}))));
            if let Some(other) = other {
                cluster.apply(other);
            }
            let patches = node_patches(&mut cluster);
            assert_eq!(patches.contains(keys::UPGRADE_STATE), is_forgotten, "{patches}");
        }
    }
}

#[test]
fn a_node_is_assessed_again_when_a_pod_stops_being_someone_elses_driver() {
    let mut cluster = cluster();
    set_version(&mut cluster, "1");
    cluster
        .apply(Input::Pods(applied(others_driver_pod(json!([{"kind": "DaemonSet", "controller": true}])))));
    assert_eq!(stored(&mut cluster, 1), None);
    cluster.apply(Input::Pods(applied(others_driver_pod(json!([])))));
    cluster.apply(Input::Pods(Update::Deleted(from_value(others_driver_pod(json!([]))).unwrap())));
    assert!(stored(&mut cluster, 1).is_some());
}

#[test]
fn a_vanished_resource_keeps_its_anchor_only_for_unfinished_jobs() {
    for (resource, phase, is_kept) in [
        ("nvidia.com/A10-4Q", "Running", true),
        ("nvidia.com/A10-4Q", "Failed", false),
        ("example.com/vgpu", "Running", true),
        ("example.com/vgpu", "Failed", false),
        ("example.com/nic", "Running", false),
    ] {
        let (mut cluster, _) = outdated(Value::Null);
        let annotations = json!({keys::DRIVER_USERS: r#"{"resources":["example.com/vgpu"]}"#});
        cluster
            .apply(Input::Nodes(applied(json!({"metadata": {"name": "gpu", "annotations": annotations}}))));
        let anchor = json!({"name": "nvidia-driver-anchor-driver", "uid": "anchor", "labels": {keys::ANCHOR: "driver"}});
        cluster.apply(Input::Companions(
            CompanionKind::ClusterRole,
            Update::Applied(json!({"metadata": anchor}).into()),
        ));
        let spec = json!({"nodeName": "gpu", "containers": [{"resources": {"limits": {resource: "1"}}}]});
        cluster.apply(Input::Pods(applied(
            json!({"metadata": {"name": "job", "uid": "job"}, "spec": spec, "status": {"phase": phase}}),
        )));
        cluster.apply(Input::Drivers(Update::Listed(Vec::new())));

        let deletes = |write: &Write| matches!(write, Write::DeleteCompanion(_, _, uid) if uid == "anchor");
        assert_eq!(
            !writes(&mut cluster, &Feedback::default()).iter().any(deletes),
            is_kept,
            "{resource} {phase}"
        );
        assert!(!node_patches(&mut cluster).contains(keys::DRIVER_USERS));
    }
}

#[test]
fn a_cluster_policy_restored_under_another_name_stays_rolled_back() {
    let mut cluster = cluster();
    let policy = |name, version: i64| {
        let rolls_back = json!({"autoUpgrade": true, "onFailure": "Rollback"});
        let image = "registry.example/driver";
        cluster_policy(
            name,
            json!({"image": image, "version": version.to_string(), "upgradePolicy": rolls_back}),
        )
    };
    let mut roll_out = |version| {
        cluster.apply(policy("old", version));
        let set = stored(&mut cluster, version).unwrap();
        cluster.apply(Input::Sets(Update::Applied(set.clone())));
        set
    };
    roll_out(1);
    let mut set = roll_out(2);
    let text = set.0.metadata.annotations.as_mut().unwrap().get_mut(keys::DAEMON_SET_MEMORY).unwrap();
    let mut memory: Value = serde_json::from_str(text).unwrap();
    let [good, bad] = [0, 1].map(|index| memory["templates"][index]["driver"].clone());
    memory["rollout"] = json!({"phase": "RolledBack", "revision": bad["revision"], "lastReady": good});
    *text = memory.to_string();
    set.0.metadata.resource_version = Some("3".into());
    cluster.apply(Input::Sets(Update::Applied(set)));

    cluster.apply(policy("restored", 2));
    let adopted = json!(stored(&mut cluster, 4).unwrap().0);
    assert_eq!(
        adopted["spec"]["template"]["spec"]["containers"][0]["image"],
        "registry.example/driver:1-ubuntu24.04"
    );
}

#[test]
fn uninstalling_leaves_the_cordon_and_labels_of_another_operator() {
    let labels = json!({keys::UPGRADE_STATE: "pod-restart-required", keys::deploy::DRIVER: "true", keys::POOL: keys::NO_POOL});
    let metadata = json!({"labels": labels, "annotations": {keys::UPGRADE_ENABLED: "true"}});
    let node = from_value(json!({"metadata": metadata, "spec": {"unschedulable": true}})).unwrap();
    let template =
        json!({"metadata": {"labels": {keys::APP: keys::POLICY_DRIVER_APP}}, "spec": {"containers": []}});
    let theirs =
        [from_value(json!({"metadata": {"namespace": "theirs"}, "spec": {"template": template}})).unwrap()];
    let only_takes_pool = |namespace| {
        gpu_driver_decide::unlabel_beside(&node, false, &theirs, namespace).changes_only(&[keys::POOL])
    };
    assert_eq!(["ours", "theirs"].map(only_takes_pool), [true, false]);
}
