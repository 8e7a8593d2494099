//! One node's way through an upgrade.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::{Controller, Pod};
use gpu_driver_upgrade::{Need, Wait, forget};
use serde_json::{Value, json};

use crate::rig::{Host, Rig};

fn busy(policy: Value) -> Rig {
    let mut rig = Rig::new(1, policy);
    rig.hosts[0].add_job();
    rig
}

#[test]
fn a_node_passes_every_state_and_keeps_no_trace() {
    let mut rig = busy(json!({
        "waitForCompletion": {"podSelector": "app=train", "timeoutSeconds": 60},
        "podDeletion": {"timeoutSeconds": 30}, "drain": {"enable": true, "timeoutSeconds": 20},
    }));
    rig.expect_validators();
    rig.hosts[0].add_job().requests_gpu = false;
    assert_eq!((rig.settle(), rig.wakes_in()), (vec!["*wait-for-jobs/WaitingForJobs".into()], Some(60)));
    assert_eq!(rig.after(59), ["*wait-for-jobs/WaitingForJobs"]);
    assert_eq!(rig.after(1), ["*pod-deletion/Evicting"]);
    assert!(!rig.hosts[0].pods[1].terminating);
    assert_eq!(rig.after(30), ["*drain/Evicting"]);
    assert!(rig.hosts[0].pods[1].terminating);
    rig.hosts[0].pods.clear();
    assert_eq!(rig.settle(), ["*pod-restart/Restarting"]);
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["*validation/Validating"]);

    let validator = rig.hosts[0].add_job();
    (validator.requests_gpu, validator.labels) =
        (false, [("app", "nvidia-operator-validator")].into_iter().collect());
    assert_eq!((rig.settle(), rig.wakes_in()), (vec!["done".into()], None));
    assert_eq!(rig.hosts[0].done, ["fence", "evict", "evict", "replace"]);
    assert_eq!(rig.hosts[0].traces(), 0);
}

#[test]
fn new_contents_wait_for_the_jobs_whatever_the_policy() {
    let impatient = json!({"order": "IdleFirst", "waitForIdleSeconds": 1, "drain": {"enable": true}});
    for policy in [json!({}), json!({"drainOnRestart": false}), impatient] {
        let mut rig = busy(policy);
        rig.hosts[0].need = Need::Refresh;
        rig.settle();
        assert_eq!(rig.after(86_400), ["queued/WaitingForIdle"]);
        assert!(rig.hosts[0].done.is_empty());

        rig.hosts[0].pods.retain(|pod| !pod.requests_gpu);
        rig.settle();
        assert_eq!(rig.hosts[0].done, ["fence", "replace"]);
    }
}

#[test]
fn a_node_gives_way_to_a_job_that_comes_before_new_contents_do() {
    let mut rig = Rig::new(1, json!({}));
    rig.hosts[0].need = Need::Refresh;
    while !rig.hosts[0].node.unschedulable {
        assert!(rig.pass());
    }
    rig.hosts[0].add_job();
    assert_eq!(rig.settle(), ["queued/WaitingForIdle"]);
    assert!(rig.hosts[0].done.is_empty());
}

#[test]
fn what_is_needed_decides_what_is_done() {
    let cases: [(Need, Option<&str>, Value, &[&str]); 8] = [
        (Need::None, None, json!({}), &[]),
        (Need::Restart, None, json!({"drainOnRestart": false}), &["replace"]),
        (Need::Restart, None, json!({}), &["fence", "evict", "replace"]),
        (
            Need::Restart,
            Some(keys::UPGRADE_REQUESTED),
            json!({"drainOnRestart": false}),
            &["fence", "evict", "replace"],
        ),
        (Need::Refresh, Some(keys::UPGRADE_REQUESTED), json!({}), &["fence", "evict", "replace"]),
        (Need::Move, None, json!({}), &["fence", "evict", "detach"]),
        (Need::None, Some(keys::UPGRADE_REQUESTED), json!({}), &["fence", "evict"]),
        (Need::None, Some(keys::SAFE_LOAD), json!({}), &["fence", "evict"]),
    ];
    for (need, marker, policy, done) in cases {
        let mut rig = busy(policy.clone());
        rig.hosts[0].need = need;
        marker.into_iter().for_each(|key| rig.hosts[0].annotate(key, "true"));
        rig.settle();
        rig.hosts[0].pods.retain(|pod| !pod.terminating);
        rig.settle();
        rig.hosts[0].start_driver();
        assert_eq!(rig.settle(), ["done"], "{need:?} {marker:?} {policy}");
        assert_eq!(rig.hosts[0].done, done, "{need:?} {marker:?} {policy}");
        assert_eq!(rig.hosts[0].traces(), 0, "{need:?} {marker:?} {policy}");
    }
}

