//! A node returns only when its GPUs work: the count, tests and conditions, and what it is marked with meanwhile.

use gpu_driver_api::{RolloutPhase, keys};
use gpu_driver_model::{Annotation, Controller, NodeCondition, Phase, Second};
use gpu_driver_upgrade::{LastUpgrade, Need, forget};
use jiff::SignedDuration;
use serde_json::{Value, from_value, json};

use crate::rig::Rig;

const RESTARTING: [&str; 1] = ["*pod-restart/Restarting"];
const VALIDATING: [&str; 1] = ["*validation/Validating"];
const TESTING: [&str; 1] = ["*validation/Testing"];
const GPUS_MISSING: [&str; 1] = ["*failed/GPUsMissing"];
const TEST_FAILED: [&str; 1] = ["*failed/TestFailed"];

/// One node with eight GPUs, whose new driver has just come up with `gpus`.
fn upgraded(policy: Value, gpus: u32) -> Rig {
    let mut rig = Rig::new(1, policy);
    rig.hosts[0].gpus = 8;
    assert_eq!(rig.settle(), RESTARTING);
    start_driver(&mut rig, gpus);
    rig
}

fn start_driver(rig: &mut Rig, gpus: u32) {
    rig.now += SignedDuration::from_secs(60);
    let (now, host) = (Second::of(rig.now), &mut rig.hosts[0]);
    host.start_driver();
    (host.driver.started, host.driver.ready_since, host.gpus) = (now, now, gpus);
}

