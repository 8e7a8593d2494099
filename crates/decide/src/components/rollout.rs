//! Writing each component's objects, and replacing its outdated pods a few nodes at a time.

use std::collections::BTreeSet;

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::Phase;
use gpu_driver_upgrade::{Hold, Need};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::Stacks;
use super::component::Component;
use super::gate::{Gate, awaits_partner};
use super::node::{LinkState, NodeComponents};
use super::settling::{Settling, overdue_at};
use super::trouble::{Trouble, cause_above};
use crate::decision::{Decision, DryRun, Origin, PodRef, RefusalKind, Target, Write};
use crate::drivers::{AssessedNode, Facts};
use crate::objects;

/// Status names no more nodes than this.
const MOST_TROUBLES: usize = 20;

/// How far one component has come.
#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    pub(crate) desired: usize,
    pub(crate) ready: usize,
    pub(crate) updated: usize,
    pub(super) outdated: usize,
    /// Nodes whose pod is ready and has the present settings.
    working: usize,
    /// Whether there is none, though it has had its time.
    pub(crate) never_came_up: bool,
    /// Nodes that have someone else's plugin in place of ours, and the first of them.
    pub(crate) left_to_rivals: Option<(usize, Trouble)>,
    /// The same for those that have both.
    pub(crate) beside_rivals: Option<(usize, Trouble)>,
    /// The first nodes on which the cause lies with the component itself.
    pub(crate) troubles: Vec<Trouble>,
    /// The first nodes on which it waits for the driver or for another component.
    pub(crate) waits: Vec<Trouble>,
    /// Why one of its objects, or its next pod, is refused.
    pub(crate) fault: Option<Hold>,
    /// Nodes whose pod of the present settings is missing or not ready. They hold the rest.
    unavailable: usize,
    /// The outdated pods that may be replaced, in the order of their nodes' names.
    candidates: Vec<Trouble>,
    /// By DaemonSet: whether some node is due its pod, and whether one lacks it.
    daemon_sets: Vec<(bool, bool)>,
    /// A node that has a rival's plugin has yet to be labelled so.
    awaits_labels: bool,
    wake_at: Option<Timestamp>,
}

pub(super) fn advance(
    facts: Facts,
    stacks: &Stacks,
    nodes: &[&NodeComponents],
    gate: &Gate,
    decision: &mut Decision,
) -> Vec<Progress> {
    let new = |it: &Component| Progress {
        daemon_sets: vec![(false, false); it.daemon_sets.len()],
        ..Progress::default()
    };
    let mut all: Vec<_> = stacks.components.iter().map(new).collect();
    if all.is_empty() {
        return all;
    }
    for (node, components) in nodes.iter().enumerate() {
        for &link in &components.links {
            all[link.component].count(facts, stacks, gate, components, Trouble { node, link });
        }
    }
    let has_nodes = |resource| {
        stacks.components.iter().zip(&all).any(|(it, own)| it.resource == resource && own.desired > 0)
    };
    let has_nodes: Vec<_> = (0..stacks.resources.len()).map(has_nodes).collect();
    let mut restarting = BTreeSet::new();
    for (position, (component, progress)) in stacks.components.iter().zip(&mut all).enumerate() {
        if !progress.candidates.is_empty() {
            let settling = Settling::of(facts, nodes, position, component);
            progress.unavailable += settling.too_young + settling.without_gpus.len();
            progress.troubles.extend(settling.without_gpus.into_iter().take(MOST_TROUBLES));
            decision.wake(settling.wake_at);
        }
        decision.wake(progress.wake_at);
        progress.write_objects(facts, stacks, component, has_nodes[component.resource], decision);
        progress.replace_pods(facts, stacks, component, &mut restarting, decision);
        // One that works on some node has a sick node, and no fault of its own.
        let troubles = progress.troubles.iter().filter(|_| progress.working == 0);
        let overdue = troubles.filter_map(|at| overdue_at(facts.nodes[at.node], &at.link)).min();
        progress.never_came_up = overdue.is_some_and(|at| at <= facts.now);
        decision.wake(overdue.filter(|at| facts.now < *at));
    }
    all
}

