//! Decisions on views that a real cluster shows too briefly to be tested there.
#![cfg(test)]

use gpu_driver_api::keys;
use gpu_driver_decide::{Cluster, Failure, Feedback, Input, Set, Site, Target, Update, Write};
use serde_json::{Value, from_value, json};

fn cluster() -> Cluster {
    let mut cluster = Cluster::new(Site::new("gpu-operator", "registry.example/manager:1"));
    cluster.apply(Input::GpuClusters(Update::Applied(
        from_value(json!({"metadata": {"name": "gpu-cluster"}})).unwrap(),
    )));
    let node = json!({"metadata": {"name": "gpu", "labels": {keys::GPU_PRESENT: "true"}}, "status": {"nodeInfo": {"osImage": "Ubuntu 24.04"}}});
    cluster.apply(Input::Nodes(Update::Applied(from_value(node).unwrap())));
    cluster
}

fn set_version(cluster: &mut Cluster, version: &str) {
    let driver = json!({"metadata": {"name": "default", "uid": "driver"}, "spec": {"version": version}});
    cluster.apply(Input::Drivers(Update::Applied(from_value(driver).unwrap())));
}

fn writes(cluster: &mut Cluster, feedback: &Feedback) -> Vec<Write> {
    cluster.decide("2026-01-01T00:00:00Z".parse().unwrap(), feedback).writes
}

/// The DaemonSet that is due, as the API server would store it.
fn stored(cluster: &mut Cluster, generation: i64) -> Option<Set> {
    let mut set = writes(cluster, &Feedback::default())
        .into_iter()
        .find_map(|write| if let Write::PutDaemonSet(set) = write { Some(set) } else { None })?;
    (set.metadata.uid, set.metadata.generation, set.metadata.resource_version) =
        (Some("set".into()), Some(generation), Some(generation.to_string()));
    Some(Set(set))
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
    cluster.apply(Input::Drivers(Update::Applied(from_value(driver).unwrap())));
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
