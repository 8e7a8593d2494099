//! What a person asks of a rollout, and the trail that upgrades leave.

use gpu_driver_api::{LastReady, RolloutPhase, keys};
use gpu_driver_upgrade::{LastUpgrade, Need, Policy};
use serde_json::{Value, from_value, json};

use crate::rig::Rig;

const NONE: [usize; 0] = [];

/// Every node could start at once, but for the rest of `policy`.
fn unlimited(nodes: usize, mut policy: Value) -> Rig {
    (policy["maxParallelUpgrades"], policy["maxUnavailable"]) = (json!(0), json!("100%"));
    Rig::new(nodes, policy)
}

fn closed_windows() -> Value {
    json!([{"days": ["Sun"], "start": "01:00", "end": "02:00"}])
}

#[test]
fn a_pause_ends_at_its_time_whichever_rollout_is_under_way() {
    for value in ["90m", "1h30m", "2026-01-01T02:30:00+01:00"] {
        let mut rig = Rig::new(1, json!({}));
        rig.asked.pause = Some(value.into());
        assert_eq!(rig.settle(), ["queued/Paused"]);
        assert_eq!(rig.wakes_in(), Some(5400), "{value}");
        rig.revision = "newer";
        assert_eq!(rig.after(5399), ["queued/Paused"]);
        rig.after(1);
        assert_eq!((rig.admitted(), rig.notes.len()), (vec![0], 0));
    }
}

#[test]
fn a_pause_that_is_not_understood_pauses_and_says_so() {
    for value in ["yes", "2 hours", "-1h", "1h 2h", "9999y"] {
        let mut rig = Rig::new(1, json!({}));
        rig.asked.pause = Some(value.into());
        assert_eq!(rig.after(1_000_000), ["queued/Paused"]);
        assert!(rig.notes[0].contains(keys::PAUSE) && rig.notes[0].contains(value), "{:?}", rig.notes);
        rig.asked.pause = Some("false".into());
        assert_eq!((rig.admitted(), rig.notes.len()), (vec![0], 0));
    }
}

#[test]
fn an_expedited_rollout_ignores_windows_and_idle_waits_but_not_the_budget() {
    for value in ["true", "2.0", "new-1767225600", "2.0 1d"] {
        let policy = json!({"windows": closed_windows(), "order": "IdleFirst", "waitForIdleSeconds": 600});
        let mut rig = Rig::new(2, policy);
        rig.hosts.iter_mut().for_each(|host| _ = host.add_job());
        assert_eq!(rig.settle(), ["queued/OutsideWindow"; 2]);
        rig.asked.expedite = Some(value.into());
        assert_eq!(rig.settle(), ["*pod-deletion/Evicting", "queued/WaitingForSlot"], "{value}");
    }
}

#[test]
fn expediting_ends_with_its_time_or_its_rollout() {
    let ends: [fn(&mut Rig); 2] = [|rig| _ = rig.after(60), |rig| rig.revision = "newer"];
    for end in ends {
        let mut rig = Rig::new(2, json!({"windows": closed_windows()}));
        rig.asked.expedite = Some("1m".into());
        assert_eq!(rig.admitted(), [0]);
        end(&mut rig);
        rig.hosts[0].start_driver();
        assert_eq!(rig.settle(), ["done", "queued/OutsideWindow"]);
        let is_reported = rig.notes.iter().any(|note| note.contains("was for an earlier rollout"));
        assert_eq!(is_reported, rig.revision == "newer");
    }
}

#[test]
fn a_complete_rollout_is_no_longer_expedited() {
    let mut rig = Rig::new(1, json!({"windows": closed_windows()}));
    rig.asked.expedite = Some("true".into());
    rig.settle();
    rig.hosts[0].start_driver();
    rig.settle();
    rig.hosts[0].need = Need::Reinstall;
    assert_eq!(rig.settle(), ["queued/OutsideWindow"]);
}

#[test]
fn a_value_that_names_no_rollout_is_reported_with_the_one_to_write() {
    let mut rig = Rig::new(1, json!({"windows": closed_windows()}));
    (rig.asked.expedite, rig.asked.abort) = (Some("1.0".into()), Some("true 1h".into()));
    rig.hosts[0].annotate(keys::UPGRADE_NEXT, "please");
    assert_eq!(rig.settle(), ["queued/OutsideWindow"]);
    for (note, key) in rig.notes.iter().zip([keys::EXPEDITE, keys::ABORT, keys::UPGRADE_NEXT]) {
        assert!(note.contains(key) && note.contains("new-1767225600"), "{note}");
    }
    assert_eq!(rig.notes.len(), 3);
}

#[test]
fn an_abort_goes_back_outside_windows_and_spares_the_next_rollout() {
    let mut rig = Rig::new(3, json!({"windows": closed_windows(), "onFailure": "Halt"}));
    rig.asked.abort = Some("true".into());
    assert_eq!(rig.admitted(), [0]);
    assert_eq!((rig.phase(), rig.rollout.aborted), (RolloutPhase::RolledBack, Some(true)));
    rig.retry = Some("1");
    rig.after(1);
    assert_eq!((rig.phase(), rig.rollout.aborted), (RolloutPhase::Progressing, None));
}