#[test]
fn nothing_is_evicted_from_a_node_that_cannot_be_emptied() {
    type Spoil = fn(&mut Pod);
    let cases: [(Spoil, &str, Value); 4] = [
        (|pod| pod.controller = Controller::None, "UnmanagedPod", json!({"force": true})),
        (|pod| pod.has_empty_dir = true, "EmptyDirPod", json!({"deleteEmptyDir": true})),
        (|pod| pod.controller = Controller::DaemonSet, "DaemonSetPod", Value::Null),
        (|pod| pod.controller = Controller::Kubelet, "DaemonSetPod", Value::Null),
    ];
    for (spoil, reason, permission) in cases {
        let mut rig = busy(json!({}));
        spoil(rig.hosts[0].add_job());
        assert_eq!(rig.settle(), [format!("queued/{reason}")]);
        assert!(rig.waits[&0].detail.contains("ml/job-1"), "{:?}", rig.waits);
        assert!(rig.hosts[0].done.is_empty());

        if permission.is_null() {
            rig.hosts[0].pods.pop();
        } else {
            rig.set_policy(json!({"podDeletion": permission}));
        }
        assert_eq!(rig.settle(), ["*pod-deletion/Evicting"], "{reason}");
        rig.hosts[0].pods.clear();
        assert_eq!(rig.settle(), ["*pod-restart/Restarting"], "{reason}");
    }
}

#[test]
fn a_disruption_budget_is_waited_for() {
    let mut rig = busy(json!({}));
    rig.protect_jobs();
    assert_eq!(rig.settle(), ["*pod-deletion/DisruptionBudget"]);
    assert_eq!(rig.after(300), ["*failed/DisruptionBudget"]);
    rig.budgets.clear();
    rig.settle();
    assert_eq!(rig.hosts[0].done, ["fence", "evict"]);
}

#[test]
fn a_selector_adds_pods_that_ask_for_no_gpu() {
    for (selector, state) in [("", "*pod-restart/Restarting"), ("app=train", "*pod-deletion/Evicting")] {
        let mut rig = busy(json!({"podDeletion": {"podSelector": selector}}));
        rig.hosts[0].pods[0].requests_gpu = false;
        assert_eq!(rig.settle(), [state]);
    }
}

#[test]
fn every_wait_fails_at_its_deadline_and_recovers() {
    type Change = fn(&mut Rig);
    let validate: Change = |rig| {
        rig.expect_validators();
        rig.settle();
        rig.hosts[0].start_driver();
    };
    let fail_pull: Change = |rig| {
        rig.settle();
        rig.hosts[0].driver.driver.as_mut().unwrap().pull_failed = true;
    };
    let cases: [(Value, Change, i64, &str); 6] = [
        (json!({}), |rig| _ = rig.hosts[0].add_job(), 300, "EvictionTimedOut"),
        (json!({}), |_| (), 1800, "RestartTimedOut"),
        (json!({"restartTimeoutSeconds": 5}), |_| (), 5, "RestartTimedOut"),
        (json!({}), fail_pull, 1800, "ImagePullFailed"),
        (json!({}), validate, 600, "ValidationFailed"),
        (json!({"validation": {"timeoutSeconds": 7}}), validate, 7, "ValidationFailed"),
    ];
    for (policy, obstruct, seconds, reason) in cases {
        let mut rig = Rig::new(1, policy);
        obstruct(&mut rig);
        rig.settle();
        assert_eq!(rig.wakes_in(), Some(seconds), "{reason}");
        assert!(!rig.after(seconds - 1)[0].contains("failed"), "{reason}");
        assert_eq!(rig.after(1), [format!("*failed/{reason}")]);
        assert_eq!(rig.after(100_000), [format!("*failed/{reason}")]);

        rig.hosts[0].pods.clear();
        rig.daemon_sets.clear();
        rig.settle();
        rig.hosts[0].start_driver();
        assert_eq!(rig.settle(), ["done"], "{reason}");
    }
}

