//! Maintenance: what is done to a node between upgrades, behind the same budget and in the same drain.

use std::fmt;

use gpu_driver_api::{Reason, Remedy, Workload};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// One piece of maintenance. It is stored on the node, so no variant is renamed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum Task {
    /// Give the node the components of this workload.
    Switch(Workload),
    /// Reboot it, as someone has asked.
    Reboot,
    /// Take this step for a sick GPU.
    Repair(Remedy),
    /// Apply this MIG layout. Empty if the request was taken back.
    Layout(String),
}

impl Task {
    /// What kind it is, in a word.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Switch(_) => "switch",
            Self::Reboot => "reboot",
            Self::Repair(_) => "repair",
            Self::Layout(_) => "mig",
        }
    }

    /// Whether it reboots the node.
    pub fn reboots(&self) -> bool {
        matches!(self, Self::Reboot | Self::Repair(Remedy::Reboot))
    }

    /// Whether the node's jobs may go on beside it.
    pub fn spares_jobs(&self) -> bool {
        matches!(self, Self::Repair(Remedy::RestartPlugin | Remedy::Inspect))
    }

    pub(crate) fn remedy(&self) -> Option<Remedy> {
        if let Self::Repair(remedy) = self { Some(*remedy) } else { None }
    }

    /// What a node waits for while this is done, and fails with if it is not.
    pub(crate) fn reasons(&self) -> (Reason, Reason) {
        match self {
            _ if self.reboots() => (Reason::Rebooting, Reason::RebootTimedOut),
            Self::Switch(_) => (Reason::Switching, Reason::SwitchFailed),
            Self::Layout(_) => (Reason::Partitioning, Reason::MigFailed),
            _ => (Reason::Repairing, Reason::RepairFailed),
        }
    }

    /// A reboot or a reset would undo a layout, so that comes after them.
    pub(crate) fn place_in_order(&self) -> u8 {
        match self {
            Self::Switch(_) => 0,
            _ if self.reboots() => 1,
            Self::Repair(Remedy::Reset) => 2,
            Self::Layout(_) => 3,
            _ => 4,
        }
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Switch(workload) => write!(f, "switch to {workload}"),
            Self::Reboot => f.write_str("reboot"),
            Self::Repair(Remedy::RestartPlugin) => f.write_str("repair by plugin restart"),
            Self::Repair(Remedy::Reset) => f.write_str("repair by GPU reset"),
            Self::Repair(Remedy::Reboot) => f.write_str("repair by reboot"),
            Self::Repair(_) => f.write_str("cordon for inspection"),
            Self::Layout(name) if name.is_empty() => f.write_str("no change of MIG layout"),
            Self::Layout(name) => write!(f, "MIG layout {name}"),
        }
    }
}

/// What the caller knows of a node's maintenance. A caller that gives it must write a
/// [sickness](gpu_driver_model::NodePatch::sickness) to the node's status, and create the pod for a
/// [remedy](crate::TestPod::remedy).
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Maintenance<'a> {
    /// Whether the node has no driver pod and is due none, as when the host has the driver.
    pub is_driverless: bool,
    /// Whether its GPUs are for virtual machines.
    pub hosts_machines: bool,
    /// The MIG layout that it needs a slot for.
    pub layout: Option<&'a str>,
    /// The workload that it is to switch to.
    pub workload: Option<Workload>,
    /// Which of its components has yet to work, in words.
    pub unready: Option<&'a str>,
    /// How many of its GPUs the DRA plugin has tainted.
    pub tainted_gpus: u32,
}

/// The tasks that a node needs, and has yet to take on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Due<'a> {
    pub(crate) workload: Option<Workload>,
    pub(crate) reboot: bool,
    pub(crate) repair: Option<Remedy>,
    pub(crate) layout: Option<&'a str>,
}

impl Due<'_> {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn tasks(self) -> impl Iterator<Item = Task> + use<> {
        let layout = self.layout.map(|name| Task::Layout(name.into()));
        [
            self.workload.map(Task::Switch),
            self.reboot.then_some(Task::Reboot),
            self.repair.map(Task::Repair),
            layout,
        ]
        .into_iter()
        .flatten()
    }
}

/// A task that a node has taken on, in its progress record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TaskRecord {
    pub(crate) task: Task,
    /// When the step was taken that cannot be undone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) began: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_done: bool,
    /// The node's boot ID when it began.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) boot: String,
    /// The name of the pod that does it.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) pod: String,
    /// The pods, or the run of a driver pod, whose readiness dates from before it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) stale: Vec<String>,
}

impl TaskRecord {
    pub(crate) fn finish(&mut self) {
        *self = Self { is_done: true, ..self.task.clone().into() };
    }
}

impl From<Task> for TaskRecord {
    fn from(task: Task) -> Self {
        Self { task, began: None, is_done: false, boot: String::new(), pod: String::new(), stale: Vec::new() }
    }
}
