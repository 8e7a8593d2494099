//! Reading a policy.

use gpu_driver_upgrade::Policy;
use serde_json::{from_value, json};

use crate::rig::Rig;

#[test]
fn a_bad_value_is_refused_with_its_field() {
    let window = |field: &str, value| {
        let mut bad = json!({"start": "01:00", "end": "02:00"});
        bad[field] = value;
        json!({"windows": [{"start": "03:00", "end": "04:00"}, bad]})
    };
    let test =
        |field: &str, value| json!({"validation": {"tests": [{"name": "a", "image": "a", field: value}]}});
    let cases = [
        ("maxParallelUpgrades", json!({"maxParallelUpgrades": -1})),
        ("maxUnavailable", json!({"maxUnavailable": -1})),
        ("maxUnavailable", json!({"maxUnavailable": "12.5%"})),
        ("maxUnavailable", json!({"maxUnavailable": "half"})),
        ("waitForCompletion.podSelector", json!({"waitForCompletion": {"podSelector": "a in ("}})),
        ("waitForCompletion.timeoutSeconds", json!({"waitForCompletion": {"timeoutSeconds": -1}})),
        ("podDeletion.podSelector", json!({"podDeletion": {"podSelector": "=b"}})),
        ("podDeletion.resources", json!({"podDeletion": {"resources": ["a.io/b", "cpu"]}})),
        ("podDeletion.resources", json!({"podDeletion": {"resources": ["*"]}})),
        ("podDeletion.daemonSets", json!({"podDeletion": {"daemonSets": ["plugin"]}})),
        ("podDeletion.daemonSets", json!({"podDeletion": {"daemonSets": ["a/b/c"]}})),
        ("podDeletion.timeoutSeconds", json!({"podDeletion": {"timeoutSeconds": -1}})),
        ("drain.podSelector", json!({"drain": {"enable": true, "podSelector": "a b"}})),
        ("drain.timeoutSeconds", json!({"drain": {"enable": true, "timeoutSeconds": -1}})),
        ("restartTimeoutSeconds", json!({"restartTimeoutSeconds": -1})),
        ("validation.podSelector", json!({"validation": {"podSelector": "app: validator"}})),
        ("validation.timeoutSeconds", json!({"validation": {"timeoutSeconds": -1}})),
        ("validation.tests[0].name", json!({"validation": {"tests": [{"name": "Burn In", "image": "a"}]}})),
        (
            "validation.tests[1].name",
            json!({"validation": {"tests": [{"name": "a", "image": "a"}, {"name": "a"}]}}),
        ),
        ("validation.tests[0].image", json!({"validation": {"tests": [{"name": "a"}]}})),
        ("validation.tests[0].env", test("env", json!([{"name": "A=b"}]))),
        ("validation.tests[0].resources", test("resources", json!({"limits": {"memory": "-1"}}))),
        ("validation.tests[0].resources", test("resources", json!({"limits": {"memory": "8GB"}}))),
        ("validation.tests[0].resources", test("resources", json!({"requests": {"nvidia.com/gpu": "1"}}))),
        ("validation.tests[0].timeoutSeconds", test("timeoutSeconds", json!(-1))),
        ("validation.unhealthyConditions", json!({"validation": {"unhealthyConditions": ["Ready"]}})),
        ("whileUpgrading.labels", json!({"whileUpgrading": {"labels": {"a": "free text"}}})),
        (
            "whileUpgrading.labels",
            json!({"whileUpgrading": {"labels": {"nvidia.com/gpu.deploy.driver": "false"}}}),
        ),
        ("whileUpgrading.annotations", json!({"whileUpgrading": {"annotations": {"a b": ""}}})),
        (
            "whileUpgrading.annotations",
            json!({"whileUpgrading": {"annotations": {"karpenter.sh/do-not-disrupt": ""}}}),
        ),
        ("windows[1].days", window("days", json!(["Mon-Fri"]))),
        ("windows[1].start", window("start", json!("25:00"))),
        ("windows[1].end", window("end", json!(null))),
        ("windows[1].timeZone", window("timeZone", json!("Mars/Olympus"))),
        ("canary.nodes", json!({"canary": {"nodes": "some"}})),
        ("canary.soakSeconds", json!({"canary": {"soakSeconds": -1}})),
        ("maxFailedNodes", json!({"maxFailedNodes": -1})),
        ("waitForIdleSeconds", json!({"waitForIdleSeconds": 60, "order": "Name"})),
        ("whileUpgrading.labels", json!({"whileUpgrading": {"labels": {"kubernetes.io/os": "none"}}})),
        ("jobs.labels", json!({"jobs": {"labels": ["a b"]}})),
        ("together.key", json!({"together": {"key": "not a key"}})),
        ("together.key", json!({"together": {"key": "nvidia.com/gpu-driver.version"}})),
        (
            "topology.key",
            json!({"topology": {"key": "a.io/b"}, "whileUpgrading": {"labels": {"a.io/b": "c"}}}),
        ),
        ("validation.unhealthyConditions", json!({"validation": {"unhealthyConditions": ["Xid=maybe"]}})),
        ("topology.key", json!({"topology": {}})),
        ("topology.maxUnavailable", json!({"topology": {"key": "rack", "maxUnavailable": "%"}})),
    ];
    for (field, policy) in cases {
        let error = Policy::new(&from_value(policy.clone()).unwrap()).err();
        assert_eq!(error.map(|error| error.field).as_deref(), Some(field), "{policy}");
    }
}

#[test]
fn the_stand_in_for_an_unreadable_policy_admits_no_node() {
    let mut rig = Rig::new(2, json!({}));
    rig.policy = Policy::default();
    rig.hosts[1].need = gpu_driver_upgrade::Need::Move;
    assert_eq!(rig.admitted(), [0; 0]);
}
