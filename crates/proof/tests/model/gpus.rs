//! The checks of a node's GPUs. Each must be seen to fail a node, and to let one through.

use gpu_driver_api::Reason;
use gpu_driver_proof::Fault::*;
use gpu_driver_proof::{DEFAULT, FAULTY, LOSSY, MARK, OLD, Promise, UNSOUND, Watch};
use serde_json::json;

use crate::search::Scenario;
use crate::search::Witness::{Finished, Tested, Waits};
use crate::{on, upgrade};

#[test]
fn a_driver_that_loses_a_gpu_is_rolled_back() {
    Scenario {
        before: vec![on("a", Plugin)],
        change: vec![Version(DEFAULT, LOSSY)],
        faults: vec![Stall(Watch::Nodes), Retry(DEFAULT), Crash],
        witnesses: vec![Tested(Promise::GpusWork), Waits(Reason::GpusMissing), Finished],
        ..upgrade(1, json!({"onFailure": "Rollback"}))
    }
    .check();
}

#[test]
fn tests_pass_on_the_driver_that_a_node_returns_with() {
    let tests = ["one", "two"].map(|name| json!({"name": name, "image": "test"}));
    Scenario {
        before: vec![on("a", Plugin)],
        faults: vec![Version(DEFAULT, UNSOUND), Stall(Watch::Pods), Crash],
        witnesses: vec![Tested(Promise::GpusWork), Waits(Reason::TestFailed), Finished],
        ..upgrade(1, json!({"validation": {"tests": tests}}))
    }
    .check();
}

#[test]
fn an_unhealthy_canary_stays_out() {
    let policy = json!({"validation": {"unhealthyConditions": [FAULTY]}, "canary": {"soakSeconds": 60}});
    Scenario {
        faults: vec![Unhealthy("a".into(), true), Unhealthy("a".into(), false)],
        depth: 2,
        witnesses: vec![Tested(Promise::GpusWork), Waits(Reason::NodeUnhealthy), Finished],
        ..upgrade(1, policy)
    }
    .check();
}

#[test]
fn marks_last_from_cordon_to_release() {
    let marks = json!({"labels": {MARK: "true"}, "annotations": {MARK: "true"}});
    Scenario {
        faults: vec![on("a", OwnMark), Ready("a".into(), false), Version(DEFAULT, OLD), Stall(Watch::Nodes)],
        depth: 2,
        witnesses: vec![Tested(Promise::Marks), Finished],
        ..upgrade(1, json!({"whileUpgrading": marks}))
    }
    .check();
}
