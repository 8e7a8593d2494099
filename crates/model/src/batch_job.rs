//! Whether a Job of `batch/v1` would survive the eviction of its pods.

use std::collections::BTreeMap;

use gpu_driver_api::Reason;
use serde::Deserialize;

use crate::eviction::Obstacle;
use crate::meta::Meta;
use crate::{Named, Pod};

const DEFAULT_BACKOFF_LIMIT: u32 = 6;
/// How an evicted container ends: by SIGTERM, or by SIGKILL after its grace period.
const EXIT_CODES: [i32; 2] = [143, 137];

/// What decisions need of a Job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire")]
#[non_exhaustive]
pub struct BatchJob {
    /// Its name.
    pub name: String,
    /// Its namespace.
    pub namespace: String,
    /// The version of this copy.
    pub resource_version: String,
    /// Whether it has completed or failed.
    pub is_finished: bool,
    on_eviction: OnEviction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum OnEviction {
    #[default]
    Retries,
    FailsByPolicy,
    RunsOutOfRetries,
    /// Each index may fail this often.
    RetriesIndex(u32),
}

impl BatchJob {
    /// Whether an eviction does the same to both.
    pub fn is_as_fragile_as(&self, other: &Self) -> bool {
        (self.on_eviction, self.is_finished) == (other.on_eviction, other.is_finished)
    }
}

/// The cluster's Jobs that have not finished, by namespace and name.
#[derive(Clone, Debug, Default)]
pub struct BatchJobs(BTreeMap<(String, String), BatchJob>);

impl BatchJobs {
    /// The Job that owns `pod`, if evicting the pod would fail it. One that is not known might.
    pub fn obstacle(&self, pod: &Pod) -> Option<Obstacle> {
        let (name, index_failures) = pod.batch_job()?;
        let cause = match self.0.get(&(pod.namespace.clone(), name.into())).map(|job| job.on_eviction) {
            Some(OnEviction::Retries) => return None,
            Some(OnEviction::RetriesIndex(limit)) if index_failures < limit => return None,
            Some(OnEviction::RetriesIndex(_)) => "which has no retry left for its index",
            Some(OnEviction::RunsOutOfRetries) => "whose backoffLimit leaves too few retries",
            Some(OnEviction::FailsByPolicy) => "whose podFailurePolicy would fail it",
            None => "whose retries are not known",
        };
        let cause = format!("belongs to Job {name}, {cause}");
        Some(Obstacle { pod: pod.path(), reason: Reason::JobWouldFail, cause })
    }
}

impl crate::Mirror<BatchJob> for BatchJobs {
    fn copy_of(&self, job: &BatchJob) -> Option<&BatchJob> {
        self.0.get(&(job.namespace.clone(), job.name.clone()))
    }

    fn put(&mut self, job: BatchJob) {
        if job.is_finished {
            self.delete(&job);
        } else {
            self.0.insert((job.namespace.clone(), job.name.clone()), job);
        }
    }

    fn delete(&mut self, job: &BatchJob) {
        self.0.remove(&(job.namespace.clone(), job.name.clone()));
    }

    fn replace_all(&mut self, all: Vec<BatchJob>) {
        self.0.clear();
        all.into_iter().for_each(|job| self.put(job));
    }
}

impl Named for BatchJob {
    fn key(&self) -> (&str, &str) {
        (&self.namespace, &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}

wire_objects! {
    Wire { metadata: Meta, spec: Spec, status: Status }
    Spec { backoff_limit: Option<u32>, backoff_limit_per_index: Option<u32>, pod_failure_policy: Policy }
    Policy { rules: Vec<Rule> }
    Rule { action: String, on_exit_codes: Option<ExitCodes>, on_pod_conditions: Option<Vec<Condition>> }
    ExitCodes { operator: String, values: Vec<i32> }
    Condition { r#type: String, status: String }
    Status { active: u32, failed: u32, conditions: Vec<Condition> }
}

impl Rule {
    fn matches_eviction(&self, exit_code: i32) -> bool {
        let is_disruption =
            |it: &Condition| it.r#type == "DisruptionTarget" && ["", "True"].contains(&&*it.status);
        self.on_pod_conditions.iter().flatten().any(is_disruption)
            || self
                .on_exit_codes
                .as_ref()
                .is_some_and(|it| it.values.contains(&exit_code) == (it.operator == "In"))
    }
}

/// The first rule that matches decides. Without one, each evicted pod counts as a failure, and a rollout comes to
/// all of a Job's pods.
fn on_eviction(spec: &Spec, status: &Status) -> OnEviction {
    let actions = EXIT_CODES.map(|code| {
        let rule = spec.pod_failure_policy.rules.iter().find(|rule| rule.matches_eviction(code));
        rule.map_or("Count", |rule| &rule.action)
    });
    let limit = spec
        .backoff_limit
        .unwrap_or(spec.backoff_limit_per_index.map_or(DEFAULT_BACKOFF_LIMIT, |_| u32::MAX));
    if actions.iter().any(|action| action.starts_with("Fail")) {
        OnEviction::FailsByPolicy
    } else if actions == ["Ignore"; 2] {
        OnEviction::Retries
    } else if status.failed.saturating_add(status.active.max(1)) > limit {
        OnEviction::RunsOutOfRetries
    } else {
        spec.backoff_limit_per_index.map_or(OnEviction::Retries, OnEviction::RetriesIndex)
    }
}

impl From<Wire> for BatchJob {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        let ends = |it: &Condition| ["Complete", "Failed"].contains(&&*it.r#type) && it.status == "True";
        Self {
            is_finished: status.conditions.iter().any(ends),
            on_eviction: on_eviction(&spec, &status),
            name: metadata.name,
            namespace: metadata.namespace,
            resource_version: metadata.resource_version,
        }
    }
}
