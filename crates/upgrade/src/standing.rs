//! What a node's labels and annotations say about its upgrade.

use gpu_driver_api::UpgradeState;
use gpu_driver_model::{Node, Phase, Pod};

use crate::asked;
use crate::profile::Profile;
use crate::progress::Progress;
use crate::task::TaskRecord;

/// Where a node stands in an upgrade, parsed from its labels and annotations. Keep it until the node
/// changes, so that planning thousands of nodes parses nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub(crate) state: Option<UpgradeState>,
    /// The state label has a value that this release does not know.
    pub(crate) unknown_state: bool,
    pub(crate) progress: Option<Box<Progress>>,
    /// A person has labelled the node to be left out of upgrades.
    pub(crate) skip: bool,
    /// A person has annotated the node to be upgraded.
    pub(crate) requested: bool,
    /// The value with which a person has annotated the node to go next.
    pub(crate) next: Option<Box<str>>,
    /// A driver pod waits for the node to be emptied before it loads its modules.
    pub(crate) safe_load: bool,
    /// The node is being deleted, by a person or an autoscaler.
    pub(crate) being_removed: bool,
    /// The node has an annotation or taint from an upgrade, which must be removed when that is over.
    pub(crate) has_traces: bool,
    /// The node has the taint [`Keys::outdated`](crate::Keys::outdated).
    pub(crate) steers_away: bool,
    /// Another tool that is at work on the node, and how that shows.
    pub(crate) claim: Option<&'static str>,
    /// These facts were read from the keys of a profile other than NVIDIA's.
    pub(crate) of_other_vendor: bool,
}

impl Standing {
    /// Where `node` stands in an upgrade of NVIDIA's GPU driver. For another, see [`Profile::read_node`].
    pub fn of(node: &Node) -> Self {
        Self::under(Profile::nvidia(), node)
    }

    pub(crate) fn under(profile: &Profile, node: &Node) -> Self {
        let keys = profile.keys();
        let label = node.labels.get(&keys.state).filter(|label| !label.is_empty());
        let state = label.and_then(UpgradeState::parse);
        let progress = node.annotations.get(&keys.progress);
        let steers_away = node.has_taint(&keys.outdated);
        let has_traces = progress.is_some()
            || steers_away
            || node.annotations.contains(&keys.cordon)
            || node.annotations.contains(&keys.earlier_values)
            || profile.predecessor_annotations().iter().any(|key| node.annotations.contains(key))
            || node.has_taint(&keys.waiting_for_idle);
        Self {
            state,
            unknown_state: label.is_some() && state.is_none(),
            progress: progress.and_then(|text| serde_json::from_str(text).ok()),
            skip: node.labels.is_true(&keys.skip),
            requested: node.annotations.is_true(&keys.requested),
            next: asked::if_set(node.annotations.get(&keys.next)).map(Into::into),
            safe_load: node.annotations.get(&keys.safe_load).is_some_and(|value| !value.is_empty()),
            being_removed: node.is_being_removed(),
            has_traces,
            steers_away,
            claim: node.claim(),
            of_other_vendor: !profile.is_nvidia(),
        }
    }

    /// Says that kured's lock [names the node](gpu_driver_model::KuredLock::nodes). Unless told to, kured
    /// leaves no mark on the node itself.
    pub fn note_reboot_lock(&mut self) {
        self.claim.get_or_insert("kured is rebooting it, as the lock on its DaemonSet says");
    }

    /// The value of the node's state label.
    pub fn state(&self) -> Option<UpgradeState> {
        self.state
    }

    /// Whether the node has started an upgrade and has not finished it. Failed nodes count.
    pub fn is_admitted(&self) -> bool {
        self.state.is_some_and(UpgradeState::in_progress)
            || self.progress.as_ref().is_some_and(|progress| progress.started.is_some())
    }

    /// Whether the node's upgrade has failed. If a person resets the state label to retry it, the node
    /// still counts as failed until the budget lets it start again.
    pub fn is_failed(&self) -> bool {
        match self.state {
            Some(state) if state.in_progress() => state == UpgradeState::Failed,
            _ => self.progress.as_ref().is_some_and(|progress| progress.failure.is_some()),
        }
    }

    /// How many GPUs the node offered when its upgrade began, if it is in one and offered any.
    pub fn gpus_before(&self) -> Option<u32> {
        self.progress.as_ref()?.gpus
    }

    /// Whether it is queued or out of service for a [`Task`](crate::Task), and so needs its planner with or without
    /// a driver.
    pub fn is_in_maintenance(&self) -> bool {
        self.progress.as_ref().is_some_and(|progress| progress.driverless || !progress.tasks.is_empty())
    }

    pub(crate) fn tasks(&self) -> impl Iterator<Item = &TaskRecord> {
        self.progress.iter().flat_map(|progress| &progress.tasks)
    }

    /// Whether a [`TestPod`](crate::TestPod) is to stay: while its result is awaited, or for its log once it has
    /// failed. The caller deletes every other. `driver` is the node's driver pod, if that is current.
    pub fn keeps_test_pod(&self, pod: &Pod, driver: Option<&Pod>) -> bool {
        if self.tasks().any(|it| it.pod == pod.name) {
            // One that started late would reboot a node that a person has taken back.
            return !self.is_failed() || pod.phase == Phase::Finished;
        }
        let Some(record) = self.progress.as_ref().and_then(|progress| progress.tests.as_ref()) else {
            return false;
        };
        let Some(run) = record.latest.as_ref().filter(|run| run.pod == pod.name) else { return false };
        let is_of_driver =
            driver.map_or(record.driver.is_empty(), |it| record.driver == it.uid && !it.terminating);
        let is_current = is_of_driver && !self.is_asked_to_empty();
        is_current && (run.failure.is_none() || pod.phase == Phase::Finished)
    }

    /// Whether it is in an upgrade, and the driver pod that it began with has been chosen to go.
    pub fn has_given_up_its_driver(&self) -> bool {
        self.is_admitted() && self.progress.as_ref().is_some_and(|progress| progress.replace.is_some())
    }

    /// Whether a person or a driver pod has asked for the node to be emptied.
    pub(crate) fn is_asked_to_empty(&self) -> bool {
        self.requested || self.safe_load || self.is_queued_by_hand()
    }

    /// Whether a person set the state label to `upgrade-required`. The planner never does so without
    /// writing its progress record too.
    pub(crate) fn is_queued_by_hand(&self) -> bool {
        self.state == Some(UpgradeState::Required) && self.progress.is_none()
    }
}
