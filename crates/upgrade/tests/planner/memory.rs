//! What a rollout remembers of its nodes, what it gives back, and what it does not blame its driver for.

use gpu_driver_api::{RolloutPhase, keys};
use gpu_driver_model::{NodeCondition, Pod, Second};
use gpu_driver_upgrade::Need;
use serde_json::{Value, from_value, json};

use crate::rig::{Host, Rig};

fn crash_and_restart(host: &mut Host) {
    host.driver.driver.as_mut().unwrap().all_restarts += 1;
}

fn hang(rig: &mut Rig, node: usize) {
    (rig.hosts[node].node.not_ready, rig.hosts[node].node.not_ready_since) = (true, Second::of(rig.now));
}

fn message(rig: &Rig) -> &str {
    rig.rollout.message.as_deref().unwrap_or_default()
}

#[test]
fn a_crash_after_the_release_fails_the_node_even_if_its_pod_comes_back() {
    for (policy, phase) in
        [(json!({}), RolloutPhase::RolledBack), (json!({"onFailure": "Halt"}), RolloutPhase::Halted)]
    {
        let mut rig = Rig::new(8, policy);
        rig.finish(&[0]);
        crash_and_restart(&mut rig.hosts[0]);
        rig.pass();
        assert_eq!(rig.tally.failed, 1, "before it has a slot");
        rig.finish(&[1]);
        assert_eq!(rig.after(86_400)[0], "*failed/FailedInService");
        assert_eq!((rig.phase(), rig.admitted()), (phase, vec![0]));
    }
}

#[test]
fn a_retry_or_the_skip_label_lets_the_rollout_go_on_past_such_a_node() {
    let remedies: [fn(&mut Rig); 2] =
        [|rig| rig.retry = Some("1"), |rig| rig.hosts[0].label(keys::UPGRADE_SKIP, "true")];
    for remedy in remedies {
        let mut rig = Rig::new(3, json!({"onFailure": "Halt"}));
        rig.finish(&[0]);
        crash_and_restart(&mut rig.hosts[0]);
        rig.finish(&[1]);
        assert_eq!(rig.phase(), RolloutPhase::Halted);
        remedy(&mut rig);
        rig.finish(&[2]);
        assert_eq!(rig.phase(), RolloutPhase::Complete);
    }
}

#[test]
fn a_reboot_or_a_crash_after_the_rollout_is_not_the_drivers_failure() {
    let mut rig = Rig::new(2, json!({}));
    rig.finish(&[0]);
    rig.hosts[0].node.boot_id = "second".into();
    crash_and_restart(&mut rig.hosts[0]);
    rig.finish(&[1]);
    crash_and_restart(&mut rig.hosts[1]);
    assert_eq!((rig.settle(), rig.phase()), (vec!["done".into(); 2], RolloutPhase::Complete));
}

#[test]
fn one_bad_machine_among_many_halts_a_rollout_and_undoes_it_only_if_the_policy_says_so() {
    for (policy, phase) in
        [(json!({}), RolloutPhase::Halted), (json!({"onFailure": "Rollback"}), RolloutPhase::RolledBack)]
    {
        let mut rig = Rig::new(12, policy);
        (0..10).for_each(|node| rig.finish(&[node]));
        rig.after(1800);
        assert_eq!(rig.phase(), phase);
    }
}

#[test]
fn a_node_that_is_lost_with_an_unproven_driver_counts_against_it() {
    for policy in [json!({}), json!({"canary": {"soakSeconds": 600}, "maxFailedNodes": 3})] {
        for comes_back_by_name in [false, true] {
            let mut rig = Rig::new(8, policy.clone());
            rig.finish(&[0]);
            hang(&mut rig, 0);
            rig.settle();
            if comes_back_by_name {
                rig.hosts[0].node.uid = "another".into();
            } else {
                rig.hosts.remove(0);
            }
            rig.settle();
            assert_eq!(rig.phase(), RolloutPhase::RolledBack);
            assert_eq!(message(&rig), "node gpu-00 was lost while it had the new driver");
        }
    }
}

#[test]
fn a_loss_halts_until_a_retry() {
    let mut rig = Rig::new(2, json!({"onFailure": "Halt"}));
    rig.settle();
    rig.hosts.remove(0);
    assert_eq!(rig.after(86_400), ["queued/Halted"]);
    rig.retry = Some("1");
    assert_eq!(rig.admitted(), [0]);
}

#[test]
fn scaling_a_working_node_down_is_no_loss() {
    let mut rig = Rig::new(3, json!({"canary": {"soakSeconds": 600}}));
    rig.finish(&[0]);
    rig.hosts[0].node.deleting = true;
    rig.settle();
    hang(&mut rig, 0);
    rig.settle();
    rig.hosts.remove(0);
    assert_eq!((rig.admitted(), rig.phase()), (vec![0], RolloutPhase::Canary));
}

