//! The record of an upgrade that is kept on its node, so that a restarted planner can carry on.

use gpu_driver_api::{Reason, Remedy, UpgradeState};
use gpu_driver_model::{Node, NodePatch};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Deserializer, Serialize};

use crate::keys::Keys;
use crate::task::{Task, TaskRecord};

/// The JSON in the annotation [`Keys::progress`]. Fields may be added, with defaults, but never changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Progress {
    /// When the node entered its state. Deadlines count from here.
    pub(crate) since: Timestamp,
    /// When the node left the queue and was cordoned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) started: Option<Timestamp>,
    /// When the node was tainted so that its jobs end and no new ones come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tainted: Option<Timestamp>,
    /// The value that must be seen on the driver pod before the node counts as empty. Each cordon has a new one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) fence: String,
    /// The UID of the driver pod that is to be deleted, or empty if the node had none. Once this is set
    /// the driver may be gone, so the node can no longer be returned to the queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) replace: Option<String>,
    /// The UIDs of the validator pods that were ready on the driver that is replaced.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) old_validators: Vec<String>,
    /// The version of the driver that the node ran when it started.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) from: String,
    /// Its `together` group when it started. GPU Feature Discovery's labels go while there is no driver.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) group: String,
    /// The pods that have been, or are being, evicted, each as `namespace/name`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) evicted: Vec<String>,
    /// Why the upgrade failed.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "known_reason")]
    pub(crate) failure: Option<Reason>,
    /// What broke, if it failed in service or at a task.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) cause: String,
    /// What was faulty on the node when it started, by the names in `node/ailments.rs`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) ailments: Vec<String>,
    /// Whether it started because a person named it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) named: bool,
    /// The value of the driver's retry annotation at the failure. Any other value asks for a retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) retry: Option<String>,
    /// The autoscaler annotations that the planner added, and so may remove.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) guards: Vec<String>,
    /// How many GPUs the node offered on the driver that it began with, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) gpus: Option<u32>,
    /// Whether it offered fewer when validation began, so that a full count cannot be one from before.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) gpus_dropped: bool,
    /// When the driver that it began with was given up. Conditions from before are not the new driver's fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) replaced: Option<Timestamp>,
    /// When it was first empty.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) emptied: Option<Timestamp>,
    /// When its checks began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) validating: Option<Timestamp>,
    /// Whether it got its driver pod without being emptied, so that jobs may rightly still run.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) keeps_jobs: bool,
    /// How far `validation.tests` have got.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tests: Option<Box<TestRecord>>,
    /// The tasks that it has taken on, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) tasks: Vec<TaskRecord>,
    /// When it was cordoned anew, if someone has uncordoned it since it started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cordoned_again: Option<Timestamp>,
    /// The step that follows a repair which has not helped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) next_repair: Option<Remedy>,
    /// Whether it was queued or started with no driver pod, for maintenance alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) driverless: bool,
}

/// The tests that have been run on one driver pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TestRecord {
    /// The UID of that pod.
    pub(crate) driver: String,
    /// The IDs of those that have passed.
    pub(crate) passed: Vec<String>,
    /// The one that is running, or has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) latest: Option<TestRun>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct TestRun {
    pub(crate) id: String,
    /// The name of its pod.
    pub(crate) pod: String,
    /// How it has failed, with the pod's last words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) failure: Option<String>,
}

/// Ignores a reason that only a later release knows, so that the rest of the record can still be read.
fn known_reason<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Reason>, D::Error> {
    Ok(Option::<String>::deserialize(deserializer)?.and_then(|text| Reason::parse(&text)))
}

impl Progress {
    /// Puts this record and the state label into `patch`, so that the two always change together.
    pub(crate) fn write(&self, keys: &Keys, node: &Node, state: UpgradeState, patch: &mut NodePatch) {
        patch.label(node, &keys.state, Some(state.as_str()));
        patch.annotate(node, &keys.progress, serde_json::to_string(self).ok().as_deref());
    }

    /// Whether the node still has the driver from before the rollout. A canary that was taken back has not.
    pub(crate) fn has_first_driver(&self) -> bool {
        self.replace.is_none() && self.replaced.is_none()
    }

    /// Whether it could be given back as it is.
    pub(crate) fn is_untouched(&self) -> bool {
        let is_harmless = |it: &TaskRecord| it.task == Task::Repair(Remedy::RestartPlugin);
        self.has_first_driver() && self.tasks.iter().all(is_harmless)
    }

    pub(crate) fn unfinished_task(&self) -> Option<&TaskRecord> {
        self.tasks.iter().find(|it| !it.is_done)
    }

    pub(crate) fn is_repair(&self) -> bool {
        self.tasks.iter().any(|it| it.task.remedy().is_some())
    }

    /// Whether it has had tasks, and no new driver. What befalls it then says nothing of a rollout.
    pub(crate) fn is_maintenance_only(&self) -> bool {
        let is_switch = self.tasks.iter().any(|it| matches!(it.task, Task::Switch(_)));
        is_switch || (!self.tasks.is_empty() && self.has_first_driver())
    }

    /// Whether the node failed because of the new driver, not because it could not be emptied.
    pub(crate) fn driver_failed(&self) -> bool {
        use Reason::{DriverCrashLooping, ImagePullFailed, RestartTimedOut};
        matches!(self.failure, Some(DriverCrashLooping | ImagePullFailed | RestartTimedOut))
            || self.check_failed()
    }

    /// Whether the new driver came up, and then did not pass one of its checks.
    pub(crate) fn check_failed(&self) -> bool {
        use Reason::{FailedInService, GpusMissing, MigFailed, NodeUnhealthy, TestFailed, ValidationFailed};
        matches!(
            self.failure,
            Some(ValidationFailed | GpusMissing | TestFailed | NodeUnhealthy | MigFailed | FailedInService)
        )
    }

    pub(crate) fn added_guard(&self, key: &str) -> bool {
        self.guards.iter().any(|guard| guard == key)
    }
}

/// `from + timeout`. There is no deadline without a timeout, or if the sum is too late to represent.
pub(crate) fn deadline(from: Timestamp, timeout: Option<SignedDuration>) -> Option<Timestamp> {
    from.checked_add(timeout?).ok()
}
