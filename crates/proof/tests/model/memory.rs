//! What a rollout remembers, and what it leaves alone.

use gpu_driver_api::{Reason, keys};
use gpu_driver_proof::Fault::*;
use gpu_driver_proof::{CRASHING, DEFAULT, NEW, Promise};
use serde_json::json;

use crate::search::Scenario;
use crate::search::Witness::{Finished, Tested, Waits};
use crate::{on, upgrade};

#[test]
fn a_driver_that_crashes_after_a_release_goes_no_further() {
    Scenario {
        faults: vec![on("a", CrashDriver)],
        witnesses: vec![Tested(Promise::Remembers), Waits(Reason::FailedInService), Finished],
        ..upgrade(2, json!({"onFailure": "Rollback"}))
    }
    .check();
}

#[test]
fn a_node_that_is_lost_with_the_new_driver_counts_against_it() {
    Scenario {
        change: vec![Version(DEFAULT, CRASHING)],
        faults: vec![on("a", Leave)],
        witnesses: vec![Waits(Reason::Halted)],
        ..upgrade(2, json!({"onFailure": "Halt"}))
    }
    .check();
}

#[test]
fn an_abort_outlasts_new_pods() {
    Scenario {
        before: vec![Switch(DEFAULT, "paused", true), Version(DEFAULT, NEW)],
        change: vec![Ask(DEFAULT, keys::ABORT), Switch(DEFAULT, "paused", false)],
        faults: vec![Tune(DEFAULT)],
        witnesses: vec![Waits(Reason::Halted), Finished],
        ..upgrade(1, json!({"onFailure": "Halt"}))
    }
    .check();
}

#[test]
fn a_pause_gives_back_a_node_that_has_lost_no_pod() {
    Scenario {
        before: vec![on("a", Job)],
        faults: vec![Switch(DEFAULT, "paused", true)],
        witnesses: vec![Tested(Promise::GivenBack), Waits(Reason::Paused), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}

#[test]
fn a_faulty_node_goes_last() {
    Scenario {
        before: vec![on("a", LoseGpu), on("b", Job)],
        depth: 0,
        witnesses: vec![Tested(Promise::FaultyLast), Waits(Reason::AlreadyUnhealthy), Finished],
        ..upgrade(2, json!({}))
    }
    .check();
}

#[test]
fn a_node_in_quarantine_stays_cordoned() {
    Scenario {
        faults: vec![Quarantine("a".into(), true), Quarantine("a".into(), false)],
        depth: 2,
        witnesses: vec![Tested(Promise::Claims), Waits(Reason::NodeClaimed), Finished],
        ..upgrade(1, json!({}))
    }
    .check();
}
