//! The nodes of one job or group go at once, whatever comes between their cordons.

use gpu_driver_api::Reason;
use gpu_driver_proof::Fault::*;
use gpu_driver_proof::{DEFAULT, JOB, OLD, Promise, RACK};
use serde_json::json;

use crate::search::Scenario;
use crate::search::Witness::{Finished, Tested, Waits};
use crate::{on, upgrade};

#[test]
fn a_job_is_cordoned_whole_before_it_is_evicted() {
    Scenario {
        before: vec![on("a", JobPod), on("b", JobPod)],
        faults: vec![Crash],
        bad_network: true,
        witnesses: vec![Tested(Promise::WholeJob), Waits(Reason::WaitingForGroup), Finished],
        ..upgrade(2, json!({"maxParallelUpgrades": 2, "maxUnavailable": 2, "jobs": {"labels": [JOB]}}))
    }
    .check();
}

#[test]
fn a_free_slot_splits_no_job() {
    Scenario {
        before: vec![on("a", JobPod), on("b", JobPod)],
        depth: 0,
        witnesses: vec![Tested(Promise::IdleFirst), Tested(Promise::WholeJob), Finished],
        ..upgrade(3, json!({"maxParallelUpgrades": 2, "maxUnavailable": 2, "jobs": {"labels": [JOB]}}))
    }
    .check();
}

#[test]
fn a_group_goes_together() {
    Scenario {
        before: vec![on("a", Job)],
        faults: vec![Crash, on("b", BareJob), Ready("b".into(), false)],
        witnesses: vec![Tested(Promise::Together), Waits(Reason::GroupBlocked), Finished],
        ..upgrade(2, json!({"maxParallelUpgrades": 2, "maxUnavailable": 2, "together": {"key": RACK}}))
    }
    .check();
}

#[test]
fn a_node_that_cannot_be_emptied_stays_in_service_and_steers_jobs_away() {
    Scenario {
        before: vec![on("a", BareJob)],
        faults: vec![on("a", JobsEnd), Version(DEFAULT, OLD)],
        witnesses: vec![
            Tested(Promise::StaysInService),
            Tested(Promise::Steering),
            Waits(Reason::UnmanagedPod),
            Finished,
        ],
        ..upgrade(1, json!({}))
    }
    .check();
}
