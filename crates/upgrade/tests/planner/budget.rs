//! How many nodes start.

use gpu_driver_api::keys;
use serde_json::{Value, json};

use crate::rig::Rig;

#[test]
fn the_tighter_limit_decides() {
    type Nodes = &'static [usize];
    // Ten nodes: the policy, those not ready, those cordoned, and those that start.
    let cases: [(Value, Nodes, Nodes, Nodes); 11] = [
        (json!({}), &[], &[], &[0]),
        (json!({"maxParallelUpgrades": 2}), &[], &[], &[0, 1]),
        (json!({"maxParallelUpgrades": 9}), &[], &[], &[0, 1, 2]),
        (json!({"maxParallelUpgrades": 0, "maxUnavailable": "25%"}), &[9], &[], &[0, 1]),
        (json!({"maxParallelUpgrades": 0, "maxUnavailable": "1%"}), &[], &[], &[0]),
        (json!({"maxParallelUpgrades": 0, "maxUnavailable": "4"}), &[0], &[], &[1, 2, 3]),
        (json!({"maxUnavailable": 0}), &[], &[5], &[]),
        (json!({"maxUnavailable": 2}), &[8, 9], &[], &[]),
        // A cordoned node makes nothing less available, but still takes a slot.
        (json!({"maxUnavailable": 1}), &[], &[5], &[5]),
        (json!({"maxUnavailable": 2}), &[], &[4, 5, 6], &[4]),
        (json!({"maxParallelUpgrades": 0, "maxUnavailable": 2}), &[], &[4, 5, 6], &[4, 5]),
    ];
    for (policy, not_ready, cordoned, started) in cases {
        let mut rig = Rig::new(10, policy.clone());
        not_ready.iter().for_each(|index| rig.hosts[*index].node.not_ready = true);
        cordoned.iter().for_each(|index| rig.hosts[*index].node.unschedulable = true);
        assert_eq!(rig.admitted(), started, "{policy}, {not_ready:?} not ready, {cordoned:?} cordoned");
    }
}

#[test]
fn a_patch_whose_result_is_unknown_holds_its_slot() {
    let mut rig = Rig::new(4, json!({}));
    rig.hosts[3].admitting = true;
    assert_eq!(rig.admitted(), [0; 0]);
    rig.hosts[3].admitting = false;
    assert_eq!(rig.admitted(), [0]);
}

#[test]
fn a_node_that_cannot_start_is_passed_over() {
    let mut rig = Rig::new(6, json!({"maxUnavailable": 3}));
    rig.hosts[0].label(keys::UPGRADE_SKIP, "true");
    rig.hosts[1].node.not_ready = true;
    rig.hosts[2].node.deleting = true;
    rig.hosts[3].label(keys::UPGRADE_STATE, "node-maintenance-required");
    let expected = [
        "queued/Skipped",
        "queued/NodeNotReady",
        "queued/NodeBeingRemoved",
        "node-maintenance/UnknownState",
        "*pod-restart/Restarting",
        "queued/WaitingForSlot",
    ];
    assert_eq!(rig.settle(), expected);
    assert_eq!((rig.tally.upgrading, rig.tally.waiting, rig.tally.slots), (1, 4, 0));
}

#[test]
fn each_domain_has_a_budget_of_its_own() {
    let topology = json!({"key": "rack", "maxUnavailable": 1});
    let mut rig =
        Rig::new(8, json!({"maxParallelUpgrades": 0, "maxUnavailable": "100%", "topology": topology}));
    for (host, rack) in rig.hosts.iter_mut().zip(["a", "a", "b", "b", "c", "c"]) {
        host.label("rack", rack);
    }
    rig.hosts[5].node.not_ready = true;
    assert_eq!(rig.admitted(), [0, 2, 6]);
    assert_eq!(rig.settle()[4], "queued/TopologyBudget");
}
