//! Which pods use the driver.

use gpu_driver_model::{Claims, DriverUsers, Pod};
use serde_json::{Value, from_value, json};

fn users(pod_deletion: Value) -> DriverUsers {
    DriverUsers::new(&from_value(pod_deletion).unwrap()).unwrap()
}

fn asking_for(resource: &str, amount: &str) -> Value {
    json!({"spec": {"containers": [{"resources": {"limits": {resource: amount}}}]}})
}

#[test]
fn every_way_to_get_a_gpu_makes_a_gpu_pod() {
    let claim = |driver: &str| {
        let allocation = json!({"devices": {"results": [{"driver": driver}]}});
        from_value(json!({"metadata": {"name": driver}, "status": {"allocation": allocation}})).unwrap()
    };
    let claims = Claims::from_iter(["gpu.nvidia.com", "compute-domain.nvidia.com", "nic.io"].map(claim));
    let annotated = |key: &str, value: &str| json!({"metadata": {"annotations": {key: value}}});
    let backed_by =
        |name: &str| json!({"status": {"extendedResourceClaimStatus": {"resourceClaimName": name}}});
    let by_runtime = |class: &str, owner: &str, devices: Option<&str>| {
        let env = Vec::from_iter(devices.map(|it| json!({"name": "NVIDIA_VISIBLE_DEVICES", "value": it})));
        json!({
            "metadata": {"ownerReferences": [{"kind": owner, "controller": true}]},
            "spec": {"runtimeClassName": class, "containers": [{"env": env}]},
        })
    };
    let named = users(json!({"resources": ["a.io/vgpu", "b.io/slice-*"]}));
    for (json, expected) in [
        (asking_for("volcano.sh/vgpu-number", "1"), true),
        (asking_for("volcano.sh/gpu-memory", "1024"), true),
        (asking_for("volcano.sh/vgpu-number", "0"), false),
        (asking_for("deviceclass.resource.kubernetes.io/gpu.nvidia.com", "1"), true),
        (asking_for("deviceclass.resource.kubernetes.io/nic.io", "1"), false),
        (asking_for("a.io/vgpu", "1"), true),
        (asking_for("a.io/vgpu", "0"), false),
        (asking_for("a.io/vgpus", "1"), false),
        (asking_for("b.io/slice-2g", "1"), true),
        (annotated("gpu-fraction", "0.5"), true),
        (annotated("gpu-memory", "2000"), true),
        (annotated("gpu-fraction", "0"), false),
        (annotated("nvidia.com/container.main.gpu-memory.request", "2Gi"), true),
        (by_runtime("nvidia", "ReplicaSet", Some("all")), true),
        (by_runtime("gpu", "ReplicaSet", Some("all")), true),
        (by_runtime("gvisor", "ReplicaSet", None), false),
        (by_runtime("nvidia-cdi", "ReplicaSet", None), true),
        (by_runtime("nvidia", "ReplicaSet", Some("void")), false),
        (by_runtime("nvidia", "DaemonSet", Some("all")), false),
        (by_runtime("", "ReplicaSet", Some("all")), false),
        (backed_by("gpu.nvidia.com"), true),
        (backed_by("nic.io"), false),
        (json!({"spec": {"resourceClaims": [{"resourceClaimName": "compute-domain.nvidia.com"}]}}), true),
    ] {
        assert_eq!(named.is_gpu_pod(&from_value(json.clone()).unwrap(), &claims), expected, "{json}");
    }
}

#[test]
fn a_daemon_sets_pod_holds_nothing_until_it_is_bound() {
    let terms = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["gpu-1"]}]}]);
    for (node_name, holds) in [("", false), ("gpu-1", true)] {
        let pod: Pod = from_value(json!({
            "metadata": {"ownerReferences": [{"kind": "DaemonSet", "controller": true}]},
            "spec": {
                "nodeName": node_name,
                "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}},
                "resourceClaims": [{"resourceClaimName": "unallocated"}],
            },
        }))
        .unwrap();
        assert_eq!(pod.node, "gpu-1");
        assert_eq!(pod.uses_gpu(&Claims::default()), holds);
        assert_eq!(pod.may_hold_gpu_claim(&Claims::default()), holds);
    }
}

#[test]
fn a_daemon_set_is_told_by_the_name_of_its_pod() {
    let long = "a".repeat(70);
    let named = users(json!({"daemonSets": ["sys/plugin", format!("sys/{long}")]}));
    for (namespace, name, owner, expected) in [
        ("sys", "plugin-x7k2p", "DaemonSet", true),
        ("sys", &format!("{}x7k2p", &long[..58]), "DaemonSet", true),
        ("sys", "plugin-mps-x7k2p", "DaemonSet", false),
        ("ml", "plugin-x7k2p", "DaemonSet", false),
        ("sys", "plugin-x7k2p", "Job", false),
        ("sys", "p", "DaemonSet", false),
    ] {
        let owners = json!([{"kind": owner, "controller": true}]);
        let pod = json!({"metadata": {"namespace": namespace, "name": name, "ownerReferences": owners}});
        assert_eq!(named.restarts(&from_value(pod).unwrap()), expected, "{namespace}/{name} {owner}");
    }
}

#[test]
fn the_node_annotation_has_a_fixed_format() {
    let stored = r#"{"podSelector":"app=a","resources":["a.io/*"],"daemonSets":["sys/plugin"]}"#;
    let named = DriverUsers::from_annotation(stored).unwrap();
    assert_eq!(named.to_annotation().as_deref(), Some(stored));
    assert_eq!(users(json!({"force": true, "podSelector": "", "resources": []})).to_annotation(), None);
}
