//! Nodes that have, or are about to have, a driver which none of our resources runs.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::{DaemonSetOutline, Phase, Pod, Requirement, Scheduling};
use gpu_driver_placement::Components;
use gpu_driver_upgrade::Profile;

use super::assessor::Assessor;
use super::result::Situation;
use crate::store::is_others_driver;

impl<'a> Assessor<'a> {
    /// Returns true if the node is left to someone else's driver, and so needs no more assessing.
    pub(super) fn yield_to_other_driver(&mut self, components: Option<Components>) -> bool {
        if let Some(name) = self.unowned_daemon_set() {
            self.report_other_driver(format!(
                "DaemonSet {name}, which no driver resource owns, runs a driver on the node"
            ));
            // The node keeps its labels, which that DaemonSet may select on, and loses any cordon of ours.
            self.found.situation = Situation::OrphanStays;
            self.found.depends_on_other_pods = true;
            self.label(components);
            return true;
        }
        if !self.found.is_due_pod {
            return false;
        }
        let Some(other) = self.driver_of_other_namespace() else { return false };
        self.report_other_driver(format!("{other} runs another driver on the node; take it off the node"));
        if self.has_running_pod() {
            return false;
        }
        self.found.situation = Situation::OrphanStays;
        self.keep_own_pod_off();
        true
    }

    /// Whether the node's state label and cordon are those of another operator, which uses the same keys.
    pub(super) fn is_upgraded_by_other_operator(&self) -> bool {
        let node = self.node;
        let was_ours = node.labels.get(keys::POOL).is_some_and(|pool| pool != keys::NO_POOL)
            || node.annotations.contains(keys::PROGRESS)
            || node.annotations.contains(keys::OPERATOR_CORDON);
        !was_ours && self.driver_of_other_namespace().is_some()
    }

    fn report_other_driver(&mut self, detail: String) {
        self.found.has_other_driver = true;
        self.hold(Reason::DriverUnavailable, detail);
    }

    /// A driver DaemonSet in our own namespace, such as one that a deleted resource has left behind.
    fn unowned_daemon_set(&self) -> Option<&'a str> {
        if self.current.is_some() {
            return None;
        }
        let catalog = self.catalog;
        let index = catalog.unowned.iter().copied().find(|index| {
            let daemon_set = &catalog.daemon_sets[*index];
            let has_pod =
                self.driver_pods.iter().any(|(_, pod)| catalog.daemon_set_of_pod(pod) == Some(*index));
            has_pod || (!daemon_set.is_deleting && self.would_get_pod(&daemon_set.scheduling))
        })?;
        Some(&catalog.daemon_sets[index].name)
    }

    /// A DaemonSet counts while it has no pod here too, or ours would slip in when that one is replaced.
    fn driver_of_other_namespace(&self) -> Option<String> {
        let name = |it: &DaemonSetOutline| format!("DaemonSet {}/{}", it.namespace, it.name);
        let mut daemon_sets = self.store.outlines.others_drivers.iter();
        match self.entry.pods.iter().find(|pod| is_others_driver(pod, &self.store.site.namespace)) {
            Some(pod) => {
                let its_own = daemon_sets.find(|daemon_set| could_have_made(daemon_set, pod));
                Some(its_own.map_or_else(|| format!("pod {}", pod.path()), name))
            }
            None => daemon_sets.find(|daemon_set| self.would_get_pod(&daemon_set.scheduling)).map(name),
        }
    }

    /// Counts the deploy label that the operator would set for its own pod, which the other may select on.
    fn would_get_pod(&self, scheduling: &Scheduling) -> bool {
        let to_be_set = self.owner().filter(|_| self.found.is_due_pod).map(|owner| owner.kind.deploy_label());
        let is_met = |requirement: &Requirement| {
            let planned = (Some(requirement.key()) == to_be_set).then_some("true");
            requirement.accepts(planned.or(self.node.labels.get(requirement.key())))
        };
        scheduling.selects_by(&self.node.name, is_met) && scheduling.untolerated(self.node).is_none()
    }

    /// Such a pod may serve jobs, so it stays.
    fn has_running_pod(&self) -> bool {
        self.driver_pods.iter().any(|(_, pod)| pod.phase == Phase::Running && !pod.terminating)
    }

    /// The other operator may use the same state label, so that goes only if the node was ours.
    fn keep_own_pod_off(&mut self) {
        let node = self.node;
        let would_be_taken = self.catalog.takes_unlabelled_nodes && !node.labels.contains(keys::POOL);
        if self.current.is_some() || would_be_taken {
            self.patch.label(node, keys::POOL, Some(keys::NO_POOL));
        }
        if self.current.is_some() || node.annotations.contains(keys::PROGRESS) {
            self.patch.merge(Profile::default().forget_as(node, &self.found.standing));
        }
        self.found.source = self.current;
    }
}

fn could_have_made(daemon_set: &DaemonSetOutline, pod: &Pod) -> bool {
    daemon_set.namespace == pod.namespace
        && daemon_set.pod_labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
}
