//! Where a fleet must end up.

use gpu_driver_api::keys;
use gpu_driver_model::{Controller, Node};

use crate::store::{Driver, version};
use crate::{CRASHING, LOSSY, MISSING, UNSOUND, World};

const TRACES: [&str; 4] = [keys::PROGRESS, keys::OPERATOR_CORDON, keys::MANAGER_CORDON, keys::SAFE_LOAD];

impl World {
    /// Whether something is in the way that only a person can remove.
    pub fn is_obstructed(&self) -> bool {
        let holds_back = |driver: &Driver| {
            driver.is_paused()
                || (driver.is_aborted() && !driver.is_rolled_back())
                || !driver.is_automatic()
                || driver.rollout()["phase"] == "AwaitingPromotion"
                || [CRASHING, MISSING, LOSSY, UNSOUND].contains(&driver.version_in_force())
        };
        let is_out = |node: &Node| {
            node.not_ready
                || !node.raised_conditions.is_empty()
                || node.is_being_removed()
                || self.memory(&node.name).cordon.is_some()
        };
        self.admission.is_some()
            || self.truth.drivers.iter().any(|driver| holds_back(driver))
            || self.truth.nodes.iter().any(|node| is_out(node))
            || self
                .truth
                .pods
                .iter()
                .any(|pod| pod.requests_gpu && pod.controller == Controller::None && pod.driver.is_none())
    }

    /// Whether some node or driver has been written more than `most` times.
    pub fn has_churned(&self, most: u32) -> bool {
        self.truth
            .nodes
            .iter()
            .any(|node| node.resource_version.parse().is_ok_and(|version: u32| version > most))
            || self
                .truth
                .drivers
                .iter()
                .any(|driver| driver.resource_version % crate::world::VERSIONS_PER_DRIVER > most)
    }

    /// What keeps the fleet from being as its drivers ask, if anything.
    pub fn unfinished(&self) -> Option<String> {
        let of_nodes = self.truth.nodes.iter().find_map(|node| {
            self.flaw(node)
                .map(|flaw| format!("node {} {flaw}: {:?} {:?}", node.name, node.labels, node.annotations))
        });
        let deleting = || self.truth.drivers.iter().find(|driver| driver.deleting);
        let unused = || self.truth.sets.iter().find(|set| set.desired == 0);
        of_nodes
            .or_else(|| Some(format!("driver {} has not gone", deleting()?.name)))
            .or_else(|| Some(format!("DaemonSet {} has no nodes", unused()?.name)))
    }

    fn flaw(&self, node: &Node) -> Option<&'static str> {
        let pods: Vec<_> = self.truth.pods_on(&node.name).filter(|pod| pod.driver.is_some()).collect();
        let state = node.labels.get(keys::UPGRADE_STATE);
        if node.unschedulable && self.memory(&node.name).cordon.is_none() {
            return Some("is left cordoned");
        } else if TRACES.iter().any(|key| node.annotations.contains(key))
            || node.has_taint(keys::WAITING_FOR_IDLE_TAINT)
            || node.has_taint(keys::OUTDATED_TAINT)
        {
            return Some("has traces of an upgrade");
        }
        let Some(owner) = self.truth.owner(node) else {
            return (!pods.is_empty() || state.is_some())
                .then_some("is due no driver, but has its pod or label");
        };
        let [pod] = pods[..] else { return Some("does not have exactly one pod of the operator's") };
        let template = self.truth.set_of(pod).map(|set| &set.template).filter(|it| it.owner_uid == owner.uid);
        let workload =
            |pod: &gpu_driver_model::Pod| pod.driver.as_ref().map(|driver| driver.workload.clone());
        if template.is_none_or(|it| workload(&it.pod) != workload(pod))
            || version(pod) != owner.version_in_force()
        {
            Some("has the wrong driver")
        } else if pod.ready && node.labels.get(keys::VERSION) != Some(version(pod)) {
            Some("has the wrong version label")
        } else if !pod.ready || node.has_taint(crate::world::STARTUP_TAINT) {
            Some("is not ready for jobs")
        } else {
            (state != owner.is_automatic().then_some("upgrade-done")).then_some("has the wrong state")
        }
    }
}