#[test]
fn a_timeout_of_zero_or_beyond_the_calendar_never_ends() {
    for seconds in [0, i64::MAX] {
        let mut rig = Rig::new(1, json!({"restartTimeoutSeconds": seconds}));
        rig.settle();
        assert_eq!((rig.after(1 << 30), rig.wakes_in()), (vec!["*pod-restart/Restarting".into()], None));
    }
}

#[test]
fn a_crashing_driver_stops_at_one_node_and_a_new_spec_frees_it() {
    let mut rig = Rig::new(2, json!({"maxUnavailable": 2}));
    rig.settle();
    rig.hosts[0].crash(10);
    assert_eq!(rig.settle()[0], "*pod-restart/Restarting");
    rig.hosts[0].crash(11);
    assert_eq!(rig.settle(), ["*failed/DriverCrashLooping", "queued/WaitingForSlot"]);

    (rig.hosts[0].need, rig.hosts[1].need) = (Need::Reinstall, Need::None);
    assert_eq!(rig.settle(), ["*pod-restart/Restarting", "done"]);
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["done", "done"]);
}

#[test]
fn a_retry_replaces_a_failed_pod_once() {
    type Ask = fn(&mut Rig);
    let asks: [Ask; 2] =
        [|rig| rig.retry = Some("1"), |rig| rig.hosts[0].label(keys::UPGRADE_STATE, "upgrade-required")];
    for ask in asks {
        let mut rig = Rig::new(1, json!({}));
        rig.settle();
        rig.hosts[0].crash(11);
        rig.settle();
        ask(&mut rig);
        assert_eq!(rig.settle(), ["*pod-restart/Restarting"]);
        rig.hosts[0].crash(11);
        assert_eq!(rig.settle(), ["*failed/DriverCrashLooping"]);
        assert_eq!(rig.hosts[0].done, ["fence", "replace", "replace"]);
    }
}

#[test]
fn a_change_of_mind_strands_no_cordon() {
    type Change = fn(&mut Rig);
    let cases: [(Change, &str); 4] = [
        (|rig| rig.hosts[0].need = Need::None, "done"),
        (|rig| rig.set_policy(json!({"autoUpgrade": false})), "none/AutoUpgradeOff"),
        (|rig| rig.hosts[0].node.not_ready = true, "queued/NodeNotReady"),
        (|rig| rig.hosts[0].label(keys::UPGRADE_SKIP, "true"), "queued/Skipped"),
    ];
    for (change, end) in cases {
        let mut rig = busy(json!({}));
        rig.protect_jobs();
        rig.settle();
        assert_eq!(rig.after(300), ["*failed/DisruptionBudget"]);
        change(&mut rig);
        assert_eq!(rig.settle(), [end]);
    }
}

#[test]
fn a_hold_lets_admitted_nodes_finish() {
    let mut rig = Rig::new(2, json!({}));
    rig.pass();
    rig.hold = Some(Wait::new(Reason::NoConfiguration, "the gate is closed"));
    rig.settle();
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["done", "queued/NoConfiguration"]);
}

#[test]
fn only_the_operators_own_cordon_is_lifted() {
    type Act = fn(&mut Host);
    let managers: Act = |host| {
        host.node.unschedulable = true;
        host.annotate(keys::MANAGER_CORDON, "false");
    };
    // What happens before the upgrade, and during it.
    let cases: [(Act, Act, &str); 5] = [
        (|_| (), |_| (), "done"),
        (|host| host.node.unschedulable = true, |_| (), "*done"),
        (|_| (), |host| host.annotate(keys::OPERATOR_CORDON, "true"), "*done"),
        (managers, |_| (), "done"),
        (|_| (), |host| host.annotate(keys::MANAGER_CORDON, "true"), "done"),
    ];
    for (index, (before, during, end)) in cases.into_iter().enumerate() {
        let mut rig = Rig::new(1, json!({}));
        before(&mut rig.hosts[0]);
        rig.settle();
        during(&mut rig.hosts[0]);
        rig.settle();
        rig.hosts[0].start_driver();
        assert_eq!(rig.settle(), [end], "case {index}");
    }
}

