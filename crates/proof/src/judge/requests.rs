//! What a person has asked for, and the trail that a rollout leaves.

use gpu_driver_api::keys;
use gpu_driver_model::Node;
use serde_json::Value;

use super::{Promise, is_held};
use crate::World;
use crate::shared::Shared;
use crate::store::{Driver, version};

impl Driver {
    /// Worlds name a rollout by its ID.
    fn names_its_rollout(&self, key: &str) -> bool {
        self.annotations.get(key).is_some_and(|id| self.rollout()["id"] == **id)
    }

    pub(super) fn is_paused(&self) -> bool {
        self.policy()["paused"] == true || self.annotations.contains_key(keys::PAUSE)
    }

    /// Whether none of these controls is on. Pre-pulling is unless it is turned off.
    pub(super) fn lacks(&self, controls: &[&str]) -> bool {
        controls.iter().all(|field| {
            self.policy()[field] == if *field == "prePull" { Value::from(false) } else { Value::Null }
        })
    }

    pub(super) fn is_expedited(&self) -> bool {
        self.names_its_rollout(keys::EXPEDITE)
    }

    pub(super) fn is_aborted(&self) -> bool {
        self.rollout()["aborted"] == true
    }

    /// Whether its spec has returned to the version that it would roll back to, and not all nodes have.
    pub(super) fn is_reverted(&self) -> bool {
        let (rollout, version) = (self.rollout(), self.spec["version"].as_str().unwrap_or_default());
        let is_target = rollout["lastReady"]["image"].as_str().is_some_and(|it| it.ends_with(version));
        is_target && (rollout["reverts"] == true || rollout["revision"] != rollout["lastReady"]["revision"])
    }
}

pub(super) fn is_named(node: &Node) -> bool {
    node.annotations.contains(keys::UPGRADE_NEXT)
}

impl World {
    /// Judges a node that starts in order to get the version `next`.
    pub(super) fn judge_requests(
        &mut self,
        node: &Node,
        next: &str,
        driver: &Driver,
        peers: &[Shared<Node>],
    ) {
        let (rollout, starts) = (driver.rollout(), || format!("{} starts, to get {next}", node.name));
        // The search stores nothing of a status but the rollout.
        let observed = &driver.status["observedGeneration"];
        let is_same_rollout = (*observed == driver.generation
            || (observed.is_null() && !driver.status.is_null()))
            && driver.annotations.get(keys::RETRY).is_none_or(|retry| rollout["retried"] == **retry);
        let came_too_late = !rollout["abort"]["until"].is_null() || rollout["phase"] == "Complete";
        if driver.names_its_rollout(keys::ABORT) && is_same_rollout && !came_too_late {
            let is_target = rollout["lastReady"]["image"].as_str().is_some_and(|it| it.ends_with(next));
            self.check(Promise::Abort, is_target, starts);
        }
        let selector = driver.policy()["canary"]["nodeSelector"].as_object();
        if let Some(selector) = selector.filter(|_| self.first_ready(next).is_none()) {
            let matches = selector.iter().all(|(key, value)| node.labels.get(key) == value.as_str());
            self.check(Promise::CanarySelector, matches || is_named(node), starts);
        }
        // Other controls rightly hold a named node back, and a cordoned node needs less of the budget.
        let is_plain = driver.lacks(&["canary", "prePull", "topology"]);
        if is_plain && driver.policy()["maxParallelUpgrades"] == 1 && !node.unschedulable {
            let view = &self.view;
            let could_start = |peer: &Node| {
                let pod = view.drivers_on(&peer.name).find(|pod| pod.ready && !pod.terminating);
                let is_outdated = pod.is_some_and(|pod| version(pod) != next && view.set_of(pod).is_some());
                let is_free = !is_held(peer) && !peer.not_ready && !peer.is_being_removed();
                is_outdated
                    && is_free
                    && view.jobs_on(&peer.name).count() == 0
                    && view.sets.iter().count() == 1
            };
            let passed_over = peers.iter().any(|peer| is_named(peer) && could_start(peer));
            self.check(Promise::NamedFirst, is_named(node) || !passed_over, starts);
        }
    }

    /// Judges a patch that has been made: the label that it gives, and the record of a release.
    pub(super) fn judge_trail(&mut self, before: &Node, after: &Node) {
        let label = after.labels.get(keys::VERSION);
        if let Some(label) = label.filter(|_| label != before.labels.get(keys::VERSION)) {
            let was_seen = self.view.drivers_on(&after.name).any(|pod| version(pod) == label);
            let holds = was_seen || self.first_ready(label).is_some();
            self.check(Promise::Trail, holds, || format!("{} is labelled {label}", after.name));
        }
        if is_held(before) && after.labels.get(keys::UPGRADE_STATE) == Some("upgrade-done") {
            let last = after.annotations.get(keys::LAST_UPGRADE).unwrap_or_default();
            let is_recorded = serde_json::from_str::<Value>(last).is_ok_and(|last| last["upgraded"] == true)
                || after.annotations.get(keys::MAINTENANCE_LOG)
                    != before.annotations.get(keys::MAINTENANCE_LOG);
            self.check(Promise::Trail, is_recorded, || format!("{} is released with no record", after.name));
        }
    }
}
