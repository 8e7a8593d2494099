//! Components restart through the gate, and come back with a new driver.

use gpu_driver_proof::Fault::*;
use gpu_driver_proof::{DEFAULT, NEW, OLD, Promise, Watch};
use serde_json::json;

use crate::search::Scenario;
use crate::search::Witness::{Finished, Tested};
use crate::{on, upgrade};

#[test]
fn toolkit_and_plugin_restart_in_turn_and_not_in_a_pause() {
    Scenario {
        before: vec![Component("toolkit", OLD), Component("devicePlugin", OLD)],
        change: vec![Component("toolkit", NEW), Component("devicePlugin", NEW)],
        faults: vec![Switch(DEFAULT, "paused", true), Crash, Stall(Watch::Pods)],
        witnesses: vec![Tested(Promise::OneComponent), Tested(Promise::ComponentsWait), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn the_mig_manager_waits_for_jobs() {
    Scenario {
        before: vec![on("a", MigCapable), Component("migManager", OLD), on("a", Job)],
        change: vec![Component("migManager", NEW)],
        faults: vec![on("a", JobsEnd), Version(DEFAULT, NEW)],
        witnesses: vec![Tested(Promise::ComponentsSpareJobs), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn a_driver_upgrade_ends_with_its_components_back() {
    Scenario {
        before: vec![Component("toolkit", OLD), Component("validator", OLD), on("a", Job)],
        faults: vec![Component("toolkit", NEW), Crash],
        witnesses: vec![Tested(Promise::Jobs), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}