#[test]
fn a_node_that_stays_down_after_its_release_fails() {
    let mut rig = Rig::new(2, json!({"maxUnavailable": 2}));
    rig.finish(&[0]);
    hang(&mut rig, 0);
    rig.finish(&[1]);
    assert_eq!(rig.phase(), RolloutPhase::Progressing);
    rig.after(1800);
    assert_eq!(rig.phase(), RolloutPhase::RolledBack);
    assert!(message(&rig).contains("the node has stopped being ready"), "{}", message(&rig));
}

#[test]
fn a_node_that_hangs_after_another_has_proven_the_driver_is_missed_too() {
    for (nodes, phase) in [(2, RolloutPhase::RolledBack), (11, RolloutPhase::Progressing)] {
        let mut rig = Rig::new(16, json!({}));
        (0..nodes).for_each(|node| rig.finish(&[node]));
        hang(&mut rig, 0);
        rig.settle();
        rig.hosts.remove(0);
        rig.settle();
        assert_eq!((rig.phase(), rig.rollout.lost.clone()), (phase, Some(vec!["gpu-00".into()])));
    }
}

#[test]
fn an_administrator_may_cordon_a_released_node_and_turn_it_off() {
    let mut rig = Rig::new(3, json!({"maxUnavailable": 2}));
    rig.finish(&[0]);
    rig.hosts[0].node.unschedulable = true;
    rig.finish(&[1]);
    hang(&mut rig, 0);
    rig.finish(&[2]);
    assert_eq!((&*rig.after(86_400)[0], rig.phase()), ("*done", RolloutPhase::Complete));
}

#[test]
fn a_crash_after_a_release_spares_the_job_of_the_node_that_has_the_slot() {
    let mut rig = Rig::new(8, json!({"order": "Name"}));
    rig.hosts[1].add_job();
    rig.protect_jobs();
    rig.finish(&[0]);
    crash_and_restart(&mut rig.hosts[0]);
    assert_eq!(rig.settle()[..2], ["*failed/FailedInService", "queued/WaitingForSlot"]);
    assert_eq!(rig.phase(), RolloutPhase::RolledBack);
}

#[test]
fn new_contents_do_not_end_a_halt() {
    let mut rig = Rig::new(2, json!({"onFailure": "Halt", "maxFailedNodes": 0, "maxUnavailable": 2}));
    rig.settle();
    rig.after(1800);
    rig.hosts[0].need = Need::Refresh;
    assert_eq!(rig.settle(), ["*failed/RestartTimedOut", "queued/Halted"]);
}

#[test]
fn a_dead_node_does_not_keep_the_others_from_going_back() {
    let mut rig = Rig::new(8, json!({}));
    rig.finish(&[0]);
    rig.finish(&[1]);
    hang(&mut rig, 0);
    rig.hosts[2..].iter_mut().for_each(|host| host.label(keys::UPGRADE_SKIP, "true"));
    rig.finish(&[2]);
    rig.after(1800);
    assert_eq!(rig.phase(), RolloutPhase::RolledBack);
    rig.hosts[..2].iter_mut().for_each(|host| host.need = Need::Reinstall);
    rig.settle();
    rig.after(1800);
    assert_eq!(rig.admitted(), [0, 1]);
}

