//! Whose budget a node without a driver pod has for its maintenance, and whether a node is to switch its workload.

use gpu_driver_api::{Reason, Workload};
use gpu_driver_placement::{wanted_workload, workload};
use gpu_driver_upgrade::{Profile, Wait};

use super::assessor::Assessor;

impl Assessor<'_> {
    /// The driver that selects it or, failing that, the ClusterPolicy's, also if that is turned off.
    pub(super) fn choose_caretaker(&mut self) {
        let (node, found) = (self.node, &self.found);
        if !found.has_gpu || found.upgraded_by.is_some() || found.has_other_driver {
            return;
        }
        // What an upgrade has left on it is cleared away first, or the state machine would take that up.
        let is_clean = || Profile::default().forget_as(node, &found.standing).is_empty();
        if (found.standing.is_in_maintenance() || is_clean()) && !self.is_upgraded_by_other_operator() {
            self.found.caretaker = found.owner.or(self.catalog.policy_driver);
        }
    }

    pub(super) fn compare_workloads(&mut self) {
        let Some(policy) = self.config.policy.as_ref().filter(|_| self.found.has_gpu) else { return };
        let present = workload(self.node, Some(policy));
        self.found.hosts_machines = present.is_some_and(|it| it != Workload::Container);
        match wanted_workload(self.node, policy) {
            Ok(wanted) => self.found.switches_to = Some(wanted).filter(|it| Some(*it) != present),
            Err(problem) => self.found.bad_request = Some(Box::new(Wait::new(Reason::BadRequest, problem))),
        }
    }
}