#[test]
fn a_node_reopened_by_hand_is_cordoned_and_fenced_again() {
    let mut rig = busy(json!({}));
    rig.settle();
    rig.hosts[0].node.unschedulable = false;
    assert_eq!(rig.settle(), ["*pod-deletion/Evicting"]);
    assert_eq!(rig.hosts[0].done, ["fence", "evict", "fence"]);
}

#[test]
fn a_pod_that_never_started_is_replaced_without_a_slot() {
    let mut rig = Rig::new(1, json!({"maxUnavailable": 0}));
    (rig.hosts[0].driver.phase, rig.hosts[0].driver.ready) = (gpu_driver_model::Phase::Pending, false);
    assert_eq!(rig.settle(), ["none"]);
    assert_eq!(rig.hosts[0].done, ["discard"]);
}

#[test]
fn forgetting_a_node_removes_all_that_the_operator_added() {
    let mut rig = busy(json!({}));
    rig.hosts[0].annotate(keys::AUTOSCALER_GUARDS[1].0, "true");
    let before = rig.hosts[0].node.clone();
    rig.settle();
    let node = &mut rig.hosts[0].node;
    assert!(node.annotations.is_true(keys::AUTOSCALER_GUARDS[0].0));
    forget(node).apply(node);
    node.resource_version.clone_from(&before.resource_version);
    assert_eq!(*node, before);
}

/// Operators of different versions read each other's annotation.
#[test]
fn the_stored_progress_keeps_its_form() {
    let mut rig = busy(json!({"order": "IdleFirst", "waitForIdleSeconds": 60}));
    let stored = |rig: &Rig| rig.hosts[0].node.annotations.get(keys::PROGRESS).unwrap().to_owned();
    rig.retry = Some("7");
    rig.settle();
    assert_eq!(stored(&rig), r#"{"since":"2026-01-01T00:00:00Z","tainted":"2026-01-01T00:00:00Z"}"#);
    rig.hosts[0].pods.clear();
    rig.after(1);
    rig.after(1800);
    let failed = concat!(
        r#"{"since":"2026-01-01T00:30:01Z","started":"2026-01-01T00:00:01Z","fence":"after-2","replace":"pod","#,
        r#""failure":"RestartTimedOut","retry":"7","#,
        r#""guards":["cluster-autoscaler.kubernetes.io/scale-down-disabled","karpenter.sh/do-not-disrupt"],"#,
        r#""emptied":"2026-01-01T00:00:01Z"}"#,
    );
    assert_eq!(stored(&rig), failed);
}

#[test]
fn progress_from_a_later_version_is_still_read() {
    let mut rig = Rig::new(1, json!({}));
    rig.settle();
    rig.after(1800);
    let stored = rig.hosts[0].node.annotations.get(keys::PROGRESS).unwrap();
    let later = stored.replace(r#""failure":"RestartTimedOut""#, r#""added":1,"failure":"NotKnownYet""#);
    rig.hosts[0].annotate(keys::PROGRESS, &later);
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["done"]);
    assert_eq!(rig.hosts[0].traces(), 0);
}

#[test]
fn the_fence_of_another_pod_counts_only_for_the_present_cordon() {
    let mut rig = Rig::new(2, json!({"maxParallelUpgrades": 2, "maxUnavailable": 2}));
    (rig.hosts[0].passed_fence, rig.hosts[1].passed_fence) = ("after-1", "after-0");
    rig.settle();
    assert_eq!([&rig.hosts[0].done[..], &rig.hosts[1].done], [&["replace"][..], &["fence", "replace"]]);
}

#[test]
fn the_pod_of_a_node_that_has_passed_its_fence_is_not_written_to() {
    let mut rig = Rig::new(1, json!({}));
    rig.hosts[0].passed_fence = "after-1";
    rig.hosts[0].add_job();
    rig.settle();
    assert_eq!(rig.hosts[0].done, ["evict"]);
}

#[test]
fn a_deadline_that_passed_before_the_fence_was_sent_fails_no_node() {
    let mut rig = Rig::new(1, json!({}));
    rig.pass();
    rig.now += jiff::SignedDuration::from_hours(1);
    rig.pass();
    assert_eq!(rig.hosts[0].node.labels.get(keys::UPGRADE_STATE), Some("pod-deletion-required"));
}
