//! Nodes that NVIDIA's operator left in mid-upgrade.

use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_upgrade::{Need, forget};
use serde_json::json;

use crate::rig::Rig;

#[test]
fn every_state_is_finished_and_only_a_cordon_that_was_handed_over_is_lifted() {
    use UpgradeState::*;
    for (&state, administrators) in UpgradeState::ALL.iter().flat_map(|state| [(state, false), (state, true)])
    {
        let mut rig = Rig::new(1, json!({}));
        let host = &mut rig.hosts[0];
        let replaced = matches!(state, ValidationRequired | UncordonRequired | Done);
        host.label(keys::UPGRADE_STATE, state.as_str());
        host.node.unschedulable = administrators || !matches!(state, Required | CordonRequired | Done);
        host.need = if replaced { Need::None } else { Need::Reinstall };
        host.add_job();
        if administrators {
            host.annotate(keys::REFERENCE_CORDON, "true");
        } else if host.node.unschedulable {
            host.annotate(keys::OPERATOR_CORDON, "false");
        }

        rig.settle();
        rig.hosts[0].pods.retain(|pod| !pod.terminating);
        rig.settle();
        rig.hosts[0].start_driver();
        assert_eq!(rig.settle(), [if administrators { "*done" } else { "done" }], "{state}");
        let done: &[_] = if replaced { &[] } else { &["fence", "evict", "replace"] };
        assert_eq!(rig.hosts[0].done, done, "{state}");
        assert_eq!(rig.hosts[0].traces(), 0, "{state}");
    }
}

#[test]
fn a_cordon_with_no_record_stays() {
    let mut rig = Rig::new(1, json!({}));
    rig.hosts[0].label(keys::UPGRADE_STATE, "pod-restart-required");
    rig.hosts[0].node.unschedulable = true;
    rig.settle();
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["*done"]);
}

#[test]
fn a_deadline_that_has_begun_is_kept() {
    let cases = [
        ("wait-for-jobs-required", keys::REFERENCE_WAIT_START, Need::Reinstall, 900),
        ("validation-required", keys::REFERENCE_VALIDATION_START, Need::None, 500),
    ];
    for (state, key, need, left) in cases {
        let mut rig =
            Rig::new(1, json!({"waitForCompletion": {"podSelector": "app=train", "timeoutSeconds": 1000}}));
        rig.expect_validators();
        let host = &mut rig.hosts[0];
        (host.node.unschedulable, host.need) = (true, need);
        host.label(keys::UPGRADE_STATE, state);
        host.annotate(key, &(rig.now.as_second() - 100).to_string());
        host.add_job();
        rig.settle();
        assert_eq!(rig.wakes_in(), Some(left), "{state}");
    }
}

#[test]
fn a_queued_restart_still_evicts_nothing() {
    let mut rig = Rig::new(1, json!({"drainOnRestart": false}));
    rig.hosts[0].label(keys::UPGRADE_STATE, "upgrade-required");
    rig.hosts[0].need = Need::Restart;
    rig.hosts[0].add_job();
    assert_eq!(rig.settle(), ["*pod-restart/Restarting"]);
    assert_eq!(rig.hosts[0].done, ["replace"]);
}

#[test]
fn a_state_label_lifts_no_cordon_on_a_node_that_is_ours_already() {
    for state in UpgradeState::ALL {
        let mut rig = Rig::new(1, json!({}));
        let host = &mut rig.hosts[0];
        host.node.unschedulable = true;
        host.need = Need::None;
        host.label(keys::UPGRADE_STATE, state.as_str());
        let mut forgotten = host.node.clone();
        forget(&host.node).apply(&mut forgotten);
        assert!(forgotten.unschedulable, "{state}");

        host.label(keys::POOL, "ours");
        assert_eq!(rig.settle(), ["*done"], "{state}");
    }
}

#[test]
fn the_autoscaler_annotations_go_whatever_becomes_of_the_progress_record() {
    for record in [Some("garbage"), Some(""), Some("{}"), Some(r#"{"guards": 1}"#), None] {
        for state in ["pod-deletion-required", "upgrade-required", "upgrade-done"] {
            let mut rig = Rig::new(1, json!({}));
            rig.hosts[0].add_job();
            rig.settle();
            let host = &mut rig.hosts[0];
            assert!(host.node.annotations.contains(keys::AUTOSCALER_GUARDS[0].0));
            host.node.annotations = host.node.annotations.with(keys::PROGRESS, record);
            host.label(keys::UPGRADE_STATE, state);
            host.pods.clear();
            rig.settle();
            rig.hosts[0].start_driver();
            assert_eq!(rig.settle(), ["done"], "{record:?} {state}");
            assert_eq!(rig.hosts[0].traces(), 0, "{record:?} {state}");
        }
    }
}
