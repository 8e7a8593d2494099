//! The opt-in controls of a rollout.

use gpu_driver_api::{RolloutPhase, keys};
use gpu_driver_upgrade::{Need, Pull};
use serde_json::{Value, json};

use crate::rig::Rig;

const RESTARTING: &str = "*pod-restart/Restarting";

/// A fleet whose budget would let every node start at once.
fn unlimited(nodes: usize, mut policy: Value) -> Rig {
    (policy["maxParallelUpgrades"], policy["maxUnavailable"]) = (json!(0), json!("100%"));
    Rig::new(nodes, policy)
}

#[test]
fn a_pause_lets_a_node_that_has_lost_its_driver_finish() {
    let mut rig = Rig::new(2, json!({}));
    rig.settle();
    rig.set_policy(json!({"paused": true}));
    rig.settle();
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["done", "queued/Paused"]);
}

#[test]
fn nodes_start_only_inside_a_window() {
    let mut rig = Rig::new(2, json!({"windows": [{"days": ["Thu"], "start": "01:00", "end": "01:10"}]}));
    assert_eq!(rig.settle(), ["queued/OutsideWindow"; 2]);
    assert_eq!(
        (rig.wakes_in(), rig.rollout.next_window.clone().map(|next| next.0)),
        (Some(3600), rig.wake_at)
    );
    assert_eq!(rig.after(3600)[0], RESTARTING);
    rig.after(600);
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["done", "queued/OutsideWindow"]);
}

#[test]
fn every_pool_has_a_canary() {
    let cases: [(Value, &[usize]); 3] =
        [(json!(1), &[0, 4]), (json!(3), &[0, 1, 4]), (json!("60%"), &[0, 1, 2, 4])];
    for (nodes, canaries) in cases {
        let mut rig = unlimited(6, json!({"canary": {"nodes": nodes}}));
        rig.hosts[4..].iter_mut().for_each(|host| host.pool = "rhel");
        assert_eq!(rig.admitted(), canaries);
    }
}

#[test]
fn the_rest_wait_for_the_soak_and_for_consent() {
    let mut rig = unlimited(2, json!({"canary": {"soakSeconds": 60, "manual": true}}));
    rig.promote = Some("an earlier rollout".into());
    assert_eq!(rig.settle(), [RESTARTING, "queued/WaitingForCanary"]);
    rig.hosts[0].start_driver();
    rig.settle();
    assert_eq!(rig.after(59), ["done", "queued/WaitingForCanary"]);
    assert_eq!(rig.phase(), RolloutPhase::Soaking);
    assert_eq!(rig.after(2), ["done", "queued/AwaitingPromotion"]);
    rig.promote = rig.rollout.id.clone();
    assert_eq!(rig.settle(), ["done", RESTARTING]);
    rig.hosts[1].start_driver();
    rig.settle();
    assert_eq!(rig.phase(), RolloutPhase::Complete);
}

#[test]
fn a_canary_that_breaks_in_its_soak_stops_the_rollout() {
    for (on_failure, phase) in [("Halt", RolloutPhase::Halted), ("Rollback", RolloutPhase::RolledBack)] {
        let mut rig = unlimited(2, json!({"canary": {"soakSeconds": 60}, "onFailure": on_failure}));
        rig.settle();
        rig.hosts[0].start_driver();
        rig.settle();
        rig.hosts[0].crash(1);
        rig.pass();
        assert_eq!(rig.phase(), phase);
        assert!(!rig.hosts[1].node.unschedulable);
    }
}

#[test]
fn a_canary_that_is_merely_unready_halts_until_it_recovers_and_then_soaks_anew() {
    let mut rig = unlimited(2, json!({"canary": {"soakSeconds": 60}, "onFailure": "Halt"}));
    rig.settle();
    rig.hosts[0].start_driver();
    rig.settle();
    rig.hosts[0].crash(0);
    rig.after(100);
    rig.pass();
    assert_eq!(rig.phase(), RolloutPhase::Halted);
    rig.hosts[0].start_driver();
    rig.settle();
    assert_eq!(rig.phase(), RolloutPhase::Soaking);
}

#[test]
fn skipping_the_rest_does_not_stand_in_for_consent() {
    let mut rig = unlimited(2, json!({"canary": {"manual": true}}));
    rig.hosts[1].label(gpu_driver_api::keys::UPGRADE_SKIP, "true");
    rig.settle();
    rig.hosts[0].start_driver();
    rig.settle();
    rig.hosts[1].label(gpu_driver_api::keys::UPGRADE_SKIP, "false");
    assert_eq!(rig.settle(), ["done", "queued/AwaitingPromotion"]);
}

#[test]
fn a_node_that_is_retried_by_hand_waits_for_a_slot() {
    let mut rig = Rig::new(2, json!({"maxFailedNodes": 1, "maxUnavailable": 2}));
    rig.hosts.iter_mut().for_each(|host| _ = host.add_job());
    rig.settle();
    rig.hosts[1].pods.clear();
    rig.after(300);
    rig.hosts[0].pods.clear();
    rig.hosts[0].label(gpu_driver_api::keys::UPGRADE_STATE, "upgrade-required");
    assert_eq!(rig.settle(), ["*queued/WaitingForSlot", RESTARTING]);
}

