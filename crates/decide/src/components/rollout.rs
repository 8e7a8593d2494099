//! Writing each component's objects, and handing its outdated pods to the gate.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::NodePatch;
use gpu_driver_upgrade::{Amount, Restarts, Wait};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::counts::{self, Count};
use super::gate::Gate;
use super::node::{NodeComponents, broken_before};
use super::on_node::OnNode;
use super::progress::Progress;
use super::settling::overdue_at;
use super::stacks::Stacks;
use super::{plugin_change, removal};
use crate::decision::{Decision, DryRun, Origin, PodRef, RefusalKind, Target, Write};
use crate::drivers::{Drivers, Facts};
use crate::objects;
use crate::store::NodeName;
use crate::totals::{Share, Totals};

/// What is kept of the components between decisions.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rollouts {
    pub(crate) nodes: HashMap<NodeName, NodeComponents>,
    /// Whether a DRA plugin waits for pods to end, which a disruption budget may hold.
    pub(crate) awaits_claims: bool,
    /// By position in [`Stacks::components`].
    totals: Totals<usize, Count>,
    gate: Gate,
}

/// What one decision found out about the components, for status.
pub(crate) struct StackOutcome<'a> {
    pub(super) facts: Facts<'a>,
    pub(crate) stacks: &'a Stacks,
    pub(super) gate: &'a Gate,
    pub(crate) nodes: &'a HashMap<NodeName, NodeComponents>,
    /// By position in [`Stacks::components`].
    pub(crate) progress: Vec<Progress<'a>>,
    /// By position in [`Stacks::resources`]: the nodes on which its DRA plugin cannot go yet, and why.
    pub(crate) claims: Vec<Vec<(&'a str, Wait)>>,
}

impl Rollouts {
    /// Adds the writes for all components to `decision`, after those of the drivers.
    pub(crate) fn decide<'a>(
        &'a mut self,
        facts: Facts<'a>,
        stacks: &'a Stacks,
        drivers: &Drivers,
        decision: &mut Decision,
    ) -> StackOutcome<'a> {
        self.recount(facts, stacks, Gate::new(facts, drivers));
        let Self { nodes, awaits_claims, totals, gate } = self;
        let all = stacks.components.iter().enumerate();
        let progress = all.map(|(at, it)| Progress::new(totals, at, it.daemon_sets.len())).collect();
        let mut outcome = StackOutcome { facts, stacks, gate, nodes, progress, claims: Vec::new() };

        let mut restarts = Restarts::default();
        for position in 0..stacks.components.len() {
            let of_objects = outcome.write_objects(position, decision);
            let of_pods = outcome.replace_pods(position, totals, &mut restarts, decision);
            outcome.progress[position].fault = of_objects.or(of_pods);
            outcome.progress[position].never_came_up = outcome.never_came_up(position, decision);
            decision.wake(outcome.progress[position].wake_at);
        }
        let removals = 0..stacks.resources.len();
        outcome.claims =
            removals.map(|it| removal::advance(facts, stacks, it, &outcome.progress, decision)).collect();
        *awaits_claims = outcome.claims.iter().any(|nodes| !nodes.is_empty());
        outcome
    }

    /// Brings the totals up to date with the nodes that have changed, with the time, and with the gate.
    fn recount(&mut self, facts: Facts, stacks: &Stacks, gate: Gate) {
        let mut due = BTreeSet::new();
        if self.gate != gate {
            self.gate = gate;
            due.extend(self.nodes.keys().cloned());
        }
        for (what, sum) in (0..stacks.components.len()).flat_map(|component| self.totals.of(component)) {
            if matches!(what, Count::AwaitsPartner(time) | Count::SettlesAt(time) if *time <= facts.now) {
                due.extend(sum.nodes.iter().cloned());
            }
        }
        for name in due.union(facts.changed) {
            let mut share = Share::default();
            if let Some((assessed, all)) = facts.node(name).zip(self.nodes.get(name)) {
                OnNode::all(assessed, all, stacks)
                    .for_each(|at| counts::add(facts, &self.gate, at, &mut share));
                plugin_change::count(&self.gate, stacks, assessed, &mut share);
            }
            self.totals.set(name, share);
        }
    }
}

