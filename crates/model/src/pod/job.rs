//! Which pods work together as one job, and which are replicas that can stand in for each other.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU64;

use crate::meta::{Meta, Owner};

/// Each kind of job, with the label that names one. The first that a pod has counts: a controller's job
/// comes before a scheduler's pod group, of which it may have several.
const JOB_LABELS: [(&str, &str); 8] = [
    ("JobSet", "jobset.sigs.k8s.io/jobset-name"),
    ("Kubeflow job", "training.kubeflow.org/job-name"),
    ("RayCluster", "ray.io/cluster"),
    ("Volcano job", "volcano.sh/job-name"),
    ("Kueue pod group", "kueue.x-k8s.io/pod-group-name"),
    ("PodGroup", "scheduling.x-k8s.io/pod-group"),
    ("PodGroup", "pod-group.scheduling.sigs.k8s.io"),
    ("PodGroup", "pod-group.scheduling.sigs.k8s.io/name"),
];
/// The same for schedulers that name a pod group in an annotation.
const JOB_ANNOTATIONS: [(&str, &str); 3] = [
    ("Kueue pod group", "kueue.x-k8s.io/pod-group-name"),
    ("PodGroup", "scheduling.k8s.io/group-name"),
    ("PodGroup", "pod-group-name"),
];
const INDEX_FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
/// Each group of a LeaderWorkerSet restarts by itself, so each is a job, and the groups are replicas.
const WORKER_SET: &str = "leaderworkerset.sigs.k8s.io/name";
const WORKER_GROUP: &str = "leaderworkerset.sigs.k8s.io/group-index";
/// An annotation on the pods of an Indexed Job, and since Kubernetes 1.28 a label too.
const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

/// Pods that work together, so that all lose their work when one of them goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Job<'a> {
    /// The namespace of its pods.
    pub namespace: &'a str,
    /// Its name.
    pub name: &'a str,
    /// What it is, such as `JobSet`, or the key of the label that names it.
    pub kind: &'a str,
}

impl fmt::Display for Job<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

/// What a pod is a part of. It is worked out once, when the pod is read, and is small since every pod has it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Membership {
    /// The kind and the name.
    pub(super) job: Option<Box<(&'static str, String)>>,
    pub(super) replica_of: Option<NonZeroU64>,
    pub(super) batch_job: Option<Box<(String, u32)>>,
}

impl Membership {
    pub(super) fn of(metadata: &Meta) -> Self {
        let owner = metadata.owner_references.iter().find(|owner| owner.controller);
        let replicated = owner.filter(|owner| ["ReplicaSet", "StatefulSet"].contains(&owner.kind.as_str()));
        let set = metadata.labels.get(WORKER_SET).or(replicated.map(|owner| owner.name.as_str()));
        let replica_of = set.and_then(|name| {
            let mut hasher = DefaultHasher::new();
            (&metadata.namespace, name).hash(&mut hasher);
            NonZeroU64::new(hasher.finish())
        });
        let batch_job =
            owner.filter(|owner| owner.kind == "Job" && owner.api_version == "batch/v1").map(|job| {
                let failures = metadata.annotations.get(INDEX_FAILURES).and_then(|count| count.parse().ok());
                Box::new((job.name.clone(), failures.unwrap_or(0)))
            });
        Self { job: job_of(metadata, owner).map(Box::new), replica_of, batch_job }
    }
}

fn job_of(metadata: &Meta, owner: Option<&Owner>) -> Option<(&'static str, String)> {
    let label = |key| metadata.labels.get(key).filter(|value| !value.is_empty());
    if let Some((set, group)) = label(WORKER_SET).zip(label(WORKER_GROUP)) {
        return Some(("LeaderWorkerSet group", format!("{set}-{group}")));
    }
    if let Some((kind, name)) = JOB_LABELS.iter().find_map(|(kind, key)| Some((*kind, label(key)?))) {
        return Some((kind, name.into()));
    }
    // Volcano gives the replicas of a Deployment one group, though each can do without the others.
    let is_replica = owner.is_some_and(|owner| owner.kind == "ReplicaSet");
    let annotation = |key| metadata.annotations.get(key).filter(|value| !value.is_empty() && !is_replica);
    if let Some((kind, name)) = JOB_ANNOTATIONS.iter().find_map(|(kind, key)| Some((*kind, annotation(key)?)))
    {
        return Some((kind, name.into()));
    }
    let is_indexed =
        metadata.annotations.contains(COMPLETION_INDEX) || metadata.labels.contains(COMPLETION_INDEX);
    owner.filter(|owner| owner.kind == "Job" && is_indexed).map(|owner| ("Job", owner.name.clone()))
}
