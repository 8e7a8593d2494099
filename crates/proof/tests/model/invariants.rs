//! The four main promises.

use gpu_driver_api::Reason;
use gpu_driver_proof::Fault::*;
use gpu_driver_proof::{CRASHING, DEFAULT, Fault, MISSING, NEW, OLD, Promise, Watch};
use serde_json::json;

use crate::search::Scenario;
use crate::search::Witness::{Finished, SharedFence, Tested, Waits};
use crate::{on, upgrade};

/// Both have a node that stays, besides `a`.
fn two_drivers() -> Vec<Fault> {
    vec![Create("blue"), Assign("b".into(), "blue"), on("d", Join)]
}

#[test]
fn the_budget_holds_when_replies_are_lost() {
    // An earlier node can reach the head of the queue while the patch of a later one is in doubt.
    Scenario {
        before: vec![ScaleDown("a".into(), true)],
        faults: vec![Crash, Stall(Watch::Nodes), ScaleDown("a".into(), false)],
        bad_network: true,
        depth: 2,
        witnesses: vec![Tested(Promise::Budget), Waits(Reason::WaitingForSlot), Finished],
        ..upgrade(2, json!({}))
    }
    .check();
}

#[test]
fn the_budget_counts_nodes_that_others_took_out() {
    Scenario {
        faults: vec![
            on("a", Uncordon),
            on("b", Cordon),
            Ready("b".into(), false),
            on("a", Leave),
            on("a", Reboot),
        ],
        witnesses: vec![Tested(Promise::Budget), Waits(Reason::TooManyUnavailable), Finished],
        ..upgrade(2, json!({"maxParallelUpgrades": 0}))
    }
    .check();
}

#[test]
fn no_driver_is_replaced_under_a_job() {
    Scenario {
        faults: vec![on("a", Job), on("a", Uncordon), Stall(Watch::Pods), Stall(Watch::Nodes)],
        depth: 3,
        witnesses: vec![Tested(Promise::Jobs), Waits(Reason::Evicting), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn a_shared_fence_hides_no_job() {
    Scenario {
        faults: vec![on("b", Job), Stall(Watch::Pods)],
        depth: 2,
        witnesses: vec![Tested(Promise::Jobs), SharedFence, Finished],
        ..upgrade(2, json!({"maxParallelUpgrades": 2, "maxUnavailable": 2}))
    }
    .check();
}

#[test]
fn a_restart_that_turns_into_an_upgrade_spares_jobs() {
    Scenario {
        before: vec![on("a", Job)],
        change: vec![Tune(DEFAULT)],
        faults: vec![Version(DEFAULT, NEW), Version(DEFAULT, OLD), Stall(Watch::Sets), Stall(Watch::Drivers)],
        depth: 2,
        witnesses: vec![Tested(Promise::Jobs), Finished],
        ..upgrade(1, json!({"drainOnRestart": false}))
    }
    .check();
}

#[test]
fn an_administrators_cordon_stays() {
    Scenario {
        faults: vec![on("a", Cordon), on("a", Uncordon), on("a", Claim), Stall(Watch::Nodes), Crash],
        bad_network: true,
        depth: 3,
        witnesses: vec![Tested(Promise::Cordons), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn the_operator_and_driver_manager_share_a_cordon() {
    Scenario {
        before: vec![on("a", Job), Version(DEFAULT, NEW)],
        change: vec![on("a", DeleteDriverPod)],
        faults: vec![
            Switch(DEFAULT, "autoUpgrade", true),
            Version(DEFAULT, OLD),
            on("a", Cordon),
            on("a", Uncordon),
        ],
        depth: 2,
        witnesses: vec![Tested(Promise::Cordons), Waits(Reason::Evicting), Finished],
        ..upgrade(1, json!({"autoUpgrade": false}))
    }
    .check();
}

#[test]
fn a_node_that_moves_never_has_two_drivers() {
    Scenario {
        before: two_drivers(),
        change: vec![Assign("a".into(), "blue")],
        faults: vec![Assign("a".into(), DEFAULT), Stall(Watch::Pods), on("a", DeleteDriverPod), on("a", Job)],
        witnesses: vec![Tested(Promise::OneDriver), Tested(Promise::Jobs), Finished],
        ..upgrade(2, json!({}))
    }
    .check();
}

#[test]
fn a_node_that_moves_as_its_driver_starts_never_has_two() {
    Scenario {
        before: two_drivers(),
        change: vec![Stall(Watch::Pods), on("a", DeleteDriverPod)],
        faults: vec![Assign("a".into(), "blue")],
        witnesses: vec![Tested(Promise::OneDriver), Tested(Promise::Jobs), Finished],
        ..upgrade(2, json!({}))
    }
    .check();
}

#[test]
fn a_deleted_driver_drains_its_nodes() {
    Scenario {
        before: vec![Create("blue"), on("a", Job)],
        change: vec![Delete(DEFAULT)],
        faults: vec![Crash, Stall(Watch::Pods), Stall(Watch::Nodes), on("a", Claim), Create(DEFAULT)],
        witnesses: vec![Tested(Promise::Jobs), Tested(Promise::Cordons), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn a_change_of_mind_in_any_state_is_no_dead_end() {
    let versions = [OLD, NEW, CRASHING, MISSING].map(|version| Version(DEFAULT, version));
    Scenario {
        before: vec![on("a", Job)],
        faults: [&versions[..], &[Switch(DEFAULT, "autoUpgrade", false), Retry(DEFAULT)]].concat(),
        slow: true,
        depth: 2,
        witnesses: vec![Waits(Reason::DriverCrashLooping), Waits(Reason::ImagePullFailed), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}
