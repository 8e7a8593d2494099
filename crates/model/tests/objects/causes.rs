//! What the pod of a component says about why it is not ready.

use gpu_driver_model::Pod;
use serde_json::{Value, json};

fn why_not_ready(conditions: Value, container: Value) -> Result<String, serde_json::Error> {
    let pod: Pod = serde_json::from_value(json!({
        "metadata": {"name": "validator", "ownerReferences": [{"kind": "DaemonSet", "controller": true}]},
        "spec": {"nodeSelector": {"nvidia.com/gpu.deploy.operator-validator": "true"}},
        "status": {"phase": "Running", "conditions": conditions, "containerStatuses": [container]},
    }))?;
    Ok(pod.why_not_ready())
}

#[test]
fn a_validator_is_heard_by_its_condition_or_else_by_its_last_words() -> Result<(), serde_json::Error> {
    let reported = json!([{"type": "nvidia.com/DriverUsable", "status": "False", "message": "it is gone"}]);
    let mut main = json!({"name": "main", "state": {"running": {}}});
    assert_eq!(why_not_ready(json!([]), main.clone())?, "pod validator is not ready");
    assert_eq!(why_not_ready(reported.clone(), main.clone())?, "pod validator: it is gone");

    main["lastState"] = json!({"terminated": {"message": "it was replaced"}});
    assert_eq!(why_not_ready(reported.clone(), main.clone())?, "pod validator: it is gone");
    assert_eq!(why_not_ready(json!([]), main)?, "pod validator: container main: it was replaced");

    let after_reboot = json!({"name": "main", "state": {"waiting": {"reason": "PodInitializing"}}});
    assert_eq!(why_not_ready(reported, after_reboot)?, "pod validator is not ready");
    Ok(())
}

#[test]
fn of_a_long_log_the_end_is_kept() -> Result<(), serde_json::Error> {
    let log = format!("{}modprobe: Key was rejected by service", "compiling ü\n".repeat(300));
    let crashed = json!({
        "name": "main", "state": {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 5m0s"}},
        "lastState": {"terminated": {"message": log}},
    });
    let cause = why_not_ready(json!([]), crashed)?;
    assert!(cause.ends_with("Key was rejected by service") && cause.len() < 1000, "{cause}");
    Ok(())
}
