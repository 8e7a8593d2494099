//! Drivers that are not proven, and first installs that do not come up.

use gpu_driver_api::{LastReady, Rollout, RolloutPhase, keys};
use gpu_driver_model::Phase;
use gpu_driver_upgrade::{Need, Policy, Release};
use serde_json::{Value, from_value, json};

use crate::rig::Rig;

/// Gives a node a first driver pod that has just been created.
fn install(rig: &mut Rig, index: usize, need: Need) {
    let host = &mut rig.hosts[index];
    (host.need, host.driver.phase, host.driver.ready) = (need, Phase::Pending, false);
    host.driver.driver.as_mut().unwrap().created = Some(rig.now);
}

#[test]
fn a_driver_is_proven_by_its_canaries_or_else_by_one_node() {
    let is_proven = |policy: Value, stored: &Rollout, works_in_pool| {
        let mut release = Release::default();
        (release.revision, release.stored, release.can_roll_back) = ("new", Some(stored), true);
        release.is_proven(&Policy::new(&from_value(policy).unwrap()).unwrap(), works_in_pool)
    };
    let canary = || json!({"canary": {}});
    let mut stored = Rollout::default();
    stored.revision = Some("new".into());
    assert!(!is_proven(json!({}), &stored, false));
    assert!(is_proven(json!({}), &stored, true));
    assert!(!is_proven(canary(), &stored, true));

    let mut passed = stored.clone();
    passed.canaries_passed = Some(true);
    assert!(is_proven(canary(), &passed, false));
    passed.revision = Some("earlier".into());
    assert!(!is_proven(canary(), &passed, true));

    let mut reverted = stored.clone();
    reverted.last_ready.insert(LastReady::default()).revision = Some("new".into());
    assert!(is_proven(canary(), &reverted, false));
    stored.phase = Some(RolloutPhase::RolledBack);
    assert!(is_proven(canary(), &stored, false));
}

#[test]
fn a_first_install_is_done_only_once_it_is_ready_and_fails_at_the_deadline() {
    let mut rig = Rig::new(1, json!({"restartTimeoutSeconds": 60}));
    install(&mut rig, 0, Need::None);
    assert_eq!(rig.settle(), ["none"]);
    assert_eq!((rig.tally.failed, rig.wakes_in()), (0, Some(60)));
    assert_eq!(rig.after(60), ["none/RestartTimedOut"]);
    assert_eq!((rig.tally.failed, rig.tally.failed_installs, rig.tally.slots), (1, 1, 1));

    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["done"]);
    rig.hosts[0].crash(11);
    assert_eq!((rig.settle(), rig.tally.failed), (vec!["done".to_owned()], 0));
}

#[test]
fn without_automatic_upgrades_a_pod_that_restarts_late_is_no_failed_install_until_it_loops() {
    let mut rig = Rig::new(1, json!({"autoUpgrade": false}));
    install(&mut rig, 0, Need::None);
    rig.hosts[0].crash(1);
    assert_eq!(rig.after(86_400), ["none"]);
    rig.hosts[0].crash(11);
    assert_eq!(rig.settle(), ["none/DriverCrashLooping"]);
}

#[test]
fn a_failed_install_is_no_canary_halts_nothing_and_is_replaced_without_a_slot() {
    let mut rig = Rig::new(2, json!({"canary": {}, "maxFailedNodes": 0, "onFailure": "Rollback"}));
    install(&mut rig, 0, Need::Reinstall);
    rig.hosts[0].crash(11);
    rig.on_trial = true;
    assert_eq!(rig.settle(), ["none/DriverCrashLooping", "*pod-restart/Restarting"]);
    assert_eq!((rig.tally.failed, rig.phase()), (1, RolloutPhase::Canary));

    rig.hosts[1].start_driver();
    rig.settle();
    rig.on_trial = false;
    assert_eq!(rig.settle(), ["none", "done"]);
    assert_eq!(rig.hosts[0].done, ["discard"]);
}

#[test]
fn during_a_trial_a_new_node_queues_only_once_the_proven_driver_is_up() {
    let mut rig = Rig::new(2, json!({}));
    install(&mut rig, 0, Need::Reinstall);
    rig.on_trial = true;
    assert_eq!(rig.settle()[0], "none/DriverNotReady");
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle()[0], "queued/WaitingForSlot");

    // Its successor would be another pod of the proven driver.
    install(&mut rig, 0, Need::Reinstall);
    rig.settle();
    assert_eq!(rig.hosts[0].node.labels.get(keys::UPGRADE_STATE), Some("upgrade-required"));
    assert!(rig.hosts[0].done.is_empty());
}

#[test]
fn a_pool_on_which_the_proven_driver_cannot_start_tries_the_new_one() {
    let mut rig = Rig::new(1, json!({}));
    install(&mut rig, 0, Need::Reinstall);
    rig.on_trial = true;
    assert!(rig.admitted().is_empty());
    rig.hosts[0].driver.driver.as_mut().unwrap().pull_failed = true;
    assert_eq!(rig.admitted(), [0]);
}

#[test]
fn a_failed_install_does_not_keep_its_group_from_the_trial() {
    let policy = json!({"together": {"key": "rack"}, "maxParallelUpgrades": 2, "maxUnavailable": 2});
    let mut rig = Rig::new(2, policy);
    rig.hosts.iter_mut().for_each(|host| host.label("rack", "one"));
    install(&mut rig, 0, Need::Reinstall);
    rig.hosts[0].crash(11);
    rig.on_trial = true;
    assert_eq!(rig.admitted(), [0, 1]);
}

#[test]
fn a_failed_install_in_a_pool_of_its_own_takes_no_slot_and_lets_the_rollout_complete() {
    let mut rig = Rig::new(2, json!({"onFailure": "Rollback"}));
    install(&mut rig, 0, Need::Reinstall);
    rig.hosts[0].pool = "no-image";
    rig.hosts[0].crash(11);
    rig.on_trial = true;
    assert_eq!(rig.admitted(), [1]);
    rig.hosts[1].start_driver();
    rig.settle();
    assert_eq!(rig.phase(), RolloutPhase::Complete);
}

#[test]
fn a_node_that_has_yet_to_get_the_proven_driver_keeps_the_promotion_due() {
    // Between two pods, and with one that is not scheduled yet.
    for is_between_pods in [true, false] {
        let mut rig = Rig::new(2, json!({"canary": {"manual": true}}));
        install(&mut rig, 1, Need::None);
        let pod = &mut rig.hosts[1].driver;
        (pod.terminating, pod.unscheduled) = (is_between_pods, !is_between_pods);
        rig.on_trial = true;
        rig.settle();
        rig.hosts[0].start_driver();
        rig.settle();
        assert_eq!(rig.phase(), RolloutPhase::AwaitingPromotion);
    }
}
