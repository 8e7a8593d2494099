//! A driver that is not proven, and a first install that has not come up.

use gpu_driver_api::keys;
use gpu_driver_model::{Node, Pod};

use super::{Promise, is_held};
use crate::store::{Set, Template, version};
use crate::{World, version_of};

fn workload(pod: &Pod) -> Option<&str> {
    Some(&pod.driver.as_ref()?.workload)
}

impl World {
    /// Whether the operator has seen a node of `set` in service on its template.
    fn is_seen_working(&self, set: &Set) -> bool {
        self.view.nodes.iter().any(|node| {
            let serves = |pod: &Pod| {
                let is_its_own = self.view.set_of(pod).is_some_and(|it| it.uid == set.uid);
                is_its_own
                    && pod.ready
                    && !pod.terminating
                    && workload(pod) == workload(set.template.newest())
            };
            let stays = set.template.scheduling.selects(&node.name, &node.labels)
                && self.view.owner(node).is_some_and(|driver| driver.uid == set.template.owner_uid);
            stays
                && !is_held(node)
                && !node.not_ready
                && self.view.drivers_on(&node.name).any(|pod| serves(pod))
        })
    }

    /// A template that follows one that works must not let its pods onto every node before it is proven.
    pub(super) fn judge_reach(&mut self, name: &str, next: &Template) -> Option<()> {
        let driver =
            self.view.drivers.iter().find(|it| it.uid == next.owner_uid && it.is_automatic())?.clone();
        let Some(set) = self.view.sets.get(name).cloned() else {
            let (new, has_worked) = (version(next.newest()), !driver.rollout()["lastReady"].is_null());
            if has_worked && self.first_ready(new).is_none() {
                self.check(Promise::Unproven, version(&next.pod) != new, || {
                    format!("the new pool {name} begins on {new}")
                });
            }
            return Some(());
        };
        let (new, rollout, was_confined) =
            (version(next.newest()), driver.rollout(), set.template.on_trial.is_some());
        let has_never_run = self.first_ready(new).is_none();
        let is_last_ready = rollout["lastReady"]["image"].as_str().map(version_of) == Some(new);
        let awaits_canaries = !driver.policy()["canary"].is_null()
            && rollout["canariesPassed"] != true
            && !is_last_ready
            && workload(next.newest()) == workload(set.template.newest());
        if (was_confined && (has_never_run || awaits_canaries))
            || (has_never_run && self.is_seen_working(&set))
        {
            let is_confined = next.on_trial.is_some() && version(&next.pod) != new;
            let is_same_version = next.on_trial.is_some() && !has_never_run;
            self.check(Promise::Unproven, is_confined || is_same_version, || {
                format!("any node of {name} may get {new}")
            });
        }
        Some(())
    }

    /// Judges a driver pod that the operator makes. Its node must have a slot, or have had that driver.
    pub(super) fn judge_new_pod(&mut self, pod: &Pod) {
        let has_slot = self.view.nodes.get(&pod.node).is_some_and(|node| is_held(node));
        let has_had_it = self.view.drivers_on(&pod.node).any(|old| version(old) == version(pod));
        self.check(Promise::Unproven, has_slot || has_had_it, || {
            format!("{} gets {} without a slot", pod.node, version(pod))
        });
    }

    pub(super) fn judge_done_label(&mut self, before: &Node, after: &Node) {
        let is_done = |node: &Node| node.labels.get(keys::UPGRADE_STATE) == Some("upgrade-done");
        if is_done(after) && !is_done(before) {
            let has_served = self.memory(&after.name).has_served;
            self.check(Promise::FirstInstall, has_served, || format!("{} is labelled as done", after.name));
        }
    }
}
