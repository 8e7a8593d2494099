//! Ownership, pools, deploy labels, readiness and staleness, as tables.
#![cfg(test)]

use gpu_driver_api::keys::{self, deploy, nfd};
use gpu_driver_api::{ClusterPolicy, Workload};
use gpu_driver_model::{Node, NodePatch, Pod, Scheduling};
use gpu_driver_placement::{
    Claimant, Components, Grip, Owners, Pool, Rank, Readiness, Revision, Split, is_stale, readiness,
};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::{Value, from_value, json};

fn node(name: &str, labels: Value) -> Node {
    from_value(json!({"metadata": {"name": name, "labels": labels}})).unwrap()
}

fn claimant(rank: Rank, selector: Value, grip: Grip) -> Claimant {
    let mut claimant =
        Claimant::new(rank, Scheduling::new(Some(&from_value(selector).unwrap()), None).unwrap());
    claimant.grip = grip;
    claimant
}

#[test]
fn the_strongest_driver_owns_a_node_and_a_contested_one_stays() {
    let owners = Owners::new(vec![
        claimant(Rank::Default, json!({}), Grip::Active),
        claimant(Rank::Policy, json!({"policy": "1"}), Grip::Active),
        claimant(Rank::Selector, json!({"a": "1"}), Grip::Active),
        claimant(Rank::Selector, json!({"b": "1", keys::GPU_PRESENT: "true"}), Grip::Active),
        claimant(Rank::Selector, json!({"frozen": "1"}), Grip::Frozen),
        claimant(Rank::Selector, json!({keys::GPU_PRODUCT: "H100"}), Grip::Active),
        claimant(Rank::Selector, json!({}), Grip::Retired),
    ]);
    for (labels, current, owner, contested) in [
        (json!({}), None, Some(0), &[][..]),
        (json!({"policy": "1"}), Some(0), Some(1), &[]),
        (json!({"policy": "1", "b": "1"}), Some(1), Some(3), &[]),
        (json!({"a": "1", "b": "1"}), Some(3), Some(3), &[2, 3]),
        (json!({"a": "1", "b": "1"}), None, None, &[2, 3]),
        (json!({"frozen": "1"}), None, Some(4), &[]),
        (json!({"frozen": "1"}), Some(0), Some(0), &[]),
        (json!({"a": "1"}), Some(4), Some(4), &[]),
        (json!({}), Some(5), Some(5), &[]),
        (json!({keys::GPU_PRODUCT: "A100"}), Some(5), Some(0), &[]),
        (json!({}), Some(6), Some(0), &[]),
    ] {
        let choice = owners.choose(&node("n", labels.clone()), Workload::Container, current);
        assert_eq!((choice.owner, &choice.contested[..]), (owner, contested), "{labels} from {current:?}");
    }
}

#[test]
fn discovery_and_the_kubelet_agree_on_the_os_tag() {
    for (id, version, image, tag) in [
        ("ubuntu", "24.04", "Ubuntu 24.04.1 LTS", "ubuntu24.04"),
        ("debian", "12", "Debian GNU/Linux 12 (bookworm)", "debian12"),
        ("rhel", "10.1", "Red Hat Enterprise Linux 10.1 (Coughlan)", "rhel10"),
        ("ol", "9.7", "Oracle Linux Server 9.7", "ol9"),
        ("sles", "15.6", "SUSE Linux Enterprise Server 15 SP6", "sles15.6"),
        ("amzn", "2023", "Amazon Linux 2023.6.20250115", "amzn2023"),
        ("", "", "Red Hat Enterprise Linux CoreOS 9.6.2025-0 (Plow)", ""),
    ] {
        let mut by_hand = Node::default();
        by_hand.os_image = image.into();
        for node in [node("n", json!({nfd::OS_ID: id, nfd::OS_VERSION: version})), by_hand] {
            assert_eq!(Pool::of(&node, Split::Os).unwrap().os_tag, tag);
            assert_eq!(Pool::of(&node, Split::Kernel), None);
        }
    }
}

#[test]
fn deploy_labels_keep_what_people_and_the_manager_have_set() {
    let policy: ClusterPolicy =
        from_value(json!({"metadata": {}, "spec": {"migManager": {"config": {"default": "all-disabled"}}}}))
            .unwrap();
    let labels = json!({
        deploy::DCGM: "false", deploy::DRIVER: "", deploy::CLIENT: deploy::PAUSED, deploy::NVSM: "true",
        deploy::VFIO_MANAGER: "false", deploy::DRA_DRIVER: "true", keys::GPU_PRODUCT: "NVIDIA-H100",
    });
    for claims_held in [true, false] {
        let (mut node, mut patch) = (node("n", labels.clone()), NodePatch::default());
        Components::of_policy(&node, &policy).label(&node, claims_held, &mut patch);
        patch.apply(&mut node);
        let keys = [
            deploy::DCGM,
            deploy::DRIVER,
            deploy::CLIENT,
            deploy::NVSM,
            deploy::MIG_MANAGER,
            keys::MIG_CONFIG,
            deploy::VFIO_MANAGER,
        ];
        assert_eq!(
            keys.map(|key| node.labels.get(key).unwrap_or("-")),
            ["false", "true", deploy::PAUSED, "true", "true", "all-disabled", "-"]
        );
        assert_eq!(node.labels.contains(deploy::DRA_DRIVER), claims_held);
    }
    assert_eq!(
        Components::of_gpu_cluster(&node("n", json!({deploy::OPERANDS: "false"})), false),
        Components::NONE
    );
}