/// The ways to keep nodes from starting, at 00:10.
fn closed_policies() -> [(Value, &'static str); 2] {
    let window = json!({"windows": [{"start": "00:00", "end": "00:01"}]});
    [(json!({"paused": true}), "queued/Paused"), (window, "queued/OutsideWindow")]
}

#[test]
fn a_node_that_failed_on_a_disruption_budget_evicts_nothing_while_no_node_may_start() {
    for (policy, state) in closed_policies() {
        let mut rig = Rig::new(1, json!({}));
        rig.hosts[0].add_job();
        rig.protect_jobs();
        rig.settle();
        assert_eq!(rig.after(600), ["*failed/DisruptionBudget"]);
        rig.set_policy(policy);
        rig.budgets.clear();
        assert_eq!(rig.settle(), [state]);
        assert!(!rig.hosts[0].pods[0].terminating);
    }
}

#[test]
fn a_node_that_has_lost_no_pod_is_given_back_unless_it_was_named() {
    for (is_named, state) in [(false, "queued/Paused"), (true, "*wait-for-jobs/WaitingForJobs")] {
        let mut policy = json!({"waitForCompletion": {"podSelector": "app=train"}});
        let mut rig = Rig::new(1, policy.clone());
        rig.hosts[0].add_job();
        if is_named {
            rig.hosts[0].annotate(keys::UPGRADE_NEXT, "true");
        }
        assert_eq!(rig.admitted(), [0]);
        policy["paused"] = true.into();
        rig.set_policy(policy);
        assert_eq!(rig.settle(), [state]);
    }
}

#[test]
fn a_halt_gives_back_the_others_and_one_that_has_lost_a_pod_finishes() {
    let mut rig = Rig::new(
        3,
        json!({"maxParallelUpgrades": 3, "maxUnavailable": 3, "maxFailedNodes": 0, "onFailure": "Halt"}),
    );
    rig.hosts[1].add_job();
    rig.hosts[2].add_job().labels = Default::default();
    rig.protect_jobs();
    rig.settle();
    rig.hosts[0].crash(11);
    assert_eq!(rig.settle(), ["*failed/DriverCrashLooping", "queued/Halted", "*pod-deletion/Evicting"]);
}

#[test]
fn a_node_is_not_given_back_if_that_would_end_the_halt() {
    let policy = json!({"maxParallelUpgrades": 2, "maxUnavailable": 3, "maxFailedNodes": 1, "onFailure": "Halt", "order": "Name"});
    let mut rig = Rig::new(2, policy);
    rig.hosts[1].add_job();
    rig.protect_jobs();
    rig.settle();
    rig.hosts[0].crash(11);
    rig.settle();
    rig.now += jiff::SignedDuration::from_secs(301);
    assert_eq!(rig.settle(), ["*failed/DriverCrashLooping", "*failed/DisruptionBudget"]);
}

fn unready_validator() -> Pod {
    let metadata = json!({"name": "validator", "labels": {"app": "nvidia-operator-validator"}});
    from_value(json!({"metadata": metadata, "status": {"phase": "Running"}})).unwrap()
}

#[test]
fn a_node_that_is_faulty_already_goes_last_and_is_judged_against_how_it_was() {
    let faults: [fn(&mut Host); 5] = [
        |host| (host.gpus, host.node.allocatable_gpus, host.node.unhealthy_gpus) = (7, 7, 1),
        |host| {
            host.gpus = 7;
            host.label(keys::GPU_COUNT, "8");
        },
        |host| host.pods.push(unready_validator()),
        |host| {
            host.node.conditions =
                [NodeCondition::new("Xid", true, Second::of("2020-01-01T00:00:00Z".parse().unwrap()))].into()
        },
        |host| {
            host.label(keys::deploy::MIG_MANAGER, "true");
            host.label(keys::MIG_CONFIG_STATE, "failed");
        },
    ];
    for fault in faults {
        let mut rig = Rig::new(2, json!({"validation": {"unhealthyConditions": ["Xid"]}}));
        fault(&mut rig.hosts[0]);
        rig.hosts[1].add_job();
        assert_eq!(rig.after(1)[0], "queued/AlreadyUnhealthy");
        rig.finish(&[1]);
        rig.finish(&[0]);
        assert_eq!((rig.after(60), rig.phase()), (vec!["done".into(); 2], RolloutPhase::Complete));
    }
}

#[test]
fn its_failure_neither_halts_the_rollout_nor_undoes_it() {
    let mut rig = Rig::new(3, json!({"maxUnavailable": 2}));
    rig.hosts[..2].iter_mut().for_each(|host| host.node.unhealthy_gpus = 1);
    rig.finish(&[2]);
    assert_eq!(rig.after(1800), ["*failed/RestartTimedOut", "*pod-restart/Restarting", "done"]);
    rig.finish(&[1]);
    assert_eq!(rig.phase(), RolloutPhase::Complete);
}

#[test]
fn where_every_node_is_faulty_a_failure_still_counts() {
    let mut rig = Rig::new(8, json!({}));
    rig.hosts.iter_mut().for_each(|host| host.node.unhealthy_gpus = 1);
    rig.settle();
    rig.after(1800);
    assert_eq!(rig.phase(), RolloutPhase::RolledBack);
}

#[test]
fn the_skip_label_frees_the_rollout_from_a_failed_node_and_a_retry_leaves_it_out() {
    let mut rig = Rig::new(4, json!({"onFailure": "Halt"}));
    rig.settle();
    rig.after(1800);
    rig.hosts[0].label(keys::UPGRADE_SKIP, "true");
    rig.retry = Some("1");
    assert_eq!(rig.settle()[..2], ["*failed/RestartTimedOut", "*pod-restart/Restarting"]);
    assert_eq!(rig.hosts[0].done, ["fence", "replace"]);
}
