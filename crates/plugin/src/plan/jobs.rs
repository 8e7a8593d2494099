//! How often a forecast interrupts each job.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpu_driver_decide::{NodeReport, ResourceId};
use serde::Serialize;

use super::NodePlan;
use crate::Snapshot;
use crate::output::{Page, Tone};

/// One job that a [`Plan`](super::Plan) evicts pods of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct JobPlan {
    /// Its `namespace/name`.
    pub name: String,
    /// What it is, such as `JobSet`, or the key of the label that names it.
    pub kind: String,
    /// In how many waves it loses a pod, if it comes back to the nodes that it is on now.
    pub interruptions: usize,
    /// Those waves.
    pub waves: BTreeSet<usize>,
    /// The nodes that it is evicted from.
    pub nodes: BTreeSet<String>,
}

/// The name and kind of each pod's job, by the pod's `namespace/name`.
pub(super) struct JobsOfPods(HashMap<String, (String, String)>);

impl JobsOfPods {
    /// Call this while the pods are still there.
    pub(super) fn new(snapshot: &mut Snapshot, now: jiff::Timestamp) -> Self {
        let reports: Vec<NodeReport> = snapshot.cluster.explain(now);
        let labels: BTreeMap<ResourceId, Vec<String>> =
            snapshot.drivers().filter_map(|driver| Some((driver.id, driver.policy.jobs?.labels?))).collect();
        let mut jobs = HashMap::new();
        for report in reports {
            let labels =
                report.upgraded_by.and_then(|driver| labels.get(&driver)).map_or(&[][..], Vec::as_slice);
            for pod in snapshot.pods_on(&report.name) {
                if let Some(job) = pod.job(labels) {
                    jobs.insert(pod.path(), (format!("{}/{}", job.namespace, job.name), job.kind.into()));
                }
            }
        }
        Self(jobs)
    }

    pub(super) fn interrupted_by(&self, nodes: &[NodePlan]) -> Vec<JobPlan> {
        let mut jobs = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
        for node in nodes {
            for job in node.evicts.iter().filter_map(|pod| self.0.get(pod)) {
                let (waves, nodes) = jobs.entry(job.clone()).or_default();
                waves.extend(node.wave);
                nodes.insert(node.name.clone());
            }
        }
        let plan = |((name, kind), (waves, nodes)): (_, (BTreeSet<_>, _))| {
            // A node that had failed before is in no wave, and may evict all the same.
            JobPlan { name, kind, interruptions: waves.len().max(1), waves, nodes }
        };
        jobs.into_iter().map(plan).collect()
    }
}

pub(super) fn write_table(jobs: &[JobPlan], page: &mut Page) {
    if jobs.is_empty() {
        return;
    }
    let rows = jobs.iter().map(|job| {
        let waves: Vec<_> = job.waves.iter().map(ToString::to_string).collect();
        let cells = [
            job.name.clone(),
            job.kind.clone(),
            job.nodes.len().to_string(),
            job.interruptions.to_string(),
            waves.join(", "),
        ];
        (if job.interruptions > 1 { Tone::Busy } else { Tone::Plain }, cells)
    });
    page.gap();
    page.table(["JOB", "KIND", "NODES", "INTERRUPTIONS", "IN WAVES"], rows.collect());
}
