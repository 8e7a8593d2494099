//! What a rollout must not forget, whom it must leave for last, and what it must leave to others.

use gpu_driver_api::keys;
use gpu_driver_model::{Node, Pod};
use serde_json::Value;

use super::requests::is_named;
use super::{Promise, is_held};
use crate::World;
use crate::shared::Shared;
use crate::store::{Driver, version};

/// A reason why no more nodes may get a driver, until its version changes or a person retries it.
#[derive(Clone, PartialEq, Hash)]
pub(crate) enum Verdict {
    /// A person has aborted it.
    Aborted,
    /// The node of this name has vanished with it.
    Lost(String),
}

impl World {
    /// Call it before an edit that gives the driver new pods of the same version.
    pub(crate) fn remember_abort(&mut self, name: &str) {
        let Some(driver) = self.truth.drivers.get(name).filter(|it| it.is_aborted() && it.is_rolled_back())
        else {
            return;
        };
        let (version, target) =
            (driver.spec["version"].as_str().unwrap_or_default(), &driver.rollout()["lastReady"]["image"]);
        let is_current = driver.rollout()["version"] == version && !driver.has_retry_to_come();
        if is_current && target.as_str().is_some_and(|it| !it.ends_with(version)) {
            self.findings.verdicts.push((name.into(), version.into(), Verdict::Aborted));
        }
    }

    /// Call it before a node goes. The operator can miss only a node that it has stored.
    pub(crate) fn remember_loss(&mut self, node: &str) {
        for driver in self.truth.clone().drivers.iter() {
            let rollout = driver.rollout();
            let is_on_trial =
                rollout["onTrial"].as_array().into_iter().flatten().any(|it| it["name"] == node);
            let is_unproven = self.first_ready(rollout["version"].as_str().unwrap_or_default()).is_none();
            let is_current = rollout["version"] == driver.spec["version"] && !driver.has_retry_to_come();
            if is_on_trial && is_unproven && is_current && driver.policy()["maxFailedNodes"].is_null() {
                let version = rollout["version"].as_str().unwrap_or_default().into();
                self.findings.verdicts.push((driver.name.clone(), version, Verdict::Lost(node.into())));
            }
        }
    }

    /// A person has retried the driver, or changed it. An abort outlasts a change of the pod alone.
    pub(crate) fn forget_verdicts(&mut self, name: &str, keeps_abort: bool) {
        self.findings
            .verdicts
            .retain(|(driver, _, verdict)| driver != name || (keeps_abort && *verdict == Verdict::Aborted));
    }

    /// Judges a node that starts in order to get the version `next`.
    pub(super) fn judge_memory(&mut self, node: &Node, next: &str, driver: &Driver, peers: &[Shared<Node>]) {
        let starts = || format!("{} starts, to get {next}", node.name);
        for (_, _, verdict) in
            self.findings.verdicts.clone().iter().filter(|it| it.0 == driver.name && it.1 == next)
        {
            match verdict {
                Verdict::Aborted => self.check(Promise::Abort, false, starts),
                Verdict::Lost(lost) => {
                    self.check(Promise::Remembers, self.view.nodes.get(lost).is_some(), starts)
                }
            }
        }
        let (view, policy) = (self.view.clone(), driver.policy());
        let goes_singly = policy["maxParallelUpgrades"] == 1 && policy["maxFailedNodes"].is_null();
        if !goes_singly || driver.is_rolled_back() || driver.is_reverted() {
            return;
        }
        let has_crashed = |peer: &Node| {
            let last: Value = peer
                .annotations
                .get(keys::LAST_UPGRADE)
                .and_then(|it| serde_json::from_str(it).ok())
                .unwrap_or_default();
            let crashes =
                |pod: &Pod| version(pod) == next && pod.driver.as_ref().is_some_and(|it| it.all_restarts > 0);
            last["rollout"] == driver.rollout()["id"]
                && last["restarts"].is_null()
                && view.drivers_on(&peer.name).any(|pod| crashes(pod))
        };
        self.check(Promise::Remembers, !peers.iter().any(|peer| has_crashed(peer)), starts);

        if node.unhealthy_gpus > 0 && !is_named(node) {
            let is_sound_and_due = |peer: &Node| {
                let is_outdated = view.drivers_on(&peer.name).any(|pod| pod.ready && version(pod) != next);
                is_outdated && peer.unhealthy_gpus == 0 && !peer.not_ready && !is_held(peer)
            };
            self.check(Promise::FaultyLast, !peers.iter().any(|peer| is_sound_and_due(peer)), starts);
        }
    }

    /// Judges the eviction of a job.
    pub(super) fn judge_eviction(&mut self, node: &Node, driver: &Driver) {
        let progress = node.annotations.get(keys::PROGRESS).unwrap_or_default();
        let progress: Value = serde_json::from_str(progress).unwrap_or_default();
        let still_runs =
            |path: &Value| self.view.jobs_on(&node.name).any(|pod| *path == pod.path() && !pod.terminating);
        let is_untouched = progress["evicted"].as_array().into_iter().flatten().all(still_runs)
            && progress["replace"].is_null()
            && progress["replaced"].is_null();
        if is_untouched
            && progress["named"] != true
            && !is_named(node)
            && driver.policy()["together"].is_null()
        {
            self.check(Promise::GivenBack, !driver.is_paused(), || {
                format!("{} loses its first pod in a pause", node.name)
            });
        }
    }

    /// Judges a patch that has been made.
    pub(super) fn judge_claim(&mut self, before: &Node, after: &Node) {
        if before.annotations.contains(keys::QUARANTINE) {
            let (starts, reopens) =
                (is_held(after) && !is_held(before), before.unschedulable && !after.unschedulable);
            self.check(Promise::Claims, !starts && !reopens, || format!("{} is in quarantine", after.name));
        }
    }
}

impl Driver {
    fn has_retry_to_come(&self) -> bool {
        self.annotations.get(keys::RETRY).is_some_and(|retry| self.rollout()["retried"] != **retry)
    }
}
