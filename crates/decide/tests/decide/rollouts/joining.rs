//! The startup taint.

use super::*;

const TAINT: &str = "example.com/starting";

fn join(fleet: &mut Fleet) {
    fleet.join("new", json!([{"key": TAINT, "effect": "NoSchedule"}]));
}

fn offer_gpus(fleet: &mut Fleet) {
    fleet.sim.edit_node("new", |node| node.allocatable_gpus = 8);
    fleet.rest();
}

fn with_plugin(mut spec: Value) -> Fleet {
    (spec["version"], spec["startupTaint"]) = ("1".into(), TAINT.into());
    Fleet::with_components(1, spec, json!({"toolkit": {}, "devicePlugin": {}, "migManager": {}}))
}

#[test]
fn the_taint_stays_until_gpus_are_allocatable_whoever_supplies_the_driver() {
    for deploy_label in ["true", "false", keys::deploy::PRE_INSTALLED] {
        let mut fleet = with_plugin(json!({}));
        join(&mut fleet);
        fleet.label("new", keys::deploy::DRIVER, deploy_label);
        fleet.rest();
        assert!(fleet.node("new").has_taint(TAINT));
        assert!(
            fleet.status().blockers[0].message.ends_with("it offers no GPU yet"),
            "{:?}",
            fleet.status().blockers
        );
        offer_gpus(&mut fleet);
        assert!(!fleet.node("new").has_taint(TAINT), "{deploy_label}");
    }
}

#[test]
fn the_taint_goes_under_a_policy_that_runs_no_driver() {
    let mut fleet = with_plugin(json!({"nodeSelector": {"pool": "other"}}));
    let off = json!({"enabled": false});
    let spec = json!({"driver": {"enabled": false, "startupTaint": TAINT}, "gfd": off, "dcgmExporter": off});
    fleet.submit("nvidia.com/v1", "ClusterPolicy", "policy", json!({"spec": spec}));
    join(&mut fleet);
    fleet.rest();
    assert!(fleet.node("new").has_taint(TAINT));
    fleet.sim.edit_node("new", |node| (node.allocatable_gpus, node.unhealthy_gpus) = (7, 1));
    fleet.rest();
    let status = fleet.policy_status();
    assert_eq!((status.state, &*status.blockers[0].reason), (gpu_driver_api::State::NotReady, "GPUsMissing"));
    assert!(fleet.notices.iter().any(|it| it.node.as_deref() == Some("new") && it.is_warning));
    fleet.sim.edit_node("new", |node| node.unhealthy_gpus = 0);
    offer_gpus(&mut fleet);
    assert!(!fleet.node("new").has_taint(TAINT) && fleet.policy_status().blockers.is_empty());
}

#[test]
fn the_taint_stays_until_the_mig_layout_is_applied() {
    let mut fleet = with_plugin(json!({}));
    join(&mut fleet);
    fleet.label("new", keys::MIG_CONFIG, "all-1g.10gb");
    offer_gpus(&mut fleet);
    fleet.label("new", keys::MIG_CAPABLE, "true");
    for state in ["pending", "failed", "success"] {
        assert!(fleet.node("new").has_taint(TAINT), "before {state}");
        fleet.label("new", keys::MIG_CONFIG_STATE, state);
        fleet.rest();
    }
    assert!(!fleet.node("new").has_taint(TAINT));
}

#[test]
fn the_taint_stays_until_the_tests_have_passed() {
    let mut fleet =
        with_plugin(json!({"upgradePolicy": {"validation": {"tests": [{"name": "burn", "image": "burn"}]}}}));
    join(&mut fleet);
    fleet.rest();
    fleet.sim.edit_node("new", |node| node.allocatable_gpus = 8);
    fleet.step();
    let test = |fleet: &Fleet| fleet.pods("new").into_iter().find(|pod| pod.labels.contains(keys::TEST));
    let mut failed = test(&fleet).unwrap();
    failed.failed = true;
    fleet.sim.apply(Input::Pods(Update::Applied(failed.clone())));
    fleet.rest();
    assert!(fleet.node("new").has_taint(TAINT) && fleet.status().blockers[0].reason == "TestFailed");
    fleet.sim.remove_pod(failed);
    fleet.rest();
    assert!(!fleet.node("new").has_taint(TAINT) && test(&fleet).is_none());
}

#[test]
fn a_validator_that_the_taint_keeps_off_is_named() {
    let mut fleet = with_plugin(json!({"upgradePolicy": {"validation": {"podSelector": "app=check"}}}));
    let check = json!({
        "metadata": {"name": "check", "namespace": "ml"},
        "spec": {"template": {"metadata": {"labels": {"app": "check"}}}},
    });
    fleet.sim.apply(Input::Outlines(Update::Applied(from_value(check).unwrap())));
    join(&mut fleet);
    offer_gpus(&mut fleet);
    let blocker = &fleet.status().blockers[0];
    assert!(
        blocker.reason == "ValidationFailed" && blocker.message.contains("ml/check does not tolerate"),
        "{blocker:?}"
    );
}
