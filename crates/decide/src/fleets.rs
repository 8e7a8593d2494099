//! Handing each unit's nodes to the state machine, and turning its steps into writes.

use gpu_driver_api::{Reason, Rollout, UpgradeState, keys};
use gpu_driver_model::{Node, Phase, Pod};
use gpu_driver_render::PrePull;
use gpu_driver_upgrade::{Action, Fleet, Hold, Member, Need, Pull, Step, Tally, Wait, plan};
use jiff::{SignedDuration, Timestamp};

use crate::cluster::Entry;
use crate::pass::Pass;
use crate::view::View;
use crate::{Decision, Target, Write};

/// After this a pull that hangs gives up its turn, so that other nodes can have theirs.
const PULL_PATIENCE: SignedDuration = SignedDuration::from_mins(30);

/// A node that exists, with what has been derived for it.
#[derive(Clone, Copy)]
pub(crate) struct Seen<'a> {
    pub(crate) node: &'a Node,
    pub(crate) entry: &'a Entry,
    pub(crate) view: &'a View,
}

impl<'a> Seen<'a> {
    pub(crate) fn driver_pod(&self) -> Option<&'a Pod> {
        self.entry.own_pods.get(self.view.driver_pod?)
    }

    pub(crate) fn pre_pull_pods(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        let pods = if self.view.has_pre_pull_pod { self.entry.own_pods.as_slice() } else { &[] };
        pods.iter().filter(|pod| !pod.is_driver())
    }
}

/// What the state machine made of one unit.
pub(crate) struct Outcome<'a> {
    pub(crate) nodes: Vec<Seen<'a>>,
    /// Every node that is not done, also for causes that are not the state machine's.
    pub(crate) waits: Vec<Wait>,
    pub(crate) tally: Tally,
    pub(crate) rollout: Rollout,
    /// Why none of its nodes may start.
    pub(crate) hold: Option<Hold>,
}

impl<'a> Pass<'a> {
    /// `unmade` says why a DaemonSet that some of the nodes need cannot be created.
    pub(crate) fn run_fleet(
        &self,
        unit: usize,
        nodes: Vec<Seen<'a>>,
        unmade: Option<&Hold>,
        now: Timestamp,
        decision: &mut Decision,
    ) -> Outcome<'a> {
        let (hold, stalled) = (self.hold(unit), self.setup.units[unit].lost_selector);
        let mut members: Vec<_> = nodes.iter().map(|seen| self.member(seen, hold.is_some())).collect();
        for (seen, member) in nodes.iter().zip(&mut members) {
            if unmade.is_some() && seen.view.missing_pool.is_some() {
                (member.settling, member.hold) = (false, unmade);
            }
            member.settling |= stalled && member.standing.is_admitted();
            if member.pull == Pull::Pulling {
                let deadline = seen
                    .pre_pull_pods()
                    .filter_map(|pod| pod.driver.as_ref()?.created?.checked_add(PULL_PATIENCE).ok())
                    .min();
                match deadline {
                    Some(deadline) if deadline <= now => {
                        member.pull = Pull::Failed("the pre-pull pod has not started in 30 minutes")
                    }
                    deadline => decision.wake(deadline),
                }
            }
        }
        let mut fleet = Fleet::new(&members);
        fleet.claims = Some(&self.objects.claims);
        fleet.budgets = &self.objects.budgets;
        fleet.daemon_sets = &self.objects.outlines;
        fleet.hold = hold.as_ref();
        fleet.release = self.setup.units[unit].release();
        let plan = plan(&fleet, &self.setup.units[unit].policy, now);
        decision.wake(plan.wake_at);
        for step in plan.steps {
            self.write_step(unit, &nodes[step.member], step, &mut decision.writes);
        }

