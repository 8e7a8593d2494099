//! Taking a node out of one DaemonSet, and putting it in another.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::{Phase, Pod};
use gpu_driver_placement::Pool;

use super::assessor::Assessor;
use super::result::{Destination, Situation};
use crate::drivers::daemon_set::DriverDaemonSet;
use crate::drivers::driver::Driver;
use crate::drivers::index::DaemonSetIndex;

impl Assessor<'_> {
    /// The node is in a DaemonSet that it does not belong in. It leaves at once only if its driver is not
    /// in use; otherwise the state machine empties it first.
    pub(super) fn leave(&mut self, index: DaemonSetIndex, pod: Option<&Pod>) -> Situation {
        let source = &self.catalog.daemon_sets[index];
        self.found.depends_on_other_pods = true;
        if !source.follows_labels() && !source.is_deleting {
            return self.await_takeover(source);
        }

        let receiver = self.upgraded_by();
        let giver = source.driver.map(|driver| &self.catalog.drivers[driver]);
        let has_jobs =
            self.entry.pods.iter().any(|it| self.is_job_of(receiver, it) || self.is_job_of(giver, it));
        let is_serving = pod.is_some_and(|pod| pod.phase == Phase::Running && !pod.terminating);
        // Where the driver is switched off and its pod does not run, jobs use a driver of the host's.
        let may_drain = receiver.is_some_and(Driver::upgrades_automatically) && !self.is_switched_off();
        let is_in_use = is_serving || (has_jobs && may_drain);
        let works_for_jobs = has_jobs && pod.is_some_and(|pod| pod.ready);
        let has_nowhere_to_go = self.found.is_due_pod && self.found.destination.daemon_set().is_none();
        if has_nowhere_to_go || (is_in_use && !self.has_booted_out_of(&source.record.pool, works_for_jobs)) {
            self.hold_unless_move_is_safe(giver, receiver);
            return Situation::MustMove;
        }
        if pod.is_none() {
            return self.join_destination();
        }
        self.patch.label(self.node, keys::POOL, Some(keys::NO_POOL));
        Situation::PodLeaving
    }

    fn await_takeover(&mut self, source: &DriverDaemonSet) -> Situation {
        if source.is_changing() {
            return Situation::AwaitingTakeover;
        }
        let name = &source.name;
        let detail = format!("DaemonSet {name} has not been taken over, because its driver is not in order");
        self.hold(Reason::DriverUnavailable, detail);
        Situation::MustMove
    }

    /// Whether this driver's upgrade policy counts `pod` as one that uses a GPU.
    fn is_job_of(&self, driver: Option<&Driver>, pod: &Pod) -> bool {
        driver.is_some_and(|driver| driver.policy.holds_gpu(pod, &self.store.claims))
    }

    /// Whether the node now runs a kernel or an OS that its `old` pool's driver cannot work on. Labels alone
    /// do not prove that: they can change without a reboot, and an old driver may well work after one.
    fn has_booted_out_of(&self, old: &Pool, works_for_jobs: bool) -> bool {
        let new = match &self.found.destination {
            Destination::Nowhere => return false,
            Destination::DaemonSet(index) => &self.catalog.daemon_sets[*index].record.pool,
            Destination::NewPool(pool) => pool,
        };
        let differs =
            |one: &Option<String>, other: &Option<String>| one.is_some() && other.is_some() && one != other;
        let has_other_kernel =
            differs(&new.kernel, &old.kernel) && Pool::reported_by(self.node).kernel != old.kernel;
        let has_other_os =
            (!old.os_tag.is_empty() && new.os_tag != old.os_tag) || differs(&new.rhcos, &old.rhcos);
        has_other_kernel || (has_other_os && self.has_rebooted() && !works_for_jobs)
    }

    fn hold_unless_move_is_safe(&mut self, giver: Option<&Driver>, receiver: Option<&Driver>) {
        self.hold_unless_destination_can_serve();
        let destination = self.found.destination.daemon_set();
        if destination.is_some_and(|index| self.catalog.daemon_sets[index].lacks_companion) {
            self.hold(
                Reason::DriverUnavailable,
                "the objects that its new driver pod needs do not exist yet",
            );
        }
        // The receiver's policy does the evicting, and would overlook a virtual machine or an undeclared GPU pod.
        let overlooked =
            self.entry.pods.iter().find(|it| self.is_job_of(giver, it) && !self.is_job_of(receiver, it));
        if let Some(pod) = overlooked {
            let pod = pod.path();
            let detail = format!(
                "waiting for pod {pod} to end, which only the old driver's policy counts as a GPU pod"
            );
            self.hold(Reason::WaitingForIdle, detail);
        }
    }

    /// Labels a node that has no driver pod for where it belongs.
    pub(super) fn join_destination(&mut self) -> Situation {
        self.hold_unless_destination_can_serve();
        match self.found.destination {
            _ if !self.found.is_due_pod => self.label_for_no_daemon_set(),
            Destination::NewPool(_) => return Situation::WaitingToJoin,
            Destination::DaemonSet(index) => {
                let daemon_set = &self.catalog.daemon_sets[index];
                if daemon_set.lacks_companion || daemon_set.is_changing() {
                    return Situation::WaitingToJoin;
                }
                self.label_for(index, false);
            }
            Destination::Nowhere => self.label_for_no_daemon_set(),
        }
        Situation::NoPod
    }
}
