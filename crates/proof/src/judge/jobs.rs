//! What a rollout owes to jobs, and to nodes that go `together`.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::{Controller, Node, Pod};

use super::requests::is_named;
use super::{Promise, is_failed, is_held, is_held_state};
use crate::request::Body;
use crate::shared::Shared;
use crate::store::{Driver, modules};
use crate::{Admission, JOB, Orders, RACK, Request, World};

fn is_of_job(pod: &Pod) -> bool {
    pod.labels.contains(JOB) && !pod.terminating
}

impl World {
    pub(super) fn judge_jobs(&mut self, request: &Request, orders: &Orders) -> Option<()> {
        let view = self.view.clone();
        let (name, pod) = match &request.body {
            Body::PatchNode { name, .. } => (name, None),
            Body::DeletePod { pod, at: None, .. } => view.pods.get(pod).map(|pod| (&pod.node, Some(pod)))?,
            _ => return None,
        };
        let node = view.nodes.get(name)?;
        let driver = view.owner(node).filter(|driver| driver.is_automatic() && !driver.deleting)?;
        let peers = self.peers(node, driver);
        let is_by_job = driver.policy()["jobs"]["labels"][0] == JOB && driver.policy()["order"].is_null();
        let mates: Vec<_> = match driver.policy()["together"]["key"].as_str() {
            Some(RACK) => peers.iter().filter(|it| it.labels.get(RACK) == node.labels.get(RACK)).collect(),
            _ => Vec::new(),
        };
        let mates = mates.into_iter().filter(|mate| !mate.is_being_removed() && !node.is_being_removed());
        let outdated_mate = mates.clone().find(|mate| self.is_outdated(mate, driver));

        if let Body::PatchNode { patch, .. } = &request.body {
            let state = patch.new_label(keys::UPGRADE_STATE);
            if is_held_state(state) && !is_held(node) {
                self.judge_start_of(node, driver, state);
                if is_by_job && self.is_calm(node, driver, &peers, orders) {
                    self.judge_order(node, driver, &peers, orders);
                }
            } else if state == Some("upgrade-done") && is_held(node) && mates.clone().next().is_some() {
                let serves =
                    |mate: &Node| view.drivers_on(&mate.name).any(|pod| pod.ready && !pod.terminating);
                let behind = outdated_mate.or(mates.clone().find(|mate| is_held(mate) && !serves(mate)));
                self.check(Promise::Together, behind.is_none(), || {
                    format!("{name} returns before {}, of its group", behind.map_or("", |it| &it.name))
                });
            }
        } else if pod?.requests_gpu && self.is_outdated(node, driver) && !has_chosen_pod(node) {
            self.judge_eviction(node, driver);
            let open = mates.clone().find(|mate| self.is_outdated(mate, driver) && !is_held(mate));
            self.check(Promise::Together, open.is_none(), || format!("{name} is emptied before its group"));
            if is_by_job && is_of_job(pod?) && self.is_calm(node, driver, &peers, orders) {
                let left = self.job_nodes(&peers, driver).any(|peer| !is_held(peer));
                let has_slot = peers.iter().filter(|peer| is_held(peer)).count() + 1 < slots(driver);
                self.check(Promise::WholeJob, !(left && has_slot), || {
                    format!(
                        "the job is evicted from {name}, and another of its nodes could be cordoned first"
                    )
                });
            }
        }
        Some(())
    }

    fn judge_start_of(&mut self, node: &Node, driver: &Driver, state: Option<&str>) {
        if state == Some("pod-deletion-required") && driver.policy()["podDeletion"]["force"] != true {
            let stays = |pod: &&Shared<Pod>| pod.controller == Controller::None && !pod.terminating;
            let is_stuck = self.view.jobs_on(&node.name).any(|pod| stays(&pod));
            self.check(Promise::StaysInService, !is_stuck, || format!("{} starts", node.name));
        }
    }

