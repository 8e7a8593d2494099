//! Whether a node may start: the budget, and each control of a rollout.

use gpu_driver_api::keys;
use gpu_driver_model::Node;
use jiff::tz::TimeZone;
use serde_json::Value;

use super::requests::is_named;
use super::{Promise, is_failed, is_held, is_held_state};
use crate::request::Body;
use crate::shared::Shared;
use crate::store::{Driver, modules, version};
use crate::{Orders, RACK, Request, World};

/// A limit of a policy. Worlds use no percentages.
fn limit(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

impl World {
    /// The node that a request would put to work, from the queue or from failure.
    fn started_by(&self, request: &Request) -> Option<&Shared<Node>> {
        let Body::PatchNode { name, at, patch, .. } = &request.body else { return None };
        let state = patch.new_label(keys::UPGRADE_STATE).filter(|state| *state != "upgrade-failed");
        let node = self.truth.nodes.get(name).filter(|node| node.resource_version == *at)?;
        (is_held_state(state) && (!is_held(node) || is_failed(node))).then_some(node)
    }

    fn is_starting(&self, node: &str) -> bool {
        self.flights.iter().any(|(request, _)| self.started_by(request).is_some_and(|it| it.name == node))
    }

    /// The other nodes that count against a driver's budget: its own, and those that leave it for none.
    pub(super) fn peers(&self, node: &Node, driver: &Driver) -> Vec<Shared<Node>> {
        let belongs = |other: &Node| match self.view.owner(other) {
            Some(owner) => owner.uid == driver.uid,
            None => self
                .view
                .drivers_on(&other.name)
                .any(|pod| self.view.set_of(pod).is_some_and(|set| set.template.owner_uid == driver.uid)),
        };
        self.view.nodes.iter().filter(|other| other.name != node.name && belongs(other)).cloned().collect()
    }

    pub(super) fn judge_admission(&mut self, request: &Request, orders: &Orders) -> Option<()> {
        let node = self.started_by(request)?.clone();
        let Body::PatchNode { driver, .. } = &request.body else { return None };
        let named = driver.as_ref().and_then(|name| self.view.drivers.get(name));
        let driver = named.or(self.view.owner(&node))?.clone();
        let peers = self.peers(&node, &driver);
        self.judge_budget(&node, &driver, &peers);
        if !is_failed(&node) {
            self.judge_gates(&node, &driver, &peers);
            if !node.annotations.contains(keys::SAFE_LOAD) {
                self.judge_preparation(&node, &driver, &peers, orders);
            }
        }
        Some(())
    }

    /// The operator's own holds are counted as they really are, whatever it has seen of them. Other causes
    /// of unavailability count once it has been shown them.
    fn judge_budget(&mut self, node: &Node, driver: &Driver, peers: &[Shared<Node>]) {
        let (name, policy) = (&node.name, driver.policy());
        let real = |peer: &Node| self.truth.nodes.get(&peer.name);
        let holds = |peer: &Node| real(peer).is_some_and(|it| is_held(it)) || self.is_starting(&peer.name);
        let gave_up_slot = |peer: &Node| {
            !policy["maxFailedNodes"].is_null()
                && real(peer).is_some_and(|it| is_failed(it))
                && !self.is_starting(&peer.name)
        };
        let in_parallel = 1 + peers.iter().filter(|peer| holds(peer) && !gave_up_slot(peer)).count();
        let out = peers.iter().filter(|peer| holds(peer) || peer.unschedulable || peer.not_ready);
        let in_rack = 1 + out.clone().filter(|peer| peer.labels.get(RACK) == node.labels.get(RACK)).count();
        let unavailable = 1 + out.count();

        let keeps_slot = is_failed(node) && policy["maxFailedNodes"].is_null();
        if let Some(most) = limit(&policy["maxParallelUpgrades"]).filter(|most| *most > 0 && !keeps_slot) {
            self.check(Promise::Budget, in_parallel <= most, || {
                format!("with {name}, {in_parallel} nodes upgrade at once, and the limit is {most}")
            });
        }
        if node.unschedulable || is_failed(node) {
            return;
        }
        if let Some(most) = limit(&policy["maxUnavailable"]) {
            self.check(Promise::Budget, unavailable <= most, || {
                format!("with {name}, {unavailable} nodes are unavailable, and the limit is {most}")
            });
        }
        if let Some(most) = limit(&policy["topology"]["maxUnavailable"]) {
            self.check(Promise::Topology, in_rack <= most, || {
                format!("with {name}, {in_rack} of a rack are out")
            });
        }
    }

    /// `None` if the policy has no windows.
    pub(super) fn is_in_window(&self, policy: &Value) -> Option<bool> {
        let (start, end) =
            policy["windows"][0]["start"].as_str().zip(policy["windows"][0]["end"].as_str())?;
        let time = self.now.to_zoned(TimeZone::UTC).strftime("%H:%M").to_string();
        Some((start..end).contains(&time.as_str()))
    }

    fn judge_gates(&mut self, node: &Node, driver: &Driver, peers: &[Shared<Node>]) {
        let (policy, starts) = (driver.policy(), || format!("{} starts", node.name));
        self.check(Promise::Paused, !driver.is_paused() || is_named(node), starts);
        self.check(Promise::ScaleDown, !node.has_taint(keys::AUTOSCALER_REMOVAL_TAINTS[0]), starts);
        if driver.is_rolled_back() {
            return;
        }
        if let Some(is_open) = self.is_in_window(policy) {
            let is_urgent = driver.is_expedited() || driver.is_reverted();
            self.check(Promise::Windows, is_urgent || is_open, starts);
        }
        if let Some(most) = limit(&policy["maxFailedNodes"]) {
            self.check(
                Promise::MaxFailed,
                peers.iter().filter(|peer| is_failed(peer)).count() <= most,
                starts,
            );
        }
    }

    /// What must come before a node gets another version of its own driver.
    fn judge_preparation(
        &mut self,
        node: &Node,
        driver: &Driver,
        peers: &[Shared<Node>],
        orders: &Orders,
    ) -> Option<()> {
        let (name, policy, view) = (&node.name, driver.policy(), self.view.clone());
        let reinstalls = |node: &Node| {
            let pod = view.drivers_on(&node.name).find(|pod| !pod.terminating)?;
            let next = &view.set_of(pod)?.template;
            let stays = next.owner_uid == driver.uid && next.scheduling.selects(&node.name, &node.labels);
            (stays && !driver.deleting && modules(next.newest()) != modules(pod))
                .then(|| version(next.newest()))
        };
        let (next, starts) = (reinstalls(node)?, || format!("{name} starts"));
        self.judge_requests(node, next, driver, peers);
        self.judge_memory(node, next, driver, peers);
        if driver.is_rolled_back() || driver.is_reverted() {
            return None;
        }

        if policy["prePull"] != false {
            self.check(Promise::PrePull, self.machines.get(name)?.pulled.contains(next), starts);
        }
        if !policy["canary"].is_null() {
            let (canary, rollout) = (&policy["canary"], driver.rollout());
            let soak = canary["soakSeconds"].as_i64().unwrap_or_default();
            let soaked =
                self.first_ready(next).is_some_and(|at| self.now.duration_since(at).as_secs() >= soak);
            let promoted = driver.annotations.get(keys::PROMOTE).is_some_and(|id| rollout["id"] == **id);
            let canaries = rollout["canaries"].as_array().map_or(&[][..], Vec::as_slice);
            let pools = view.sets.iter().filter(|set| set.template.pod.is_driver()).count();
            let most = limit(&canary["nodes"]).unwrap_or(1) + pools - 1 + self.findings.named;
            // Each takes its rack along, and racks that were under way join them.
            let most = if policy["together"].is_null() { most } else { 2 * (most + 1) };
            let is_canary = canaries.len() <= most && canaries.iter().any(|canary| canary == name);
            self.check(
                Promise::Canary,
                is_canary || (soaked && (promoted || canary["manual"] != true)),
                starts,
            );
        }
        if is_named(node) {
            return None;
        }
        let jobs = view.jobs_on(name).count();
        if let Some(wait) =
            policy["waitForIdleSeconds"].as_i64().filter(|_| jobs > 0 && !driver.is_expedited())
        {
            let waited = self.memory(name).tainted_at.map(|at| self.now.duration_since(at).as_secs());
            self.check(Promise::WaitForIdle, waited.is_some_and(|waited| waited >= wait), starts);
        }
        // Other controls rightly hold an idle node back, and a cordoned node needs less of the budget.
        let is_plain = driver.lacks(&["canary", "prePull", "topology", "together"]);
        if policy["order"] == "IdleFirst" && is_plain && !node.unschedulable {
            let is_ordered = |peer: &Node| {
                let patches = |it: &Shared<Request>| matches!(&it.body, Body::PatchNode { name, takes_slot: true, .. } if *name == peer.name);
                orders.requests.iter().any(patches) || self.is_admitting(&peer.name)
            };
            let settled =
                view.sets.iter().all(|set| set.observed.as_ref().is_some_and(|it| it.0 == set.generation));
            let waits_to_empty =
                |peer: &Node| !policy["waitForIdleSeconds"].is_null() && view.jobs_on(&peer.name).count() > 0;
            let could_start = |peer: &Node| {
                let serves = view.drivers_on(&peer.name).all(|pod| pod.ready && !pod.terminating);
                let is_free =
                    !is_held(peer) && !peer.not_ready && !peer.is_being_removed() && !waits_to_empty(peer);
                settled && serves && is_free && reinstalls(peer) == Some(next) && !is_ordered(peer)
            };
            let passed_over =
                peers.iter().any(|peer| could_start(peer) && view.jobs_on(&peer.name).count() < jobs);
            self.check(Promise::IdleFirst, !passed_over, starts);
        }
        Some(())
    }
}
