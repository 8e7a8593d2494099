//! How often a forecast interrupts each job.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_model::Pod;
use serde::Serialize;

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

/// The jobs that have lost pods, by name and kind.
#[derive(Default)]
pub(super) struct Interruptions(BTreeMap<(String, String), JobPlan>);

impl Interruptions {
    /// Notes the eviction of a pod. `labels` are those of the policy that name a job.
    pub(super) fn add(&mut self, pod: &Pod, labels: &[String], wave: Option<usize>) {
        let Some(job) = pod.job(labels) else { return };
        let key = (format!("{}/{}", job.namespace, job.name), job.kind.to_owned());
        let job = self.0.entry(key).or_insert_with_key(|(name, kind)| JobPlan {
            name: name.clone(),
            kind: kind.clone(),
            interruptions: 0,
            waves: BTreeSet::new(),
            nodes: BTreeSet::new(),
        });
        job.waves.extend(wave);
        job.nodes.insert(pod.node.clone());
        // A node that had failed before is in no wave, and may evict all the same.
        job.interruptions = job.waves.len().max(1);
    }

    pub(super) fn into_plans(self) -> Vec<JobPlan> {
        self.0.into_values().collect()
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