fn template(image: &str, selector: Value) -> Value {
    json!({"spec": {"nodeSelector": selector, "containers": [{"name": "agent", "image": image}]}})
}

/// A DaemonSet that has nothing to do with GPUs.
fn daemon_set(strategy: &str, template: Value, status: Value) -> DaemonSet {
    let mut set = json!({
        "metadata": {"name": "agent", "namespace": "n", "uid": "u", "generation": 2},
        "spec": {"selector": {"matchLabels": {"app": "agent"}}, "updateStrategy": {"type": strategy}, "template": template},
        "status": {"observedGeneration": 2},
    });
    set["status"].as_object_mut().unwrap().extend(status.as_object().cloned().unwrap_or_default());
    from_value(set).unwrap()
}

#[test]
fn readiness_tells_placement_from_workload() {
    let owner = json!([{"kind": "DaemonSet", "uid": "u", "controller": true}]);
    let first = json!({"metadata": {"labels": {"controller-revision-hash": "h"}, "ownerReferences": owner}, "data": {"spec": {"template": template("v1", json!({"a": "1"}))}}});
    let revisions: [Revision; 1] = [from_value(first).unwrap()];
    let pod = |ready: bool| -> Pod {
        let metadata = json!({"namespace": "n", "labels": {"app": "agent", "controller-revision-hash": "h"}, "ownerReferences": owner});
        from_value(json!({"metadata": metadata, "spec": {"nodeName": "one"}, "status": {"phase": "Running", "containerStatuses": [{"ready": ready}]}})).unwrap()
    };
    let mut nodes = [
        node("one", json!({"a": "1", "b": "1"})),
        node("two", json!({"c": "1"})),
        node("three", json!({"d": "1"})),
    ];
    nodes[2].taints = from_value(json!([{"key": "k", "value": "v", "effect": "NoSchedule"}])).unwrap();
    let counts = |updated| json!({"desiredNumberScheduled": 1, "numberAvailable": 1, "updatedNumberScheduled": updated});

    for (strategy, image, selector, status, ready, expected) in [
        ("OnDelete", "v1", "b", counts(0), true, Readiness::Ready),
        ("OnDelete", "v2", "a", counts(0), true, Readiness::Outdated(1)),
        ("OnDelete", "v1", "b", counts(0), false, Readiness::Unready(1)),
        ("OnDelete", "v1", "c", counts(0), true, Readiness::Missing(1)),
        ("OnDelete", "v1", "none", json!({}), true, Readiness::Misplaced(1)),
        (
            "OnDelete",
            "v1",
            "d",
            json!({}),
            true,
            Readiness::Tainted { node: "three".into(), taint: "k=v:NoSchedule".into() },
        ),
        ("OnDelete", "v1", "a", json!({"observedGeneration": 1}), true, Readiness::NotObserved),
        ("RollingUpdate", "v1", "b", counts(0), true, Readiness::Outdated(1)),
        ("RollingUpdate", "v1", "a", counts(1), true, Readiness::Ready),
    ] {
        let set = daemon_set(strategy, template(image, json!({selector: "1"})), status);
        assert_eq!(
            readiness(&set, &revisions, &nodes, &[pod(ready)]),
            expected,
            "{strategy} {image} on {selector}"
        );
    }
    for (selector, status, stale) in [
        ("none", json!({}), true),
        ("d", json!({}), false),
        ("none", json!({"numberMisscheduled": 1}), false),
        ("none", json!({"observedGeneration": 1}), false),
    ] {
        assert_eq!(
            is_stale(&daemon_set("OnDelete", template("v1", json!({selector: "1"})), status), &nodes),
            stale,
            "{selector}"
        );
    }
}

#[test]
fn a_node_gets_a_mig_layout_only_when_asked_and_never_over_its_partitions() {
    let asked = json!({"config": {"default": "all-disabled"}});
    for (manager, labels, expected) in [
        (json!({"config": {}}), json!({keys::GPU_PRODUCT: "NVIDIA-H100"}), None),
        (asked.clone(), json!({keys::GPU_PRODUCT: "NVIDIA-H100"}), Some("all-disabled")),
        (asked.clone(), json!({keys::GPU_PRODUCT: "NVIDIA-H100-MIG-1g.10gb"}), None),
        (asked, json!({keys::MIG_CAPABLE: "true", "nvidia.com/mig-1g.10gb.count": "7"}), None),
    ] {
        let policy = from_value(json!({"metadata": {}, "spec": {"migManager": manager}})).unwrap();
        let (node, mut patch) = (node("n", labels.clone()), NodePatch::default());
        Components::of_policy(&node, &policy).label(&node, false, &mut patch);
        assert_eq!(patch.new_label(keys::MIG_CONFIG), expected, "{labels}");
    }
}
