//! Reboots, repairs, layouts and switches pass the same gate as a driver.

use gpu_driver_api::{Reason, keys};
use gpu_driver_proof::Fault::*;
use gpu_driver_proof::{DEFAULT, NEW, OLD, Promise, Watch};
use serde_json::json;

use crate::search::Scenario;
use crate::search::Witness::{Finished, Tested, Waits};
use crate::{on, upgrade};

#[test]
fn a_node_reboots_once_and_only_when_it_is_empty() {
    Scenario {
        change: vec![on("a", AskReboot)],
        faults: vec![
            on("a", Job),
            Stall(Watch::Pods),
            Stall(Watch::Nodes),
            Crash,
            Version(DEFAULT, NEW),
            on("a", Cordon),
        ],
        bad_network: true,
        depth: 2,
        witnesses: vec![
            Tested(Promise::Maintenance),
            Tested(Promise::OneReboot),
            Waits(Reason::Rebooting),
            Finished,
        ],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn reboots_keep_to_the_budget_and_the_pause() {
    Scenario {
        change: vec![on("a", AskReboot), on("b", AskReboot)],
        faults: vec![Switch(DEFAULT, "paused", true), Stall(Watch::Nodes), Crash],
        witnesses: vec![Tested(Promise::Budget), Waits(Reason::Paused), Finished],
        ..upgrade(2, json!({}))
    }
    .check();
}

#[test]
fn a_sick_gpu_is_reset_on_an_empty_node_that_nobody_else_has_claimed() {
    Scenario {
        before: vec![Component("toolkit", OLD), Component("validator", OLD), on("a", Job)],
        change: vec![on("a", Xid)],
        faults: vec![on("a", Job), Quarantine("a".into(), true), Stall(Watch::Pods), Crash],
        witnesses: vec![
            Tested(Promise::Maintenance),
            Waits(Reason::Repairing),
            Waits(Reason::NodeClaimed),
            Finished,
        ],
        ..upgrade(1, json!({"repair": {}}))
    }
    .check();
}

#[test]
fn a_layout_is_granted_only_to_an_empty_node() {
    let layout = |name| Label("a".into(), keys::MIG_CONFIG, name);
    Scenario {
        before: vec![on("a", MigCapable), Component("migManager", OLD)],
        change: vec![layout("all-1g.10gb")],
        faults: vec![on("a", Job), layout("all-3g.40gb"), Stall(Watch::Pods), Crash],
        depth: 2,
        witnesses: vec![Tested(Promise::Maintenance), Waits(Reason::Partitioning), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn a_node_loses_its_driver_to_machines_only_when_it_is_empty() {
    let workload = |name| Label("a".into(), keys::WORKLOAD, name);
    Scenario {
        before: vec![Component("sandboxWorkloads", OLD), on("a", Job)],
        change: vec![workload("vm-passthrough")],
        faults: vec![on("a", Job), workload("container"), Stall(Watch::Pods), Crash],
        witnesses: vec![Tested(Promise::Jobs), Waits(Reason::Evicting), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}