#[test]
fn an_abort_with_nowhere_to_go_halts_and_one_that_comes_too_late_says_so() {
    let mut rig = Rig::new(1, json!({}));
    (rig.has_no_earlier_driver, rig.asked.abort) = (true, Some("true".into()));
    assert_eq!(rig.settle(), ["queued/Halted"]);
    rig.asked.abort = None;
    assert_eq!(rig.settle(), ["queued/Halted"], "a restore from Git has no annotation");
    rig.retry = Some("1");
    rig.settle();
    rig.hosts[0].start_driver();
    rig.settle();
    rig.asked.abort = Some("true".into());
    rig.settle();
    assert_eq!(rig.phase(), RolloutPhase::Complete);
    assert!(rig.notes[0].contains("complete before it came"));
}

#[test]
fn only_a_spec_that_returns_to_the_last_ready_driver_goes_at_once() {
    for (revision, admitted) in [("old", &[0, 1][..]), ("newer", &[])] {
        let policy = json!({"windows": closed_windows(), "canary": {"manual": true}, "prePull": true});
        let mut rig = unlimited(2, policy);
        rig.settle();
        rig.rollout.last_ready.get_or_insert_with(LastReady::default).revision = Some("old".into());
        (rig.revision, rig.has_no_earlier_driver) = (revision, true);
        assert_eq!(rig.admitted(), admitted);
    }
}

#[test]
fn named_nodes_go_next_in_a_pause_within_the_budget() {
    let mut rig = Rig::new(4, json!({"paused": true}));
    rig.settle();
    rig.hosts[2].annotate(keys::UPGRADE_NEXT, "true");
    rig.hosts[3].annotate(keys::UPGRADE_NEXT, "new-1767225600");
    assert_eq!(rig.admitted(), [2]);
    rig.set_policy(json!({}));
    rig.hosts[2].start_driver();
    assert_eq!(rig.admitted(), [3]);
    assert!(rig.hosts.iter().all(|host| !host.node.annotations.contains(keys::UPGRADE_NEXT)));
}

#[test]
fn a_named_node_becomes_a_canary_and_one_that_is_current_loses_its_annotation() {
    let mut rig = unlimited(4, json!({"paused": true, "canary": {}}));
    rig.hosts[3].need = Need::None;
    assert_eq!(rig.admitted(), NONE);
    rig.hosts[2..].iter_mut().for_each(|host| host.annotate(keys::UPGRADE_NEXT, "true"));
    assert_eq!(rig.admitted(), [2]);
    assert_eq!(rig.rollout.canaries.clone().unwrap(), ["gpu-00", "gpu-02"]);
    assert!(!rig.hosts[3].node.annotations.contains(keys::UPGRADE_NEXT));
}

#[test]
fn canaries_are_taken_only_from_the_selected_nodes() {
    let mut rig = unlimited(4, json!({"canary": {"nodes": 2, "nodeSelector": {"tier": "test"}}}));
    assert_eq!(rig.settle(), ["queued/NoCanary"; 4]);
    rig.hosts[2].label("tier", "test");
    assert_eq!(rig.admitted(), [2]);
    rig.hosts[2].start_driver();
    assert_eq!(rig.admitted(), [0, 1, 3]);

    let bad = from_value(json!({"canary": {"nodeSelector": {"not a key": "x"}}})).unwrap();
    assert_eq!(Policy::new(&bad).unwrap_err().field, "canary.nodeSelector");
}

#[test]
fn a_released_node_records_its_evictions_and_not_the_jobs_that_ended() {
    let mut rig =
        Rig::new(1, json!({"waitForCompletion": {"podSelector": "app=train", "timeoutSeconds": 30}}));
    (0..3).for_each(|_| _ = rig.hosts[0].add_job());
    rig.settle();
    rig.hosts[0].pods.pop();
    rig.after(30);
    rig.hosts[0].pods.clear();
    rig.after(12);
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["done"]);
    let last = LastUpgrade::of(&rig.hosts[0].node, keys::LAST_UPGRADE).unwrap();
    assert_eq!(
        (Some(last.rollout), last.upgraded, last.evictions, last.seconds),
        (rig.rollout.id, true, 2, 42)
    );
}

#[test]
fn a_pod_that_a_budget_has_protected_is_no_eviction() {
    let mut rig = Rig::new(1, json!({}));
    rig.hosts[0].add_job();
    rig.protect_jobs();
    rig.settle();
    assert_eq!(rig.after(300), ["*failed/DisruptionBudget"]);
    rig.hosts[0].pods.clear();
    rig.settle();
    rig.hosts[0].start_driver();
    rig.settle();
    assert_eq!(LastUpgrade::of(&rig.hosts[0].node, keys::LAST_UPGRADE).unwrap().evictions, 0);
}
