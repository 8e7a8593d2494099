//! A driver that is not proven reaches only nodes with a slot.

use gpu_driver_api::Reason;
use gpu_driver_proof::Fault::*;
use gpu_driver_proof::{CRASHING, DEFAULT, NEW, OLD, Promise};
use serde_json::json;

use crate::search::Scenario;
use crate::search::Witness::{Finished, Tested, Waits};
use crate::{on, upgrade};

#[test]
fn a_node_that_joins_before_the_promotion_gets_the_proven_driver() {
    Scenario {
        before: vec![Version(DEFAULT, NEW)],
        // With "b" gone, only a "d" that has its driver can be what awaits the promotion.
        change: vec![on("d", Join), on("b", Leave)],
        witnesses: vec![Waits(Reason::DriverNotReady), Waits(Reason::AwaitingPromotion)],
        ..upgrade(2, json!({"canary": {"manual": true}}))
    }
    .check();
}

#[test]
fn a_bad_driver_stays_on_the_first_node() {
    Scenario {
        change: vec![Version(DEFAULT, CRASHING)],
        faults: vec![on("b", DeleteDriverPod), Version(DEFAULT, OLD)],
        witnesses: vec![Tested(Promise::Unproven), Waits(Reason::DriverCrashLooping), Finished],
        ..upgrade(2, json!({}))
    }
    .check();
}

#[test]
fn a_first_install_that_crashes_is_not_done_and_recovers() {
    Scenario {
        before: vec![Version(DEFAULT, CRASHING)],
        change: vec![on("a", Join)],
        faults: vec![Version(DEFAULT, OLD)],
        witnesses: vec![Waits(Reason::DriverCrashLooping), Tested(Promise::FirstInstall), Finished],
        ..upgrade(0, json!({}))
    }
    .check();
}
