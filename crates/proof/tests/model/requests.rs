//! What a person asks of a rollout.

use gpu_driver_api::{Reason, keys};
use gpu_driver_proof::Fault::*;
use gpu_driver_proof::{DEFAULT, OLD, Promise, Watch};
use serde_json::json;

use crate::search::Scenario;
use crate::search::Witness::{Finished, Tested, Waits};
use crate::{on, upgrade};

#[test]
fn abort() {
    Scenario {
        faults: vec![Ask(DEFAULT, keys::ABORT)],
        witnesses: vec![Tested(Promise::Abort), Tested(Promise::Rollback), Tested(Promise::Trail), Finished],
        // The search stores a rollout, and so its ID, only with canaries or rollbacks.
        ..upgrade(2, json!({"canary": {}}))
    }
    .check();
}

#[test]
fn expedite_and_revert() {
    Scenario {
        faults: vec![Ask(DEFAULT, keys::EXPEDITE), Version(DEFAULT, OLD)],
        depth: 2,
        witnesses: vec![Tested(Promise::Budget), Waits(Reason::OutsideWindow), Finished],
        ..upgrade(1, json!({"windows": [{"start": "01:00", "end": "01:02"}], "onFailure": "Halt"}))
    }
    .check();
}

#[test]
fn named_nodes_and_a_pause() {
    Scenario {
        faults: vec![on("b", Name), PauseByAnnotation(DEFAULT, true), Stall(Watch::Drivers)],
        witnesses: vec![Tested(Promise::NamedFirst), Waits(Reason::Paused), Finished],
        ..upgrade(2, json!({}))
    }
    .check();
}

#[test]
fn canary_selector() {
    Scenario {
        faults: vec![on("a", Name)],
        witnesses: vec![Tested(Promise::CanarySelector), Finished],
        ..upgrade(2, json!({"canary": {"nodeSelector": {keys::HOSTNAME: "b"}}}))
    }
    .check();
}
