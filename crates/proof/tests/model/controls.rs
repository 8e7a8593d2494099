//! The controls of a rollout. Each must be seen to hold a node back, and to let one through.

use gpu_driver_api::Reason;
use gpu_driver_proof::Fault::*;
use gpu_driver_proof::{CRASHING, DEFAULT, MISSING, NEW, OLD, Promise, RACK, Watch};
use serde_json::json;

use crate::search::Scenario;
use crate::search::Witness::{Finished, Tested, Waits};
use crate::{on, upgrade};

#[test]
fn paused() {
    Scenario {
        faults: vec![
            Switch(DEFAULT, "paused", true),
            Switch(DEFAULT, "paused", false),
            Stall(Watch::Drivers),
        ],
        witnesses: vec![Tested(Promise::Paused), Waits(Reason::Paused), Finished],
        ..upgrade(2, json!({}))
    }
    .check();
}

#[test]
fn windows() {
    Scenario {
        slow: true,
        witnesses: vec![Tested(Promise::Windows), Waits(Reason::OutsideWindow), Finished],
        ..upgrade(2, json!({"windows": [{"start": "01:00", "end": "01:02"}]}))
    }
    .check();
}

#[test]
fn canary() {
    let canary = json!({"nodes": 1, "soakSeconds": 600, "manual": true});
    Scenario {
        faults: vec![Promote(DEFAULT), Stall(Watch::Drivers), Ready("a".into(), false), on("a", Leave)],
        witnesses: vec![Tested(Promise::Canary), Waits(Reason::AwaitingPromotion), Finished],
        ..upgrade(2, json!({"canary": canary, "maxParallelUpgrades": 2, "maxUnavailable": 2}))
    }
    .check();
}

#[test]
fn max_failed_nodes() {
    Scenario {
        change: vec![Version(DEFAULT, CRASHING)],
        faults: vec![Version(DEFAULT, NEW)],
        depth: 0,
        witnesses: vec![Tested(Promise::MaxFailed), Waits(Reason::Halted)],
        ..upgrade(3, json!({"maxFailedNodes": 1, "maxUnavailable": 3}))
    }
    .check();
}

#[test]
fn rollback() {
    Scenario {
        change: vec![Version(DEFAULT, CRASHING)],
        faults: vec![Stall(Watch::Drivers), Retry(DEFAULT), Version(DEFAULT, OLD)],
        depth: 0,
        witnesses: vec![Tested(Promise::Rollback), Waits(Reason::DriverCrashLooping), Finished],
        ..upgrade(2, json!({"onFailure": "Rollback", "canary": {}}))
    }
    .check();
}

#[test]
fn pre_pull() {
    Scenario {
        faults: vec![
            Version(DEFAULT, MISSING),
            Version(DEFAULT, NEW),
            Stall(Watch::Pods),
            Stall(Watch::Sets),
        ],
        witnesses: vec![Tested(Promise::PrePull), Waits(Reason::ImagePullFailed), Finished],
        ..upgrade(1, json!({"prePull": true}))
    }
    .check();
}

#[test]
fn idle_first() {
    Scenario {
        before: vec![on("a", Job)],
        faults: vec![on("a", JobsEnd), on("b", Job)],
        witnesses: vec![Tested(Promise::IdleFirst), Waits(Reason::WaitingForSlot), Finished],
        ..upgrade(2, json!({"order": "IdleFirst"}))
    }
    .check();
}

#[test]
fn wait_for_idle() {
    Scenario {
        before: vec![on("a", Job)],
        faults: vec![on("a", JobsEnd), on("a", Job), Stall(Watch::Pods), Version(DEFAULT, OLD)],
        witnesses: vec![Tested(Promise::WaitForIdle), Waits(Reason::WaitingForIdle), Finished],
        ..upgrade(1, json!({"order": "IdleFirst", "waitForIdleSeconds": 900}))
    }
    .check();
}

#[test]
fn topology() {
    let topology = json!({"key": RACK, "maxUnavailable": 1});
    Scenario {
        faults: vec![on("a", Uncordon), on("b", Cordon)],
        bad_network: true,
        witnesses: vec![Tested(Promise::Topology), Waits(Reason::TopologyBudget), Finished],
        ..upgrade(2, json!({"topology": topology, "maxParallelUpgrades": 2, "maxUnavailable": 2}))
    }
    .check();
}

#[test]
fn drain_on_restart() {
    Scenario {
        change: vec![Tune(DEFAULT)],
        faults: vec![on("a", Job), Stall(Watch::Pods)],
        depth: 2,
        witnesses: vec![Tested(Promise::DrainOnRestart), Waits(Reason::Evicting), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn autoscalers() {
    Scenario {
        faults: vec![on("a", Guard), ScaleDown("a".into(), true), Stall(Watch::Nodes), Version(DEFAULT, OLD)],
        depth: 2,
        witnesses: vec![Tested(Promise::Guards), Tested(Promise::ScaleDown), Waits(Reason::NodeBeingRemoved)],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn startup_taint() {
    Scenario {
        change: vec![on("b", Join)],
        faults: vec![Version(DEFAULT, CRASHING), Stall(Watch::Pods), Discovered("b".into(), false)],
        witnesses: vec![Tested(Promise::StartupTaint), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}