impl<'a> StackOutcome<'a> {
    pub(crate) fn on_node(&self, component: usize, node: &str) -> Option<OnNode<'a>> {
        let mut all = OnNode::all(self.facts.node(node)?, self.nodes.get(node)?, self.stacks);
        all.find(|at| at.link.component == component)
    }

    /// One that works on some node has a sick node, and no fault of its own.
    fn never_came_up(&self, position: usize, decision: &mut Decision) -> bool {
        let progress = &self.progress[position];
        let troubled = progress.troubled.iter().filter(|_| progress.working == 0);
        let overdue = troubled.filter_map(|node| overdue_at(self.on_node(position, node)?)).min();
        decision.wake(overdue.filter(|at| self.facts.now < *at));
        overdue.is_some_and(|at| at <= self.facts.now)
    }

    /// Returns why one of them is refused.
    fn write_objects(&self, position: usize, decision: &mut Decision) -> Option<Wait> {
        let (facts, component, progress) =
            (self.facts, &self.stacks.components[position], &self.progress[position]);
        let first = decision.writes.len();
        decision.writes.extend(component.companion_writes.iter().cloned());

        let all = self.stacks.components.iter().zip(&self.progress);
        let of_resource = all.filter(|(it, _)| it.resource == component.resource);
        let has_nodes = of_resource.clone().any(|(_, progress)| progress.desired + progress.to_come > 0);
        // The DaemonSet controller backs off from a pod that is refused for lack of its account or its RuntimeClass.
        let needed = of_resource.filter(|(it, _)| it.name == component.name || it.name == "runtimeClasses");
        let has_companions =
            needed.flat_map(|(it, _)| &it.missing).all(|it| facts.feedback.objects.contains_key(it));
        let is_for_some_nodes = component.is(keys::deploy::CONTAINER_TOOLKIT) || !component.rivals.is_empty();
        for (daemon_set, (is_due, _)) in component.daemon_sets.iter().zip(&progress.daemon_sets) {
            let Some(wanted) = daemon_set.write.as_ref().filter(|_| has_companions) else { continue };
            let is_needed = if is_for_some_nodes { *is_due || progress.to_come > 0 } else { has_nodes };
            match facts.store.daemon_set(&daemon_set.name) {
                Some(live) => decision.writes.push(objects::replace_daemon_set(live, wanted.clone())),
                None if is_needed && !progress.awaits_labels => {
                    decision.writes.push(Write::PutDaemonSet(wanted.clone()));
                }
                None => {}
            }
        }
        decision.writes[first..].iter().find_map(|write| facts.feedback.refusal(&write.target()))
    }

    /// Returns why that is refused.
    fn replace_pods(
        &self,
        position: usize,
        totals: &'a Totals<usize, Count>,
        restarts: &mut Restarts<'a>,
        decision: &mut Decision,
    ) -> Option<Wait> {
        let (component, progress) = (&self.stacks.components[position], &self.progress[position]);
        let room = match &self.stacks.resources[component.resource].max_unavailable {
            Ok(limit) => nodes_at_once(limit, progress.desired).saturating_sub(progress.unavailable),
            Err(error) => {
                return (progress.outdated > 0)
                    .then(|| Wait::new(Reason::ReconcileFailed, error.to_string()));
            }
        };
        let new_pods: Vec<_> =
            (0..component.daemon_sets.len()).map(|it| self.try_new_pod(position, it, decision)).collect();
        let mut fault = new_pods
            .iter()
            .find_map(|it| if let NewPod::Refused(why) = it { Some(why.clone()) } else { None });
        if !new_pods.iter().any(|it| matches!(it, NewPod::Admitted(_))) {
            return fault;
        }
        let idle = totals.nodes(position, Count::ToComeWithoutSlot { held_by: None }).take(room);
        let changes: Vec<_> = idle.filter_map(|node| plugin_change::begin(self.facts.node(node)?)).collect();
        let room = room - changes.len();
        decision.writes.extend(changes);

        let pod_and_template = |node: &str| {
            let at = self.on_node(position, node)?;
            let NewPod::Admitted(template) = &new_pods[at.link.daemon_set?] else { return None };
            Some((at.pod()?, template))
        };
        let nodes = |is_serving| {
            let all = totals.nodes(position, Count::MayRestart { is_serving }).map(|node| &**node);
            all.filter(|node| pod_and_template(node).is_some())
        };
        for node in restarts.admit(room, nodes(false), nodes(true)) {
            if let Some(mark) = self.on_node(position, node).and_then(|at| self.mark_if_broken(at, totals)) {
                decision.writes.push(mark);
                continue;
            }
            let Some((pod, template)) = pod_and_template(node) else { continue };
            fault = fault.or_else(|| self.facts.feedback.refusal(&Target::Pod(pod.uid.clone())));
            let origin =
                Origin { driver: component.name.into(), new_pods: template.iter().cloned().collect() };
            decision.origins.insert(pod.uid.clone(), origin);
            decision.writes.push(Write::delete_pod(PodRef { is_component_update: true, ..pod.into() }));
        }
        fault
    }

    /// Notes on a node that its pod does not work, though those with the same settings do elsewhere. Once that pod
    /// has gone, nothing else would show that the new settings are not to blame.
    fn mark_if_broken(&self, at: OnNode, totals: &Totals<usize, Count>) -> Option<Write> {
        let node = at.assessed.node;
        let is_nodes_fault =
            !at.is_ready() && totals.has(at.link.component, Count::OldPodServes(at.settings()));
        if !is_nodes_fault || at.was_broken_before() || self.facts.feedback.nodes.contains_key(&node.name) {
            return None;
        }
        let names: Vec<_> = broken_before(node).chain([at.component.name]).collect();
        let mut patch = NodePatch::default();
        patch.annotate(node, keys::BROKEN_BEFORE, Some(&names.join(",")));
        Some(Write::patch_node(node, patch))
    }

    /// Offers a dry run of a DaemonSet's pod, while some node needs a new one.
    fn try_new_pod(&self, position: usize, index: usize, decision: &mut Decision) -> NewPod {
        let (component, progress) = (&self.stacks.components[position], &self.progress[position]);
        let (daemon_set, (_, pod_is_missing)) = (&component.daemon_sets[index], progress.daemon_sets[index]);
        let is_wanted = daemon_set.makes_current_pods && (pod_is_missing || progress.has_restarts);
        let Some(live) = self.facts.store.daemon_set(&daemon_set.name).filter(|_| is_wanted) else {
            return NewPod::NotNow;
        };
        if self.stacks.resources[component.resource].skips_dry_run {
            return NewPod::Admitted(None);
        }
        let dry_run = DryRun { pod_is_missing, ..DryRun::of(live) };
        let template = dry_run.template.clone();
        decision.dry_runs.push(dry_run);
        let refusal = self.facts.feedback.refused_pods.get(&template);
        match refusal.filter(|(kind, _)| pod_is_missing || *kind != RefusalKind::OnePodTooMany) {
            Some((_, why)) => NewPod::Refused(why.clone()),
            None => NewPod::Admitted(Some(template)),
        }
    }
}

enum NewPod {
    NotNow,
    Refused(Wait),
    /// Not known to be refused. The ledger deletes no pod until the dry run of this template has passed.
    Admitted(Option<Arc<str>>),
}

/// A percentage is rounded up, and 0 counts as 1, so that a rollout can always go on.
fn nodes_at_once(limit: &IntOrString, nodes: usize) -> usize {
    Amount::read("maxUnavailable", Some(limit), Amount::Nodes(1)).map_or(1, |amount| amount.of(nodes)).max(1)
}
