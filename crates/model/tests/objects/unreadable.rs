//! Objects that Kubernetes stores and that cannot be read as they stand.

use gpu_driver_model::{Claims, DisruptionBudget, Node, NodePatch, Pod, json};
use k8s_openapi::api::apps::v1::ControllerRevision;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;

const FAR_DATES: [&str; 3] = ["9999-12-31T23:59:59Z", "10000-01-01T22:59:59Z", "-0001-12-31T23:00:00Z"];

#[test]
fn a_taint_is_written_back_as_it_came() {
    for date in FAR_DATES.into_iter().chain(["2026-03-26T12:00:00Z", "0000-01-01T00:00:00Z"]) {
        let theirs = json!({"key": "repair", "value": "disk", "effect": "NoExecute", "timeAdded": date});
        let taints = json!([theirs, {"key": "ours", "effect": "NoSchedule"}]);
        let node: Node = json::read(&json!({"spec": {"taints": taints}}).to_string()).unwrap();
        let (mut patch, mut later) = (NodePatch::default(), NodePatch::default());
        later.taint(&node, "ours", None);
        patch.merge(later);
        assert_eq!(patch.to_json("1")["spec"]["taints"], json!([theirs]));
    }
}

#[test]
fn a_far_date_costs_an_object_nothing_else() {
    for date in FAR_DATES {
        let metadata = json!({"managedFields": [{"time": date}], "annotations": {"until": date}});
        let status = json!({"disruptionsAllowed": 1, "disruptedPods": {"a": date}});
        let budget = json!({"metadata": metadata, "spec": {"selector": {}}, "status": status});
        let budget: DisruptionBudget = json::read(&budget.to_string()).unwrap();
        assert!(budget.allows_ready && budget.selector.is_some());

        let config = json!({"metadata": metadata, "data": {"status": date}});
        let config: ConfigMap = json::read(&config.to_string()).unwrap();
        assert_eq!(
            [&config.data.unwrap()["status"], &config.metadata.annotations.unwrap()["until"]],
            [date; 2]
        );

        let lease = json!({"spec": {"holderIdentity": "other", "renewTime": date}});
        let lease: Lease = json::read(&lease.to_string()).unwrap();
        assert_eq!(lease.spec.unwrap().holder_identity.unwrap(), "other");
    }
}

#[test]
fn deep_nesting_huge_numbers_and_broken_text_are_left_out() {
    let deep = format!("{}{}", "[".repeat(9000), "]".repeat(9000));
    let text = format!(r#"{{"revision": 2, "data": {{"a": {deep}, "b": 1e999, "c": "\ud800", "d": 4}}}}"#);
    let data = json::read::<ControllerRevision>(&text).unwrap().data.unwrap().0;
    assert!(data["b"].is_null() && data["c"].is_null());
    assert_eq!(data["d"], 4);
}

#[test]
fn a_pod_with_an_unreadable_status_still_holds_its_gpu() {
    let pod = json!({
        "spec": {"nodeName": "gpu-1", "containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]},
        "status": {"phase": "Succeeded", "containerStatuses": [{"restartCount": "many"}]},
    });
    let pod: Pod = json::read(&pod.to_string()).unwrap();
    assert!(pod.node == "gpu-1" && pod.uses_gpu(&Claims::default()));
}

#[test]
fn what_is_no_such_object_at_all_is_named() {
    let error = json::read::<Pod>(r#"{"metadata": {"namespace": "a", "name": "b"}, "spec": 1}"#).unwrap_err();
    assert!(error.to_string().starts_with("a/b: "), "{error}");
}
