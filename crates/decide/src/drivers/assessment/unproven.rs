//! What a trial asks of the operator on one node, outside the state machine's steps.

use gpu_driver_api::{UpgradeState, keys};
use gpu_driver_model::Pod;
use gpu_driver_render::Change;

use super::assessor::Assessor;
use super::result::TrialChore;
use crate::drivers::daemon_set::DriverDaemonSet;

/// Whether the scheduler waits for a label that only the second release set.
pub(super) fn is_held_back(pod: &Pod) -> bool {
    pod.labels.contains(keys::TRIAL) && pod.unscheduled && !pod.terminating
}

impl Assessor<'_> {
    /// `pod` is the node's only hope of a driver, and is terminating or held back.
    pub(super) fn trial_chore(&self, daemon_set: &DriverDaemonSet, pod: &Pod) -> Option<TrialChore> {
        // Until then the next pod would be of a template that is about to go.
        if daemon_set.is_changing() || daemon_set.fault.is_some() {
            return None;
        }
        if is_held_back(pod) {
            return self.owner()?.description.is_some().then_some(TrialChore::DiscardHeldPod);
        }
        let standing = &self.found.standing;
        let is_canary =
            standing.state() == Some(UpgradeState::Done) && daemon_set.currency.change(pod) == Change::None;
        let keeps_new_driver = is_canary || standing.has_given_up_its_driver();
        (daemon_set.is_on_trial() && keeps_new_driver).then_some(TrialChore::MakeSuccessor)
    }

    pub(super) fn remove_trial_labels(&mut self) {
        let node = self.node;
        for (key, _) in node.labels.iter().filter(|(key, _)| key.starts_with(keys::TRIAL_NODE_PREFIX)) {
            self.patch.label(node, key, None);
        }
    }
}
