//! Which validator pods vouch for a new driver.

use gpu_driver_model::{Controller, Phase, Pod, Second};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::rig::Rig;

const WAITS: [&str; 1] = ["*validation/Validating"];

/// So many seconds after the new driver pod started.
fn at(seconds: i64) -> Option<Second> {
    Second::of(Timestamp::from_second(1_800_000_000 + seconds).unwrap())
}

fn add_validator(rig: &mut Rig, ready_since: i64) -> &mut Pod {
    let validator = rig.hosts[0].add_job();
    validator.uid.clone_from(&validator.name);
    validator.requests_gpu = false;
    validator.labels = [("app", "nvidia-operator-validator")].into_iter().collect();
    validator.created = at(ready_since);
    validator.ready_since = at(ready_since);
    validator
}

fn replace_driver(rig: &mut Rig) {
    assert_eq!(rig.settle(), ["*pod-restart/Restarting"]);
    rig.hosts[0].start_driver();
    rig.hosts[0].driver.created = at(0);
    rig.hosts[0].driver.started = at(0);
}

fn with_new_driver(policy: Value) -> Rig {
    let mut rig = Rig::new(1, policy);
    replace_driver(&mut rig);
    rig
}

#[test]
fn a_validator_from_the_old_driver_counts_only_once_it_is_ready_anew() {
    for ready_since in [-3600, 0] {
        let mut rig = Rig::new(1, json!({}));
        add_validator(&mut rig, ready_since);
        replace_driver(&mut rig);
        assert_eq!(rig.settle(), WAITS);
        assert!(rig.waits[&0].detail.contains("ml/job-0 became ready before"), "{:?}", rig.waits);
        assert_eq!(rig.after(600), ["*failed/ValidationFailed"]);
        assert!(!rig.hosts[0].pods[0].terminating, "nothing would bring it back to a cordoned node");

        rig.hosts[0].pods[0].ready_since = at(700);
        assert_eq!(rig.settle(), ["done"]);
    }
}

#[test]
fn an_old_validator_of_a_daemon_set_is_restarted() {
    let mut rig = with_new_driver(json!({}));
    rig.expect_validators();
    add_validator(&mut rig, -60).controller = Controller::DaemonSet;
    assert_eq!(rig.settle(), WAITS);
    assert!(rig.hosts[0].pods.pop().unwrap().terminating);
    assert_eq!(rig.settle(), WAITS);
    add_validator(&mut rig, 0).controller = Controller::DaemonSet;
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn a_new_validator_counts_though_the_nodes_clock_was_set_back() {
    let mut rig = with_new_driver(json!({}));
    add_validator(&mut rig, -60).created = at(5);
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn a_failed_validator_holds_the_node_until_a_later_one_is_ready() {
    let mut rig = with_new_driver(json!({}));
    let failed = add_validator(&mut rig, 10);
    failed.phase = Phase::Finished;
    failed.ready = false;
    failed.failed = true;
    assert_eq!(rig.settle(), WAITS);
    assert_eq!(rig.waits[&0].detail, "validator pod ml/job-0 has failed");
    add_validator(&mut rig, 5);
    assert_eq!(rig.settle(), WAITS);
    add_validator(&mut rig, 20);
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn each_daemon_set_of_validators_is_waited_for() {
    let mut rig = with_new_driver(json!({}));
    rig.expect_validators();
    rig.expect_validators();
    add_validator(&mut rig, 5);
    assert_eq!(rig.settle(), WAITS);
    add_validator(&mut rig, 5);
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn only_the_default_selector_may_match_nothing() {
    assert_eq!(with_new_driver(json!({})).settle(), ["done"]);
    let mut rig = with_new_driver(json!({"validation": {"podSelector": "app=typo"}}));
    assert_eq!(rig.settle(), WAITS);
    assert!(rig.waits[&0].detail.ends_with("validation.podSelector (app=typo)"), "{:?}", rig.waits);
    assert_eq!(rig.after(600), ["*failed/ValidationFailed"]);
    rig.set_policy(json!({}));
    assert_eq!(rig.settle(), ["done"]);
}