impl Progress {
    fn count(&mut self, facts: Facts, stacks: &Stacks, gate: &Gate, on_node: &NodeComponents, at: Trouble) {
        let (link, assessed) = (at.link, facts.nodes[at.node]);
        let component = &stacks.components[link.component];
        if link.rival.is_some() {
            let is_left = link.state == LinkState::LeftToRival;
            let has_ours = !is_left || link.pod(assessed.entry).is_some();
            let tally = if has_ours { &mut self.beside_rivals } else { &mut self.left_to_rivals };
            tally.get_or_insert((0, at)).0 += 1;
            self.awaits_labels |= is_left && !assessed.node.labels.contains(keys::OTHER_PLUGIN);
        }
        if !link.state.is_due() {
            return;
        }
        let has_pod = matches!(link.state, LinkState::Ready | LinkState::NotReady);
        let lacks_pod = link.state == LinkState::NoPod && !link.is_tainted;
        self.desired += 1;
        self.ready += usize::from(link.state == LinkState::Ready);
        self.outdated += usize::from(link.is_outdated);
        if let Some(index) = link.daemon_set {
            self.daemon_sets[index] = (true, self.daemon_sets[index].1 || lacks_pod);
        }
        if link.state == LinkState::Ready && !link.is_outdated {
            self.updated += 1;
            self.working += 1;
            return;
        }

        let pod = link.pod(assessed.entry);
        self.updated += usize::from(has_pod && !link.is_outdated && pod.is_some_and(|pod| !pod.terminating));
        self.unavailable += usize::from((has_pod || lacks_pod) && !link.is_outdated);
        let waits_for_other =
            link.state != LinkState::Ready && cause_above(assessed, stacks, on_node, &link).is_some();
        // A pod that has not started for lack of a driver says nothing about new settings. Left alone, it holds nothing.
        let is_pending = waits_for_other && pod.is_some_and(|pod| pod.phase == Phase::Pending);
        let may_go = stacks.resources[component.resource].replaces_pods
            && !(link.is_tainted || assessed.node.not_ready || is_pending)
            && !is_in_driver_upgrade(assessed)
            && gate.holds(assessed, &link).is_none();
        if link.is_outdated && may_go {
            match awaits_partner(facts, stacks, on_node, at) {
                None => self.candidates.push(at),
                Some(end) if end == Timestamp::MAX => {}
                Some(end) => self.wake_at = self.wake_at.into_iter().chain([end]).min(),
            }
        }
        let list = if waits_for_other { &mut self.waits } else { &mut self.troubles };
        if (link.state != LinkState::Ready || !may_go) && list.len() < MOST_TROUBLES {
            list.push(at);
        }
    }

    fn write_objects(
        &mut self,
        facts: Facts,
        stacks: &Stacks,
        component: &Component,
        has_nodes: bool,
        decision: &mut Decision,
    ) {
        let first = decision.writes.len();
        decision.writes.extend(component.companion_writes.iter().cloned());

        // The DaemonSet controller backs off from a pod that is refused for lack of its account or its RuntimeClass.
        let of_resource = stacks.components.iter().filter(|it| it.resource == component.resource);
        let needed = of_resource.filter(|it| it.name == component.name || it.name == "runtimeClasses");
        let has_companions =
            needed.flat_map(|it| &it.missing).all(|it| facts.feedback.objects.contains_key(it));
        let is_for_some_nodes = component.is(keys::deploy::CONTAINER_TOOLKIT) || !component.rivals.is_empty();
        for (daemon_set, (is_due, _)) in component.daemon_sets.iter().zip(&self.daemon_sets) {
            let Some(wanted) = &daemon_set.write else { continue };
            let is_needed = if is_for_some_nodes { *is_due } else { has_nodes };
            match facts.store.daemon_set(&daemon_set.name) {
                Some(live) if has_companions => {
                    decision.writes.push(objects::replace_daemon_set(live, wanted.clone()))
                }
                None if has_companions && is_needed && !self.awaits_labels => {
                    decision.writes.push(Write::PutDaemonSet(wanted.clone()));
                }
                _ => {}
            }
        }
        self.fault =
            decision.writes[first..].iter().find_map(|write| facts.feedback.refusal(&write.target()));
    }

