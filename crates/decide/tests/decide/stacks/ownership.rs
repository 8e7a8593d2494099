//! A component's DaemonSet is adopted, and given owners, by the rule for a driver's.

use gpu_driver_render::components::PART_LABEL;

use super::*;

fn controller(api_version: &str, kind: &str, uid: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "name": "policy", "uid": uid, "controller": true})
}

/// The UIDs of the owners that the plugin's DaemonSet is written with. `None` if it is left alone.
fn owners_written(mut metadata: Value) -> Option<String> {
    let mut world = World::new(&["containerd://2.1.0"]);
    world.set_policy(json!({}), json!({"toolkit": {"enabled": false}}), Value::Null);
    world.settle();
    (metadata["name"], metadata["uid"], metadata["generation"]) = (json!(PLUGIN), json!("other"), json!(9));
    let spec = json!({"selector": {"matchLabels": {"app": PLUGIN}}, "template": world.template(PLUGIN)});
    world.cluster.apply(Input::Sets(applied(json!({"metadata": metadata, "spec": spec}))));
    world.writes().into_iter().find_map(|write| match write {
        Write::PutDaemonSet(set) if set.metadata.name.as_deref() == Some(PLUGIN) => {
            Some(Vec::from_iter(set.metadata.owner_references?.into_iter().map(|it| it.uid)).join(" "))
        }
        _ => None,
    })
}

#[test]
fn only_what_was_made_for_a_resource_of_its_kind_is_adopted() {
    let managed = json!({keys::MANAGED.0: keys::MANAGED.1, PART_LABEL: "devicePlugin"});
    let under = |owner| json!({"labels": managed, "ownerReferences": [owner]});
    for (metadata, expected) in [
        (json!({}), None),
        (json!({"labels": managed}), Some("policy")),
        (json!({"annotations": {keys::WRITTEN_BY_NVIDIA: "1"}}), Some("policy")),
        (under(controller("nvidia.com/v1", "ClusterPolicy", "stale")), Some("policy")),
        (under(controller("nvidia.com/v1alpha1", "GPUCluster", "other")), None),
        (under(controller("kyverno.io/v1", "ClusterPolicy", "other")), None),
    ] {
        assert_eq!(owners_written(metadata.clone()).as_deref(), expected, "{metadata}");
    }
}

#[test]
fn other_peoples_owners_stay_and_a_stripped_resource_is_not_put_back() {
    for (kind, name, expected) in
        [("Application", "gpus", "policy second"), ("ClusterRole", "nvidia-driver-anchor-policy", "second")]
    {
        let owner = json!({"apiVersion": "v1", "kind": kind, "name": name, "uid": "second"});
        let metadata = json!({"labels": {keys::MANAGED.0: keys::MANAGED.1, PART_LABEL: "devicePlugin"}, "ownerReferences": [owner]});
        assert_eq!(owners_written(metadata).as_deref(), Some(expected));
    }
}
