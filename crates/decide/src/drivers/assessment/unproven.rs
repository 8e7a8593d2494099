//! Which nodes a driver on trial is let onto, and what becomes of its pods on the others.

use gpu_driver_api::keys;
use gpu_driver_model::Pod;
use gpu_driver_upgrade::Need;

use super::assessor::Assessor;
use super::result::HeldPod;
use crate::drivers::daemon_set::DriverDaemonSet;

/// The workload whose label a pod needs on its node, if it has yet to be scheduled.
fn awaited_trial(pod: &Pod) -> Option<&str> {
    pod.labels.get(keys::TRIAL).filter(|_| pod.unscheduled && !pod.terminating)
}

impl Assessor<'_> {
    /// Whether the scheduler will never bind `pod`, so that the node is as good as without one.
    pub(super) fn is_held_back(&mut self, daemon_set: &DriverDaemonSet, pod: &Pod) -> bool {
        let Some(workload) = awaited_trial(pod) else { return false };
        if workload != daemon_set.workload {
            // Until the controller has seen the present template, it would make the same pod again.
            self.found.held_pod = daemon_set.is_observed.then_some(HeldPod::Obsolete);
            return true;
        }
        let is_let_in =
            self.found.standing.is_admitted() || self.node.labels.contains(&daemon_set.trial_label);
        if is_let_in || !daemon_set.is_on_trial() {
            return false;
        }
        // A stand-in does not go through the scheduler, which is what keeps two drivers apart.
        self.found.held_pod = (self.driver_pods.len() == 1).then_some(HeldPod::NeedsStandIn);
        true
    }

    /// Gives the node the label of its DaemonSet's trial if it is to have that, and takes any other off.
    pub(super) fn label_for_trial(&mut self) {
        let node = self.node;
        let daemon_set = self.found.due_daemon_set().map(|index| &self.catalog.daemon_sets[index]);
        let wanted = daemon_set.filter(|it| self.needs_trial_label(it)).map(|it| it.trial_label.as_str());
        for (key, _) in node.labels.iter() {
            if key.starts_with(keys::TRIAL_NODE_PREFIX) && Some(key) != wanted {
                self.patch.label(node, key, None);
            }
        }
        if let Some(key) = wanted {
            self.patch.label(node, key, Some("true"));
        }
    }

    fn needs_trial_label(&self, daemon_set: &DriverDaemonSet) -> bool {
        let (has_it, is_admitted) =
            (self.node.labels.contains(&daemon_set.trial_label), self.found.standing.is_admitted());
        if daemon_set.is_on_trial() {
            // A canary keeps it while it soaks. One that has gone back to the queue does not.
            is_admitted || (has_it && self.found.need() == Need::None)
        } else {
            // A pod that was made just before the trial ended still needs it.
            let awaits_it = |(_, pod): &(_, &Pod)| awaited_trial(pod) == Some(&daemon_set.workload);
            (has_it && is_admitted) || self.driver_pods.first().is_some_and(awaits_it)
        }
    }
}
