//! What the demo promises, checked against the cluster and its recorded history.

use std::collections::BTreeSet;
use std::fmt;

use gpu_driver_api::Reason;
use gpu_driver_lab::{Gangs, History};

use super::fleet::Fleet;
use super::workload;
use super::{CORDONED_BY_ADMINISTRATOR, GPUS, MAX_UNAVAILABLE, NEW_VERSION, OLD_VERSION, POOLS};

pub(super) struct Finding {
    pub(super) holds: bool,
    text: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:6} {}", if self.holds { "ok" } else { "FAILED" }, self.text)
    }
}

pub(super) fn finding(holds: bool, text: String) -> Finding {
    Finding { holds, text }
}

fn all_run(fleet: &Fleet, version: &str) -> Finding {
    let (running, total) = (fleet.nodes.iter().filter(|node| node.runs(version)).count(), fleet.nodes.len());
    finding(running == total, format!("{running} of {total} nodes run driver {version}"))
}

pub(super) fn of_upgrade(fleet: &Fleet, history: &History) -> Vec<Finding> {
    let restarts = history.driver_deletions.len();
    vec![
        all_run(fleet, NEW_VERSION),
        finding(restarts == fleet.nodes.len(), format!("{restarts} driver pods were replaced")),
    ]
}

pub(super) fn of_rollback(fleet: &Fleet, history: &History) -> Vec<Finding> {
    let mut disturbed: BTreeSet<&str> = history.ever_cordoned.iter().map(String::as_str).collect();
    disturbed.remove(CORDONED_BY_ADMINISTRATOR);
    disturbed.extend(history.driver_deletions.iter().map(|deletion| deletion.node.as_str()));
    let asked = fleet.driver["spec"]["version"].as_str().unwrap_or_default();
    vec![
        finding(
            asked == NEW_VERSION,
            format!("the spec still asks for {asked}; the rollout is {}", fleet.phase()),
        ),
        all_run(fleet, OLD_VERSION),
        finding(
            (1..=POOLS).contains(&disturbed.len()),
            format!(
                "nodes disturbed, at most one canary for each OS: {}",
                Vec::from_iter(disturbed).join(", ")
            ),
        ),
    ]
}

/// Each job's count, as in `train-0 1, train-1 0`.
pub(super) fn interruptions(gangs: &Gangs) -> String {
    let counts = gangs.restarts_by_job().into_iter().map(|(job, count)| format!("{job} {count}"));
    Vec::from_iter(counts).join(", ")
}

pub(super) fn of_jobs(gangs: &Gangs) -> Finding {
    finding(
        gangs.restarts().iter().all(|count| *count <= 1),
        format!("interruptions, at most one for each training job: {}", interruptions(gangs)),
    )
}

/// What was seen of a lost GPU during the rollout. After the rollback the cluster no longer shows it.
#[derive(Default)]
pub(super) struct LostGpu {
    blocker: Option<String>,
    short_in_service: BTreeSet<String>,
}

impl LostGpu {
    pub(super) fn look(&mut self, fleet: &Fleet) {
        self.blocker = self.blocker.take().or_else(|| fleet.blocker(Reason::GpusMissing));
        let short = fleet.nodes.iter().filter(|node| (1..GPUS as usize).contains(&node.gpus));
        self.short_in_service.extend(short.filter(|node| !node.cordoned).map(|node| node.name.clone()));
    }

    pub(super) fn findings(&self) -> [Finding; 2] {
        let (blocker, short) = (self.blocker.as_deref(), self.short_in_service.len());
        [
            finding(blocker.is_some(), format!("status named the lost GPU: {}", blocker.unwrap_or("never"))),
            finding(short == 0, format!("{short} nodes were in service with a GPU missing")),
        ]
    }
}

/// Each GPU is to count as `instances`.
pub(super) fn of_gpus(fleet: &Fleet, instances: usize) -> Vec<Finding> {
    let names = |wanted| fleet.components().filter(move |(_, it)| *it == wanted).map(|(name, _)| name);
    let ready = Vec::from_iter(names(true));
    let offering = fleet.nodes.iter().filter(|node| node.gpus > 0).count();
    let gpus: usize = fleet.nodes.iter().map(|node| node.gpus).sum();
    let host = fleet.nodes.iter().find(|node| Some(&node.name) == fleet.serving_on.as_ref());
    let place = host.map_or("no node".into(), |node| format!("{}, with driver {}", node.name, node.tag));
    vec![
        finding(
            !ready.is_empty() && names(false).count() == 0,
            format!("components ready on every node: {}", ready.join(", ")),
        ),
        finding(
            gpus == fleet.nodes.len() * GPUS as usize * instances,
            format!("{offering} nodes offer {gpus} GPUs"),
        ),
        finding(host.is_some(), format!("the pod of {} has a GPU on {place}", workload::NAME)),
    ]
}

pub(super) fn of_safety(fleet: &Fleet, history: &History) -> Vec<Finding> {
    let total = fleet.nodes.len();
    let cordoned: Vec<_> =
        fleet.nodes.iter().filter(|node| node.cordoned).map(|node| node.name.as_str()).collect();
    let (peak, under_jobs) = (history.peak_unavailable, history.drivers_replaced_under_jobs().len());
    vec![
        finding(
            peak <= MAX_UNAVAILABLE,
            format!(
                "at most {peak} of {total} nodes were unavailable at once; the budget is {MAX_UNAVAILABLE}"
            ),
        ),
        finding(under_jobs == 0, format!("{under_jobs} drivers were replaced under a GPU job")),
        finding(
            !history.ever_uncordoned.contains(CORDONED_BY_ADMINISTRATOR),
            format!("the administrator's cordon on {CORDONED_BY_ADMINISTRATOR} was never lifted"),
        ),
        finding(cordoned == [CORDONED_BY_ADMINISTRATOR], format!("cordoned now: {}", cordoned.join(", "))),
    ]
}