#[test]
fn failed_nodes_give_up_their_slot_up_to_the_limit() {
    let mut rig = Rig::new(3, json!({"maxFailedNodes": 1, "maxUnavailable": 3}));
    rig.hosts.iter_mut().for_each(|host| _ = host.add_job());
    rig.protect_jobs();
    rig.settle();
    rig.after(300);
    assert_eq!(rig.after(300), ["*failed/DisruptionBudget", "*failed/DisruptionBudget", "queued/Halted"]);
    assert_eq!(rig.phase(), RolloutPhase::Halted);

    // Both can go on, but there is one slot.
    rig.hosts.iter_mut().for_each(|host| host.pods.clear());
    assert_eq!(rig.settle(), [RESTARTING, "*failed/WaitingForSlot", "queued/WaitingForSlot"]);
}

#[test]
fn a_rollback_ignores_windows_and_lasts_until_a_retry_or_a_new_spec() {
    let ends: [fn(&mut Rig); 2] = [|rig| rig.retry = Some("1"), |rig| rig.revision = "newer"];
    for end in ends {
        let windows = json!([{"start": "00:00", "end": "00:10"}]);
        let mut rig = Rig::new(3, json!({"onFailure": "Rollback", "windows": windows}));
        rig.settle();
        rig.hosts[0].start_driver();
        rig.settle();
        rig.hosts[1].crash(11);
        rig.after(600);
        assert_eq!(rig.phase(), RolloutPhase::RolledBack);

        let needs = [Need::Reinstall, Need::Reinstall, Need::None];
        rig.hosts.iter_mut().zip(needs).for_each(|(host, need)| host.need = need);
        assert_eq!(rig.settle(), ["queued/WaitingForSlot", RESTARTING, "done"]);
        rig.hosts[1].start_driver();
        assert_eq!(rig.settle(), [RESTARTING, "done", "done"]);
        assert_eq!(rig.phase(), RolloutPhase::RolledBack);
        end(&mut rig);
        rig.settle();
        assert_eq!(rig.phase(), RolloutPhase::Progressing);
    }
}

#[test]
fn a_node_that_cannot_be_emptied_causes_no_rollback() {
    let mut rig = Rig::new(2, json!({"onFailure": "Rollback", "canary": {}}));
    rig.hosts.iter_mut().for_each(|host| _ = host.add_job());
    rig.protect_jobs();
    rig.settle();
    rig.after(300);
    assert_eq!(rig.phase(), RolloutPhase::Halted);
}

#[test]
fn images_are_pulled_before_the_cordon() {
    let mut rig = Rig::new(2, json!({"prePull": true}));
    assert_eq!(rig.settle(), ["queued/PrePulling", "queued/WaitingForSlot"]);
    rig.hosts[0].pull = Pull::Done;
    assert_eq!(rig.settle(), [RESTARTING, "queued/PrePulling"]);
}

#[test]
fn a_tag_that_does_not_exist_costs_no_node_and_few_pulls() {
    let mut rig = Rig::new(10, json!({"prePull": true}));
    for _ in 0..10 {
        rig.settle();
        let pulling = rig.hosts.iter_mut().filter(|host| host.pull == Pull::Pulling);
        pulling.for_each(|host| host.pull = Pull::Failed("not found"));
    }
    assert_eq!(rig.admitted(), [0; 0]);
    assert_eq!(rig.settle().iter().filter(|node| *node == "queued/ImagePullFailed").count(), 3);
    assert_eq!(
        rig.waits[&9].detail,
        "other nodes of its pool cannot pull the new images, or build the modules"
    );
    assert_eq!(rig.waits[&0].detail, "not found");
}

#[test]
fn idle_nodes_go_first_on_request() {
    for (order, first) in [("Name", [0, 1]), ("IdleFirst", [1, 2])] {
        let mut rig = Rig::new(3, json!({"order": order, "maxParallelUpgrades": 2, "maxUnavailable": 2}));
        [0, 0, 1].into_iter().for_each(|index| _ = rig.hosts[index].add_job());
        assert_eq!(rig.admitted(), first, "{order}");
    }
}

#[test]
fn a_busy_node_is_only_tainted_until_it_empties_or_time_is_up() {
    let mut rig = unlimited(2, json!({"order": "IdleFirst", "waitForIdleSeconds": 60}));
    let tainted =
        |rig: &Rig| rig.hosts.iter().filter(|host| host.node.has_taint(keys::WAITING_FOR_IDLE_TAINT)).count();
    rig.hosts.iter_mut().for_each(|host| _ = host.add_job());
    assert_eq!(rig.settle(), ["queued/WaitingForIdle"; 2]);
    assert_eq!((tainted(&rig), rig.wakes_in()), (2, Some(60)));
    rig.hosts[1].pods.clear();
    assert_eq!(rig.after(59), ["queued/WaitingForIdle", RESTARTING]);
    assert_eq!(rig.after(1), ["*pod-deletion/Evicting", RESTARTING]);
    assert_eq!(tainted(&rig), 0);
}

#[test]
fn without_automatic_upgrades_only_an_idle_node_moves() {
    let mut rig = unlimited(3, json!({"autoUpgrade": false}));
    rig.hosts[1..].iter_mut().for_each(|host| host.need = Need::Move);
    rig.hosts[1].add_job();
    assert_eq!(rig.settle(), ["none/AutoUpgradeOff", "none/WaitingForIdle", RESTARTING]);
    rig.hosts[2].start_driver();
    assert_eq!(rig.settle()[2], "none");
}

#[test]
fn a_busy_node_is_tainted_before_a_long_queue_has_its_labels() {
    let mut rig = Rig::new(40, json!({"order": "IdleFirst", "waitForIdleSeconds": 600}));
    rig.hosts[39].add_job();
    rig.pass();
    assert!(rig.hosts[39].node.has_taint(keys::WAITING_FOR_IDLE_TAINT));
}
