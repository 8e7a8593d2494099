//! Other tools at work on a node: repairers, rebooters, health monitors and the MIG manager.

use gpu_driver_api::keys;
use gpu_driver_model::{NodeCondition, Second};
use gpu_driver_upgrade::Need;
use serde_json::json;

use crate::rig::Rig;

const CLAIMS: [(&str, &str); 2] = [(keys::QUARANTINE, "True"), (keys::KURED_REBOOT, "2026-01-01T00:00:00Z")];

fn end_claim(rig: &mut Rig, key: &str) {
    rig.hosts[0].node.annotations = rig.hosts[0].node.annotations.with(key, None);
}

#[test]
fn a_claimed_node_does_not_start_and_holds_no_other_back() {
    for (key, value) in CLAIMS {
        let mut rig = Rig::new(2, json!({}));
        rig.hosts[0].annotate(key, value);
        assert_eq!(rig.settle(), ["queued/NodeClaimed", "*pod-restart/Restarting"]);
        end_claim(&mut rig, key);
        assert_eq!(rig.waves(), [[1], [0]]);
    }
}

#[test]
fn a_cordon_stays_until_the_claim_ends_and_is_then_lifted() {
    for (key, value) in CLAIMS {
        let mut rig = Rig::new(1, json!({}));
        rig.hosts[0].annotate("karpenter.sh/do-not-disrupt", "true");
        rig.settle();
        rig.hosts[0].annotate(key, value);
        rig.hosts[0].start_driver();
        assert_eq!(rig.settle(), ["*done"]);
        end_claim(&mut rig, key);
        assert_eq!(rig.settle(), ["done"]);
        assert_eq!(rig.hosts[0].traces(), 1, "the user's own annotation");
    }
}

#[test]
fn a_node_that_is_claimed_before_it_loses_its_driver_keeps_it() {
    let mut rig = Rig::new(1, json!({}));
    rig.hosts[0].add_job();
    rig.settle();
    rig.hosts[0].annotate(keys::KURED_REBOOT, "now");
    rig.hosts[0].pods.clear();
    assert_eq!(rig.settle(), ["*queued/NodeClaimed"]);
    end_claim(&mut rig, keys::KURED_REBOOT);
    rig.finish(&[0]);
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn a_node_that_someone_uncordons_is_cordoned_again_until_it_works() {
    let mut rig = Rig::new(1, json!({"onFailure": "Halt"}));
    for (seconds, state) in [(0, "*pod-restart/Restarting"), (1800, "*failed/RestartTimedOut")] {
        rig.after(seconds);
        rig.hosts[0].node.unschedulable = false;
        assert_eq!(rig.settle(), [state]);
    }
    rig.hosts[0].start_driver();
    assert_eq!(rig.settle(), ["done"]);
}

#[test]
fn a_condition_is_read_with_its_polarity() {
    for (listed, name, fault) in [
        ("AcceleratedHardwareReady", "AcceleratedHardwareReady", false),
        ("GpuNvlinkWatch", "GpuNvlinkWatch", true),
        ("GpuNotReady", "GpuNotReady", true),
        ("GpuWorks=False", "GpuWorks", false),
        ("RepairReady = true", "RepairReady", true),
    ] {
        for status in [true, false] {
            let mut rig =
                Rig::new(1, json!({"validation": {"unhealthyConditions": [listed]}, "onFailure": "Halt"}));
            rig.settle();
            rig.hosts[0].node.conditions = [NodeCondition::new(name, status, Second::of(rig.now))].into();
            rig.hosts[0].start_driver();
            assert_eq!(
                rig.settle(),
                [if status == fault { "*failed/NodeUnhealthy" } else { "done" }],
                "{listed}"
            );
        }
    }
}

#[test]
fn a_node_returns_only_with_its_mig_layout() {
    for state in ["pending", "rebooting", "failed"] {
        let mut rig = Rig::new(1, json!({"onFailure": "Halt"}));
        rig.hosts[0].label(keys::deploy::MIG_MANAGER, "true");
        rig.settle();
        rig.hosts[0].label(keys::MIG_CONFIG_STATE, state);
        rig.hosts[0].start_driver();
        assert_eq!(rig.settle(), ["*validation/Validating"]);
        assert_eq!(rig.after(600), ["*failed/MIGFailed"]);
        rig.hosts[0].label(keys::MIG_CONFIG_STATE, "success");
        assert_eq!(rig.settle(), ["done"]);
    }
}

#[test]
fn naming_a_busy_node_empties_it_even_for_new_contents() {
    let mut rig = Rig::new(1, json!({}));
    rig.hosts[0].need = Need::Refresh;
    rig.hosts[0].add_job();
    assert_eq!(rig.settle(), ["queued/WaitingForIdle"]);
    rig.hosts[0].annotate(keys::UPGRADE_NEXT, "true");
    assert_eq!(rig.waves(), [[0]]);
    assert_eq!(rig.hosts[0].done, ["fence", "evict", "replace"]);
}