    /// `restarting` has the nodes on which this decision restarts some component. Each has one restart at a time.
    fn replace_pods(
        &mut self,
        facts: Facts,
        stacks: &Stacks,
        component: &Component,
        restarting: &mut BTreeSet<usize>,
        decision: &mut Decision,
    ) {
        let resource = &stacks.resources[component.resource];
        let mut room = match &resource.max_unavailable {
            Ok(limit) => nodes_at_once(limit, self.desired).saturating_sub(self.unavailable),
            Err(error) => {
                let fault = Hold::new(Reason::ReconcileFailed, error.to_string());
                self.fault = self.fault.take().or(Some(fault).filter(|_| self.outdated > 0));
                return;
            }
        };
        let new_pods: Vec<_> = (0..component.daemon_sets.len())
            .map(|it| self.try_new_pod(facts, stacks, component, it, decision))
            .collect();

        // A pod that does not work is replaced whatever the budget: that is how a revert reaches it.
        let (working, broken): (Vec<Trouble>, Vec<Trouble>) =
            self.candidates.iter().partition(|at| at.link.state == LinkState::Ready);
        for at in broken.into_iter().chain(working) {
            let Some(NewPod::Admitted(template)) = at.link.daemon_set.map(|it| &new_pods[it]) else {
                continue;
            };
            let Some(pod) = at.link.pod(facts.nodes[at.node].entry) else { continue };
            if room == 0 && at.link.state == LinkState::Ready {
                break;
            }
            room = room.saturating_sub(1);
            if !restarting.insert(at.node) && at.link.state == LinkState::Ready {
                continue;
            }
            self.fault = self.fault.take().or_else(|| facts.feedback.refusal(&Target::Pod(pod.uid.clone())));
            let origin = Origin { driver: component.name.into(), new_pod: template.clone() };
            decision.origins.insert(pod.uid.clone(), origin);
            decision.writes.push(Write::delete_pod(PodRef { is_component_update: true, ..pod.into() }));
        }
    }

    /// Offers a dry run of a DaemonSet's pod, while some node needs a new one.
    fn try_new_pod(
        &mut self,
        facts: Facts,
        stacks: &Stacks,
        component: &Component,
        index: usize,
        decision: &mut Decision,
    ) -> NewPod {
        let (daemon_set, (_, pod_is_missing)) = (&component.daemon_sets[index], self.daemon_sets[index]);
        let live = facts.store.daemon_set(&daemon_set.name).filter(|_| daemon_set.makes_current_pods);
        let Some(live) = live.filter(|_| pod_is_missing || !self.candidates.is_empty()) else {
            return NewPod::NotNow;
        };
        if stacks.resources[component.resource].skips_dry_run {
            return NewPod::Admitted(None);
        }
        let dry_run = DryRun { pod_is_missing, ..DryRun::of(live) };
        let template = dry_run.template.clone();
        decision.dry_runs.push(dry_run);
        let refusal = facts.feedback.refused_pods.get(&template);
        match refusal.filter(|it| pod_is_missing || it.kind != RefusalKind::OnePodTooMany) {
            Some(refusal) => {
                self.fault.get_or_insert_with(|| Hold::new(Reason::PodRefused, &*refusal.message));
                NewPod::NotNow
            }
            None => NewPod::Admitted(Some(template)),
        }
    }
}

enum NewPod {
    NotNow,
    /// Not known to be refused. The ledger deletes no pod until the dry run of this template has passed.
    Admitted(Option<std::sync::Arc<str>>),
}

/// driver-manager is about to restart the pod anyway, and a toolkit restart would disturb the node's drain. Once
/// the new driver is ready, the node may be waiting for just this component to be mended.
fn is_in_driver_upgrade(assessed: AssessedNode) -> bool {
    let assessment = assessed.assessment;
    assessment.standing.is_admitted() && !(assessment.is_ready() && assessment.need() == Need::None)
}

/// A percentage is rounded up, and 0 counts as 1, so that a rollout can always go on.
fn nodes_at_once(limit: &IntOrString, nodes: usize) -> usize {
    let count = match limit {
        IntOrString::Int(count) => usize::try_from(*count).ok(),
        IntOrString::String(text) => match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().map(|percent| nodes.saturating_mul(percent).div_ceil(100)),
            None => text.parse().ok(),
        },
    };
    count.unwrap_or(1).max(1)
}