    /// A job that fits the budget starts whole, and no busy node starts ahead of an idle one. The rest of a job that
    /// has begun is exempt from both.
    fn judge_order(&mut self, node: &Node, driver: &Driver, peers: &[Shared<Node>], orders: &Orders) {
        let is_ordered = |peer: &Node| {
            let starts = |it: &Shared<Request>| matches!(&it.body, Body::PatchNode { name, takes_slot: true, .. } if *name == peer.name);
            orders.requests.iter().any(starts)
        };
        let has_slot = |peer: &Node| is_held(peer) || self.is_admitting(&peer.name);
        let pods: Vec<_> = self.view.jobs_on(&node.name).filter(|pod| !pod.terminating).collect();
        let of_job = pods.iter().any(|pod| is_of_job(pod));
        let others: Vec<_> = self.job_nodes(peers, driver).filter(|_| of_job).collect();
        if pods.is_empty() || others.iter().any(|peer| has_slot(peer)) {
            return;
        }
        let splits = others.len() < slots(driver) && !others.iter().all(|peer| is_ordered(peer));
        let passes_over = peers.iter().any(|peer| {
            let is_idle = self.view.jobs_on(&peer.name).next().is_none();
            is_idle && self.is_outdated(peer, driver) && !has_slot(peer) && !is_ordered(peer)
        });
        self.check(Promise::WholeJob, !splits, || {
            format!("{} starts without the rest of its job", node.name)
        });
        self.check(Promise::IdleFirst, !passes_over, || format!("{} starts", node.name));
    }

    /// Judges a patch that has been made.
    pub(super) fn judge_steering(&mut self, before: &Node, after: &Node) {
        // A webhook that drops the label leaves the taint, until a later patch brings the label.
        let lacks_label =
            |node: &Node| node.has_taint(keys::OUTDATED_TAINT) && !node.labels.contains(keys::UPGRADE_STATE);
        if lacks_label(after) && (lacks_label(before) || self.admission == Some(Admission::DropsQueueLabel)) {
            return;
        }
        if let Some(taint) = after.taints.iter().find(|taint| taint.key == keys::OUTDATED_TAINT) {
            let is_queued = after.labels.get(keys::UPGRADE_STATE) == Some("upgrade-required");
            self.check(Promise::Steering, is_queued && taint.effect == "PreferNoSchedule", || {
                format!("{} has the taint {taint:?}", after.name)
            });
        }
    }

    /// Whether the operator has seen that a node's driver pod has other modules than its DaemonSet.
    fn is_outdated(&self, node: &Node, driver: &Driver) -> bool {
        self.view.drivers_on(&node.name).filter(|pod| !pod.terminating).any(|pod| {
            let next = self.view.set_of(pod).map(|set| &set.template);
            next.is_some_and(|next| {
                let stays = next.owner_uid == driver.uid && next.scheduling.selects(&node.name, &node.labels);
                stays && modules(next.newest()) != modules(pod)
            })
        })
    }

    fn job_nodes<'a>(
        &'a self,
        peers: &'a [Shared<Node>],
        driver: &'a Driver,
    ) -> impl Iterator<Item = &'a Shared<Node>> {
        peers.iter().filter(|peer| {
            self.is_outdated(peer, driver) && self.view.jobs_on(&peer.name).any(|pod| is_of_job(pod))
        })
    }

    /// Whether nothing but the order and the two limits decides which nodes start.
    fn is_calm(&self, node: &Node, driver: &Driver, peers: &[Shared<Node>], orders: &Orders) -> bool {
        let controls = ["canary", "prePull", "topology", "together", "windows"];
        let usual = [
            Reason::WaitingForSlot,
            Reason::TooManyUnavailable,
            Reason::WaitingForGroup,
            Reason::Evicting,
            Reason::Restarting,
        ];
        let is_well = |node: &Node| {
            let by_hand = node.unschedulable && node.annotations.get(keys::OPERATOR_CORDON) != Some("false");
            let serves = self.view.drivers_on(&node.name).all(|pod| pod.ready && !pod.terminating);
            !by_hand && !is_named(node) && !is_failed(node) && !node.not_ready && (serves || is_held(node))
        };
        driver.lacks(&controls)
            && orders.reasons.iter().all(|reason| usual.contains(reason))
            && self.view.sets.iter().all(|set| set.observed.as_ref().is_some_and(|it| it.0 == set.generation))
            && self.is_outdated(node, driver)
            && is_well(node)
            && peers.iter().all(|peer| is_well(peer))
    }
}

/// Whether the operator has committed itself to replacing the node's driver pod.
fn has_chosen_pod(node: &Node) -> bool {
    node.annotations.get(keys::PROGRESS).is_some_and(|progress| progress.contains("\"replace\""))
}

/// How many nodes may upgrade at once. Worlds use no percentages.
fn slots(driver: &Driver) -> usize {
    let limit = |field| driver.policy()[field].as_u64().filter(|most| *most > 0).unwrap_or(u64::MAX);
    usize::try_from(limit("maxParallelUpgrades").min(limit("maxUnavailable"))).unwrap_or(usize::MAX)
}
