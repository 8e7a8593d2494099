//! Comparing the driver pod that a node has with the one that it should have.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::Pod;
use gpu_driver_placement::{Components, Pool};
use gpu_driver_render::Change;
use gpu_driver_upgrade::Need;

use super::assessor::Assessor;
use super::result::Situation;
use super::unproven::is_held_back;
use crate::drivers::index::DaemonSetIndex;

impl Assessor<'_> {
    /// Finds the node's situation, and moves it to where it belongs if no job can be harmed by that.
    pub(super) fn place(&mut self, components: Option<Components>) -> Situation {
        let catalog = self.catalog;
        let workload_has_driver = self.workload_has_driver(components);

        // A stray pod is one that is not of the DaemonSet which the node is labelled for.
        let is_stray = |pod: &Pod| self.current.is_none() || catalog.daemon_set_of_pod(pod) != self.current;
        let stray =
            self.driver_pods.iter().find(|(_, pod)| is_stray(pod)).filter(|(_, pod)| !pod.terminating);
        let (stray, chosen) = (stray.copied(), stray.or(self.driver_pods.first()).copied());
        let pod = chosen.map(|(_, pod)| pod);
        self.found.driver_pod = chosen.map(|(index, _)| index);
        self.found.source = self.current.or_else(|| catalog.daemon_set_of_pod(pod?));
        self.found.upgraded_by = match pod {
            _ if self.found.is_due_pod => self.found.owner,
            Some(_) => catalog.driver_of(self.found.source).or(self.found.owner),
            None => None,
        };
        // The pool label alone gives a node a pod, so one that is due none keeps it only for the pod that it has.
        let may_have_pod = self.found.is_due_pod || self.driver_pods.iter().any(|(_, pod)| !is_stray(pod));
        match self.current {
            Some(current) if may_have_pod => self.label_for(current, pod.is_some()),
            Some(_) => self.label_for_no_daemon_set(),
            None => {}
        }

        match (stray, self.current) {
            (Some((_, stray)), _) => self.with_stray_pod(stray),
            (None, None) if pod.is_some() => Situation::WaitingToJoin,
            (None, None) => self.join_destination(),
            (None, Some(_)) if !may_have_pod => Situation::NoPod,
            (None, Some(current)) => {
                let belongs_here = self.found.destination.daemon_set() == Some(current);
                if belongs_here && workload_has_driver && !self.is_switched_off() {
                    self.in_right_daemon_set(current, pod)
                } else {
                    self.leave(current, pod)
                }
            }
        }
    }

    pub(super) fn is_due_pod(&self, components: Option<Components>) -> bool {
        // An unset deploy label allows a pod if the operator is going to set it.
        let is_on = self.deploy_label().map_or(components.is_some(), |value| value == "true");
        is_on && self.workload_has_driver(components)
    }

    fn workload_has_driver(&self, components: Option<Components>) -> bool {
        self.owner().is_some_and(|owner| {
            components.is_none_or(|components| components.includes(owner.kind.deploy_label()))
        })
    }

    /// Whether a person or driver-manager has said that the node is to have no driver pod.
    pub(super) fn is_switched_off(&self) -> bool {
        self.deploy_label().is_some_and(|value| value != "true")
    }

    fn deploy_label(&self) -> Option<&str> {
        self.node.labels.get(self.owner()?.kind.deploy_label()).filter(|value| !value.is_empty())
    }

    fn with_stray_pod(&mut self, pod: &Pod) -> Situation {
        match self.catalog.daemon_set_of_pod(pod).map(|index| &self.catalog.daemon_sets[index]) {
            Some(foreign) if foreign.driver.is_none() => {
                let name = &foreign.name;
                let detail =
                    format!("DaemonSet {name}, which no driver resource owns, has a driver pod on the node");
                self.hold(Reason::DriverUnavailable, detail);
                Situation::MustMove
            }
            Some(_) => Situation::PodLeaving,
            None if self.found.is_due_pod => Situation::MustMove,
            None => {
                self.found.upgraded_by = None;
                Situation::OrphanStays
            }
        }
    }

    fn in_right_daemon_set(&mut self, index: DaemonSetIndex, pod: Option<&Pod>) -> Situation {
        let daemon_set = &self.catalog.daemon_sets[index];
        let Some(pod) = pod.filter(|pod| !pod.terminating && !is_held_back(pod)) else {
            self.found.trial_chore = pod.and_then(|pod| self.trial_chore(daemon_set, pod));
            self.hold_unless_destination_can_serve();
            return Situation::NoPod;
        };
        let need = match daemon_set.currency.change(pod) {
            _ if !self.found.is_due_pod => Need::None,
            Change::None => Need::None,
            _ if daemon_set.currency.lacks_only_contents(pod) => Need::Refresh,
            // A precompiled image reloads its modules at every start.
            Change::Pod if daemon_set.record.pool.kernel.is_none() => Need::Restart,
            _ => Need::Reinstall,
        };
        if need != Need::None {
            self.hold_unless_destination_can_serve();
        }
        if pod.ready && self.has_rebooted() {
            self.forget_harmless_reboot(&daemon_set.record.pool);
        }
        Situation::InPlace { is_ready: pod.ready, need }
    }

    /// A node moves at once if its labels change after a reboot. A reboot that left it in its pool is
    /// therefore written off, or a change of labels weeks later would be blamed on it.
    fn forget_harmless_reboot(&mut self, pool: &Pool) {
        let reported = Pool::reported_by(self.node).os_tag;
        if reported.is_empty() || reported == pool.os_tag {
            self.patch.annotate(self.node, keys::POOL_BOOT_ID, Some(&self.node.boot_id));
        }
    }
}
