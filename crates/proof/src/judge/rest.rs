//! Where a fleet must end up.

use gpu_driver_api::keys;
use gpu_driver_model::{Controller, Node, Pod};

use crate::store::{Driver, version};
use crate::world::SECTIONS;
use crate::{CRASHING, LOSSY, MIG_MANAGER, MISSING, UNSOUND, World};

const TRACES: [&str; 4] = [keys::PROGRESS, keys::OPERATOR_CORDON, keys::MANAGER_CORDON, keys::SAFE_LOAD];

fn is_for_machines(node: &Node) -> bool {
    node.labels.get(keys::WORKLOAD) == Some("vm-passthrough")
}

impl World {
    /// Whether something is in the way that only a person can remove.
    pub fn is_obstructed(&self) -> bool {
        let holds_back = |driver: &Driver| {
            driver.is_paused()
                || (driver.is_aborted() && !driver.is_rolled_back())
                || self.has_failed_for_good(driver)
                || !driver.is_automatic()
                || driver.rollout()["phase"] == "AwaitingPromotion"
                || [CRASHING, MISSING, LOSSY, UNSOUND].contains(&driver.version_in_force())
        };
        let is_out = |node: &Node| {
            node.not_ready
                || !node.conditions.is_empty()
                || node.annotations.contains(keys::QUARANTINE)
                || node.is_being_removed()
                || self.memory(&node.name).cordon.is_some()
        };
        let has_bad_component = SECTIONS.iter().any(|it| self.truth.policy[it]["version"] == CRASHING);
        let waits_for_job = |pod: &Pod| {
            let is_outdated =
                || self.truth.nodes.get(&pod.node).is_some_and(|it| self.lacking_component(it).is_some());
            pod.name.starts_with(MIG_MANAGER)
                && self.truth.jobs_on(&pod.node).next().is_some()
                && is_outdated()
        };
        self.admission.is_some()
            || has_bad_component
            || self.truth.pods.iter().any(|pod| waits_for_job(pod))
            || self.truth.drivers.iter().any(|driver| holds_back(driver))
            || self.truth.nodes.iter().any(|node| is_out(node))
            || self
                .truth
                .pods
                .iter()
                .any(|pod| pod.requests_gpu && pod.controller == Controller::None && pod.driver.is_none())
    }

    /// Whether a node has been lost, or has failed in service. Neither ends by itself.
    pub(crate) fn has_failed_for_good(&self, driver: &Driver) -> bool {
        let is_one = |node: &Node| {
            node.annotations.get(keys::PROGRESS).is_some_and(|it| it.contains("FailedInService"))
        };
        !driver.rollout()["lost"].is_null() || self.truth.nodes.iter().any(|node| is_one(node))
    }

    /// With nothing left to happen, a driver whose status hides that its nodes wait for a person.
    pub(crate) fn silent_driver(&self) -> Option<&str> {
        let is_silent = |driver: &Driver| {
            let all = |field: &str| driver.status[field].as_array().into_iter().flatten();
            let blocked = all("blockers").filter(|it| it["reason"] == "UnmanagedPod").count();
            let (nodes, is_stalled) =
                (&driver.status["nodes"], all("conditions").any(|it| it["type"] == "Stalled"));
            let none_can_start =
                nodes["waiting"] == blocked && nodes["upgrading"] == 0 && nodes["failed"] == 0;
            blocked > 0
                && (!driver.status["estimatedSecondsLeft"].is_null() || (none_can_start && !is_stalled))
        };
        self.truth.drivers.iter().find(|driver| is_silent(driver)).map(|driver| &*driver.name)
    }

    /// Whether some node, driver or DaemonSet has been written, or a pod replaced, more than `most` times.
    pub fn has_churned(&self, most: u32) -> bool {
        self.truth
            .nodes
            .iter()
            .any(|node| node.resource_version.parse().is_ok_and(|version: u32| version > most))
            || self.truth.sets.iter().any(|set| set.resource_version % 1000 > most)
            || self.machines.iter().any(|machine| machine.component_pods_made.values().any(|it| *it > most))
            || self
                .truth
                .drivers
                .iter()
                .any(|driver| driver.resource_version % crate::world::VERSIONS_PER_DRIVER > most)
    }

    /// What keeps the fleet from being as its drivers ask, if anything.
    pub fn unfinished(&self) -> Option<String> {
        let of_nodes = self.truth.nodes.iter().find_map(|node| {
            let of_component = || Some(format!("lacks a current pod of {}", self.lacking_component(node)?));
            self.flaw(node)
                .map(String::from)
                .or_else(of_component)
                .map(|flaw| format!("node {} {flaw}: {:?} {:?}", node.name, node.labels, node.annotations))
        });
        let deleting = || self.truth.drivers.iter().find(|driver| driver.deleting);
        // A node for machines keeps the DaemonSet that it would go back to.
        let has_machines = self.truth.nodes.iter().any(|node| is_for_machines(node));
        let unused = || {
            self.truth
                .sets
                .iter()
                .find(|set| set.desired == 0 && set.template.pod.is_driver() && !has_machines)
        };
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
        } else if self.lacks_maintenance(node) {
            return Some("has yet to have its maintenance");
        }
        let Some(owner) = self.truth.owner(node).filter(|_| !is_for_machines(node)) else {
            return (!pods.is_empty() || state.is_some())
                .then_some("is due no driver, but has its pod or label");
        };
        let [pod] = pods[..] else { return Some("does not have exactly one pod of the operator's") };
        let template = self.truth.set_of(pod).map(|set| &set.template).filter(|it| it.owner_uid == owner.uid);
        let workload = |pod: &Pod| pod.driver.as_ref().map(|driver| driver.workload.clone());
        if template.is_none_or(|it| workload(it.newest()) != workload(pod))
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