        let mut waits = plan.waits;
        if let Some(fault) = hold.as_ref().filter(|_| stalled) {
            waits
                .iter_mut()
                .for_each(|wait| (wait.reason, wait.detail) = (fault.reason, fault.detail.clone()));
        }
        for (index, (seen, member)) in nodes.iter().zip(&members).enumerate() {
            let in_upgrade = seen.view.standing.is_admitted() || member.wants_upgrade() || member.admitting;
            if !seen.view.ready && !in_upgrade {
                waits.push(idle_wait(index, seen, member.hold));
            }
        }
        if !self.feedback.nodes.is_empty() {
            for wait in &mut waits {
                if let Some(failure) = self.feedback.nodes.get(&nodes[wait.member].node.name) {
                    wait.detail.clone_from(&failure.message);
                    wait.reason = if nodes[wait.member].view.standing.state() == Some(UpgradeState::Failed) {
                        wait.reason
                    } else {
                        Reason::WriteFailed
                    };
                }
            }
        }
        let (tally, rollout) = (plan.tally, plan.rollout);
        Outcome { nodes, waits, tally, rollout, hold }
    }

    fn member(&self, seen: &Seen<'a>, held: bool) -> Member<'a> {
        let Seen { node, entry, view } = *seen;
        let target = view.target.filter(|_| view.due).map(|set| &self.setup.sets[set]);
        let mut member =
            Member::with_driver_pod(node, &view.standing, &entry.pods, seen.driver_pod(), view.need);
        member.pool = target.map_or("", |set| &set.name);
        member.hold = view.hold.as_deref();
        member.passed_fence = &entry.passed_fence;
        member.settling = view.settling;
        if view.settling && held {
            // A DaemonSet that cannot be written stays as it is, and nodes in flight finish against it.
            let stuck = |name: &String| self.feedback.objects.contains_key(&Target::DaemonSet(name.clone()));
            member.settling = !(view.source == view.target && target.is_some_and(|set| stuck(&set.name)));
        }
        member.admitting = self.feedback.admitting.contains(&node.name);
        member.fence_stalled = self.feedback.stalled_fences.contains(&node.name);
        member.backing_off = self.feedback.nodes.get(&node.name).is_some_and(|failure| failure.backing_off);
        member.pull = match target {
            None => Pull::Done,
            Some(set) => seen
                .pre_pull_pods()
                .find(|pod| pod.labels.get(keys::PRE_PULL) == Some(&set.pre_pull_id))
                .map_or(Pull::NotStarted, pull_of),
        };
        member
    }

    fn write_step(&self, unit: usize, seen: &Seen, step: Step, writes: &mut Vec<Write>) {
        let Seen { node, view, .. } = *seen;
        match step.action {
            Action::Patch { patch: upgrade, detach, transition } => {
                let mut patch = view.patch.as_deref().cloned().unwrap_or_default();
                patch.merge(upgrade);
                if detach {
                    patch.label(node, keys::POOL, Some(keys::NO_POOL));
                }
                let transition = transition.map(|transition| (self.setup.units[unit].id.clone(), transition));
                let (name, resource_version) = (node.name.clone(), node.resource_version.clone());
                writes.push(Write::PatchNode {
                    name,
                    resource_version,
                    patch,
                    takes_slot: step.takes_slot,
                    transition,
                });
            }
            Action::Fence(pod, token) => writes.push(Write::Fence(pod.into(), token)),
            Action::Evict(pods) => writes.extend(pods.into_iter().map(|pod| Write::Evict(pod.into()))),
            Action::Replace(pod) => writes.push(Write::DeletePod(pod.into(), None)),
            Action::Discard(pod) => {
                writes.push(Write::DeletePod(pod.into(), Some(pod.resource_version.clone())))
            }
            Action::PrePull => {
                let set = view.target.and_then(|set| self.objects.sets.get(&self.setup.sets[set].name));
                writes.extend(set.map(|set| {
                    Write::CreatePod(node.name.clone(), Box::new(PrePull(&set.0).pod(&node.name)))
                }));
            }
        }
    }

    /// A pre-pull pod that has served its purpose, or pulls images that are no longer wanted.
    pub(crate) fn spent_pre_pull_pod(&self, seen: &Seen<'a>) -> Option<&'a Pod> {
        let view = seen.view;
        let queued = view.need != Need::None
            && !view.standing.is_admitted()
            && view.fleet.is_some_and(|unit| self.setup.units[unit].policy.pre_pulls());
        let wanted = view.target.filter(|_| queued).map(|set| self.setup.sets[set].pre_pull_id.as_str());
        seen.pre_pull_pods().find(|pod| !pod.terminating && pod.labels.get(keys::PRE_PULL) != wanted)
    }
}

fn pull_of(pod: &Pod) -> Pull<'_> {
    match pod.driver.as_deref() {
        Some(driver) if driver.pull_failed => Pull::Failed(&driver.trouble),
        // A pod that the kubelet turned away proves nothing about the image, and must not block the node.
        Some(driver) if driver.pulled || pod.phase == Phase::Finished => Pull::Done,
        _ => Pull::Pulling,
    }
}

/// Why a node that is in no upgrade has no ready driver.
fn idle_wait(member: usize, seen: &Seen, hold: Option<&Hold>) -> Wait {
    let (reason, detail) = match (seen.driver_pod(), hold) {
        (_, Some(hold)) => (hold.reason, hold.detail.clone()),
        _ if seen.node.not_ready => (Reason::NodeNotReady, String::new()),
        (Some(pod), _) if pod.driver.as_ref().is_some_and(|driver| driver.is_crash_looping()) => {
            (Reason::DriverCrashLooping, pod.why_not_ready())
        }
        (Some(pod), _) if pod.driver.as_ref().is_some_and(|driver| driver.pull_failed) => {
            (Reason::ImagePullFailed, pod.why_not_ready())
        }
        (Some(pod), _)
            if pod.terminating || pod.driver.as_ref().is_some_and(|driver| !driver.trouble.is_empty()) =>
        {
            (Reason::DriverNotReady, pod.why_not_ready())
        }
        _ => (Reason::DriverNotReady, String::new()),
    };
    Wait::new(member, reason, detail)
}