#[test]
fn seven_of_eight_fails_at_the_deadline_and_recovers_with_the_eighth() {
    let mut rig = upgraded(json!({"onFailure": "Halt"}), 7);
    assert_eq!(rig.settle(), VALIDATING);
    assert_eq!(rig.after(599), VALIDATING);
    assert_eq!(rig.after(1), GPUS_MISSING);
    assert_eq!(rig.waits[&0].detail, "it offers 7 of the 8 GPUs that it had");
    assert_eq!(rig.phase(), RolloutPhase::Halted);
    rig.hosts[0].gpus = 8;
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn the_first_count_stands_through_a_retry_and_a_rollback() {
    let mut rig = upgraded(json!({}), 7);
    rig.settle();
    assert_eq!(rig.after(600), GPUS_MISSING);
    rig.retry = Some("again");
    assert_eq!(rig.settle(), VALIDATING);
    rig.set_policy(json!({"onFailure": "Rollback"}));
    assert_eq!(rig.after(600), GPUS_MISSING);
    assert_eq!(rig.phase(), RolloutPhase::RolledBack);
    assert!(rig.rollout.message.as_ref().unwrap().ends_with("not all of its 8 GPUs came back"));

    rig.hosts[0].need = Need::Reinstall;
    assert_eq!(rig.settle(), RESTARTING);
    start_driver(&mut rig, 7);
    assert_eq!(rig.settle(), VALIDATING);
    rig.hosts[0].gpus = 8;
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn no_count_holds_a_node_that_has_none_on_record() {
    assert_eq!(upgraded(json!({"validation": {"gpuCount": false}}), 0).settle(), ["done"]);

    let mut offered_none = Rig::new(1, json!({}));
    offered_none.settle();
    start_driver(&mut offered_none, 0);
    assert_eq!(offered_none.settle(), ["done"]);

    let mut by_earlier_release = upgraded(json!({}), 7);
    let record =
        json!({"since": by_earlier_release.now, "started": by_earlier_release.now, "replace": "pod"});
    by_earlier_release.hosts[0].annotate(keys::PROGRESS, &record.to_string());
    assert_eq!(by_earlier_release.settle(), ["done"]);

    let mut accepted = upgraded(json!({}), 7);
    accepted.settle();
    assert_eq!(accepted.after(600), GPUS_MISSING);
    accepted.hosts[0].node.annotations = accepted.hosts[0].node.annotations.with(keys::PROGRESS, None);
    assert_eq!(accepted.settle(), ["done"]);
}

#[test]
fn a_count_that_may_be_from_before_is_not_believed() {
    for (at_first, once_plugin_is_ready) in [(8, VALIDATING), (0, ["done"])] {
        let mut rig = upgraded(json!({}), at_first);
        rig.plugin = Some(from_value(json!({"metadata": {"namespace": "ml", "name": "plugin"}})).unwrap());
        assert_eq!(rig.settle(), VALIDATING);
        rig.hosts[0].gpus = 8;
        assert_eq!(rig.settle(), VALIDATING);

        let plugin = rig.hosts[0].add_job();
        (plugin.name, plugin.controller) = ("plugin-abcde".into(), Controller::DaemonSet);
        (plugin.requests_gpu, plugin.ready_since) = (false, Second::of(rig.now));
        assert_eq!(rig.settle(), once_plugin_is_ready);
        assert_eq!(rig.wakes_in(), (at_first == 8).then_some(12));
        assert_eq!(rig.after(12), ["done"]);
    }
}

#[test]
fn the_wait_for_a_true_count_runs_from_when_the_old_plugin_had_gone() {
    // A pod from before the driver has only restarted its container, at some time before it was ready.
    for (started, waits) in [(9, Some(3)), (12, None), (30, Some(12))] {
        let mut rig = upgraded(json!({}), 8);
        rig.plugin = Some(from_value(json!({"metadata": {"namespace": "ml", "name": "plugin"}})).unwrap());
        assert_eq!(rig.settle(), VALIDATING);
        rig.after(20);
        let plugin = rig.hosts[0].add_job();
        (plugin.name, plugin.controller) = ("plugin-abcde".into(), Controller::DaemonSet);
        (plugin.requests_gpu, plugin.ready_since) = (false, Second::of(rig.now));
        plugin.started = Second::of(rig.now - SignedDuration::from_secs(started));
        assert_eq!(rig.settle() == VALIDATING, waits.is_some());
        assert_eq!(rig.wakes_in(), waits);
    }
}

#[test]
fn a_released_node_records_its_time_by_phase() {
    let mut rig = Rig::new(1, json!({}));
    rig.hosts[0].gpus = 8;
    rig.hosts[0].add_job();
    rig.settle();
    rig.now += SignedDuration::from_secs(7);
    rig.hosts[0].pods.clear();
    assert_eq!(rig.settle(), RESTARTING);
    start_driver(&mut rig, 0);
    assert_eq!(rig.settle(), VALIDATING);
    rig.hosts[0].gpus = 8;
    assert_eq!(rig.after(5), ["done"]);
    let last = LastUpgrade::of(&rig.hosts[0].node, keys::LAST_UPGRADE).unwrap();
    assert_eq!([last.emptying, last.starting_driver, last.validating, last.seconds], [7, 60, 5, 72]);
}

fn with_tests(timeout: i64) -> Value {
    let test = |name| json!({"name": name, "image": "registry.example/test", "timeoutSeconds": timeout});
    json!({"validation": {"tests": [test("diag"), test("nccl")]}})
}

#[track_caller]
fn end_test(rig: &mut Rig, name: &str, last_words: Option<&str>) {
    assert_eq!(rig.settle(), TESTING);
    assert_eq!(rig.hosts[0].test_pods.len(), 1);
    let pod = &mut rig.hosts[0].test_pods[0];
    assert_eq!(pod.labels.get(keys::TEST), Some(name));
    (pod.phase, pod.failed) = (Phase::Finished, last_words.is_some());
    pod.driver.as_mut().unwrap().trouble = last_words.unwrap_or_default().into();
}

#[test]
fn tests_run_in_turn_once_the_gpus_are_back_each_with_its_own_deadline() {
    let mut rig = upgraded(with_tests(3600), 0);
    assert_eq!(rig.settle(), VALIDATING);
    assert!(rig.hosts[0].test_pods.is_empty());
    rig.hosts[0].gpus = 8;
    for name in ["diag", "nccl"] {
        assert_eq!(rig.settle(), TESTING);
        // Someone deletes it, and it is made again.
        rig.hosts[0].test_pods.clear();
        assert_eq!(rig.after(3599), TESTING);
        end_test(&mut rig, name, None);
    }
    assert_eq!(rig.settle(), ["done"]);
    assert!(rig.hosts[0].test_pods.is_empty());
}

#[test]
fn a_failed_test_stays_failed_until_it_is_retried_or_corrected() {
    let mut rig = upgraded(with_tests(60), 8);
    end_test(&mut rig, "diag", None);
    end_test(&mut rig, "nccl", Some("GPU 3 is slow"));
    assert_eq!(rig.settle(), TEST_FAILED);
    assert_eq!(rig.hosts[0].test_pods.len(), 1, "it is kept for its log");
    rig.hosts[0].test_pods.clear();
    assert_eq!(rig.after(600), TEST_FAILED);
    assert!(rig.waits[&0].detail.ends_with("has failed: GPU 3 is slow"), "{:?}", rig.waits);

    rig.retry = Some("again");
    end_test(&mut rig, "diag", Some("again"));
    assert_eq!(rig.settle(), TEST_FAILED);
    rig.set_policy(with_tests(61));
    end_test(&mut rig, "diag", Some("and again"));
    assert_eq!(rig.settle(), TEST_FAILED);
    rig.set_policy(json!({}));
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn a_test_that_hangs_causes_a_rollback_which_waits_for_its_end() {
    let mut policy = with_tests(60);
    policy["onFailure"] = "Rollback".into();
    let mut rig = upgraded(policy, 8);
    assert_eq!(rig.settle(), TESTING);
    rig.hosts[0].test_pods[0].phase = Phase::Running;
    assert_eq!(rig.after(60), TEST_FAILED);
    assert_eq!(rig.phase(), RolloutPhase::RolledBack);
    assert!(rig.rollout.message.as_ref().unwrap().ends_with("did not end within 60 s"));

    rig.hosts[0].need = Need::Reinstall;
    assert_eq!(rig.settle(), TEST_FAILED);
    assert!(rig.hosts[0].driver.ready && rig.hosts[0].test_pods.pop().unwrap().terminating);
    assert_eq!(rig.settle(), RESTARTING);
    start_driver(&mut rig, 8);
    end_test(&mut rig, "diag", None);
}

#[test]
fn no_test_runs_beside_a_job() {
    let mut policy = with_tests(60);
    policy["drainOnRestart"] = false.into();
    let mut spared = Rig::new(1, policy);
    spared.hosts[0].need = Need::Restart;
    spared.hosts[0].add_job();
    assert_eq!(spared.settle(), RESTARTING);
    start_driver(&mut spared, 8);
    assert_eq!(spared.settle(), ["done"]);

    let mut intruded = upgraded(with_tests(60), 8);
    intruded.hosts[0].add_job();
    assert_eq!(intruded.settle(), VALIDATING);
    assert_eq!(intruded.waits[&0].detail, "test diag needs the GPUs of pod ml/job-0");
}

#[test]
fn a_node_that_waits_for_its_group_is_not_tested_again() {
    let mut policy = with_tests(60);
    (policy["together"], policy["maxParallelUpgrades"], policy["maxUnavailable"]) =
        (json!({"key": "rack"}), 2.into(), 2.into());
    let mut rig = Rig::new(2, policy);
    rig.hosts.iter_mut().for_each(|host| host.label("rack", "one"));
    rig.settle();
    start_driver(&mut rig, 8);
    for _ in ["diag", "nccl"] {
        rig.settle();
        rig.hosts[0].test_pods[0].phase = Phase::Finished;
    }
    rig.settle();
    assert_eq!(rig.after(900)[0], "*validation/WaitingForGroup");
    assert!(rig.hosts[0].test_pods.is_empty());
}

fn raise(rig: &mut Rig, name: &str, seconds_ago: i64) {
    let since = Second::of(rig.now - SignedDuration::from_secs(seconds_ago));
    rig.hosts[0].node.conditions = [NodeCondition::new(name, true, since)].into();
}

#[test]
fn only_a_listed_condition_from_after_the_old_driver_fails_the_node() {
    let unhealthy = ["*failed/NodeUnhealthy"];
    let cases =
        [("Other", 0, ["done"]), ("Xid", 61, ["done"]), ("Xid", 30, VALIDATING), ("Xid", 0, unhealthy)];
    for (name, seconds_ago, at_once) in cases {
        let mut rig = upgraded(json!({"validation": {"unhealthyConditions": ["Xid"]}}), 8);
        raise(&mut rig, name, seconds_ago);
        assert_eq!(rig.settle(), at_once, "{name} {seconds_ago}");
        assert_eq!(rig.after(600), if at_once == ["done"] { at_once } else { unhealthy });
        rig.hosts[0].node.conditions = [].into();
        assert_eq!(rig.settle(), ["done"]);
    }
}

#[test]
fn a_condition_during_the_soak_fails_the_canary() {
    for (on_failure, phase) in [("Halt", RolloutPhase::Halted), ("Rollback", RolloutPhase::RolledBack)] {
        let validation = json!({"unhealthyConditions": ["Xid"]});
        let mut rig = Rig::new(
            2,
            json!({"canary": {"soakSeconds": 600}, "validation": validation, "onFailure": on_failure}),
        );
        rig.settle();
        start_driver(&mut rig, 8);
        assert_eq!(rig.settle(), ["done", "queued/WaitingForCanary"]);
        rig.hosts[0].add_job();

        raise(&mut rig, "Xid", 0);
        assert_eq!(rig.settle()[0], "*failed/NodeUnhealthy");
        assert_eq!(rig.phase(), phase);
        assert!(!rig.hosts[0].pods[0].terminating);
    }
}

#[test]
fn earlier_labels_and_annotations_come_back_on_every_way_out() {
    let marks = json!({
        "labels": {"a.io/old": "off", "a.io/new": "off", "a.io/edited": "off"},
        "annotations": {"a.io/old": "off", "a.io/new": "off", "a.io/long": "off"},
    });
    let ways_out: [fn(&mut Rig); 3] = [
        |rig| rig.hosts[0].node.not_ready = true,
        |rig| rig.hosts[0].need = Need::None,
        |rig| {
            forget(&rig.hosts[0].node).apply(&mut rig.hosts[0].node);
            rig.hosts[0].need = Need::None;
        },
    ];
    for way_out in ways_out {
        let mut rig = Rig::new(1, json!({"whileUpgrading": marks}));
        let annotations = json!({"a.io/old": "on", "a.io/long": "x".repeat(300)});
        let metadata =
            json!({"resourceVersion": "1", "labels": {"a.io/old": "on"}, "annotations": annotations});
        rig.hosts[0].node = from_value(json!({"metadata": metadata})).unwrap();
        rig.hosts[0].add_job();
        let values = |rig: &Rig| {
            let node = &rig.hosts[0].node;
            let annotation = |key| match node.annotation(key) {
                Annotation::Known(value) => value.unwrap_or("-"),
                Annotation::Unknown => "untouched",
            };
            let labels =
                ["a.io/old", "a.io/new", "a.io/edited"].map(|key| node.labels.get(key).unwrap_or("-"));
            [labels, ["a.io/old", "a.io/new", "a.io/long"].map(annotation)].concat().join(" ")
        };
        rig.pass();
        assert!(rig.hosts[0].node.unschedulable);
        assert_eq!(values(&rig), "off off off off off untouched");

        rig.hosts[0].label("a.io/edited", "mine");
        rig.set_policy(json!({}));
        rig.settle();
        assert_eq!(rig.after(300), ["*failed/EvictionTimedOut"]);
        assert_eq!(values(&rig), "off off mine off off untouched");
        way_out(&mut rig);
        rig.settle();
        assert_eq!(values(&rig), "on - mine on - untouched");
        assert!(
            !rig.hosts[0].node.unschedulable && !rig.hosts[0].node.annotations.contains(keys::EARLIER_VALUES)
        );
    }
}

#[test]
fn a_node_that_kept_its_driver_and_its_job_through_a_revert_is_not_tested() {
    let mut rig = Rig::new(1, with_tests(60));
    rig.hosts[0].add_job();
    rig.protect_jobs();
    assert_eq!(rig.settle(), ["*pod-deletion/DisruptionBudget"]);
    rig.hosts[0].need = Need::None;
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn an_unhealthy_canary_that_cannot_be_emptied_stays_cordoned() {
    let validation = json!({"unhealthyConditions": ["Xid"]});
    let mut rig = Rig::new(2, json!({"canary": {"soakSeconds": 600}, "validation": validation}));
    rig.settle();
    start_driver(&mut rig, 8);
    rig.settle();
    rig.hosts[0].add_job().controller = gpu_driver_model::Controller::None;
    raise(&mut rig, "Xid", 0);
    assert_eq!(rig.settle()[0], "*failed/NodeUnhealthy");
    rig.hosts[0].need = Need::Reinstall;
    assert_eq!(rig.settle()[0], "*failed/UnmanagedPod");
}
