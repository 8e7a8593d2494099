//! The components of one resource, added up.

use gpu_driver_api::{Blocker, ComponentStatus, MOST_BLOCKERS, Reason, State};
use gpu_driver_model::syntax::one_line;
use gpu_driver_upgrade::Wait;

use crate::components::{Progress, ResourceStack, StackOutcome, describe, keeps_its_plugin};
use crate::drivers::{Facts, InCluster};
use crate::store::{NodeName, ResourceId, ResourceKind};

const WITHOUT_DISCOVERY: &str = "no node has the labels of Node Feature Discovery. Without it, GPU nodes must be \
    labelled nvidia.com/gpu.present=true by hand, and gfd's labels never appear, nor with them migManager and mps; \
    install its chart with charts/node-feature-discovery-values.yaml, or switch gfd off";

pub(super) struct StackSummary<'a> {
    pub(super) resource: &'a ResourceStack,
    pub(super) lines: Vec<ComponentStatus>,
    /// Without their dates.
    pub(super) blockers: Vec<Blocker>,
    pub(super) notes: Vec<String>,
    /// The first component that cannot be written, by NVIDIA's name for it.
    pub(super) fault: Option<(&'static str, Wait)>,
    /// NVIDIA's names for the components that are not ready.
    pub(super) unready_states: Vec<&'static str>,
    /// What the first of them waits for.
    pub(super) unfinished: Option<String>,
    /// Whether one of them works on no node, though it has had its time.
    pub(super) never_came_up: bool,
}

impl<'a> StackSummary<'a> {
    /// `None` for a kind of resource that has no components.
    pub(super) fn new(facts: Facts, outcome: &'a StackOutcome, id: &ResourceId) -> Option<Self> {
        let position = outcome.stacks.position_of(id)?;
        let resource = &outcome.stacks.resources[position];
        let mut summary = Self {
            resource,
            lines: Vec::new(),
            blockers: Vec::new(),
            notes: resource.not_acted_on.clone(),
            fault: None,
            unready_states: Vec::new(),
            unfinished: None,
            never_came_up: false,
        };
        let all = 0..outcome.stacks.components.len();
        let its_own: Vec<_> = all.filter(|it| outcome.stacks.components[*it].resource == position).collect();
        for &component in &its_own {
            summary.add_line(outcome, component);
            summary.never_came_up |= outcome.progress[component].never_came_up;
        }
        summary.add_blockers(outcome, &its_own, &outcome.claims[position]);

        if !its_own.is_empty() && !facts.counts.cluster.has((), InCluster::HasDiscoveryLabels) {
            summary.notes.push(WITHOUT_DISCOVERY.into());
        }
        let has_no_node = !its_own.is_empty() && its_own.iter().all(|it| outcome.progress[*it].desired == 0);
        if id.kind == ResourceKind::ClusterPolicy && has_no_node && !facts.store.gpu_clusters.is_empty() {
            summary.notes.push(
                "beside a GPUCluster, its components run only on nodes that have its own driver".into(),
            );
        }
        Some(summary)
    }

    fn add_line(&mut self, outcome: &StackOutcome, position: usize) {
        let (component, progress) = (&outcome.stacks.components[position], &outcome.progress[position]);
        let fault = component.fault.as_ref().or(progress.fault.as_ref());
        let Progress { desired, ready, updated, .. } = *progress;
        let on_node = |node: &NodeName| {
            Some(format!("node {node}: {}", describe(outcome, outcome.on_node(position, node)?).detail))
        };
        let first_node = progress.troubled.first().copied().or(progress.first_waiting).and_then(on_node);
        let update = (updated < desired && ready > updated)
            .then(|| format!("{updated} of {desired} nodes are updated"));
        let to_come = (progress.to_come > 0)
            .then(|| format!("nodes that have yet to change to it: {}", progress.to_come));
        let causes = [
            fault.map(|it| it.detail.clone()),
            component.unready_deployment.clone(),
            update,
            to_come,
            first_node,
        ];
        let mut sentences: Vec<_> = causes.into_iter().flatten().collect();
        let is_ready = sentences.is_empty() && ready == desired && updated == desired;

        if !is_ready {
            self.unfinished.get_or_insert_with(|| format!("{}: {}", component.name, sentences.join("; ")));
            if !self.unready_states.contains(&component.state) {
                self.unready_states.push(component.state);
            }
        }
        if let Some(fault) = fault {
            self.fault.get_or_insert_with(|| (component.state, fault.clone()));
        }
        let rivals = progress.other_plugins.iter().filter_map(|(has_ours, sum)| {
            let (ours, nodes) = (if *has_ours { "runs too" } else { "is not added" }, sum.amount);
            let rival = &component.rivals[outcome.on_node(position, sum.nodes.first()?)?.link.rival?];
            let (namespace, name) = (&rival.namespace, &rival.name);
            Some(format!(
                "ours {ours} where DaemonSet {namespace}/{name} runs someone else's plugin (nodes: {nodes})"
            ))
        });
        let notes: Vec<_> = component.notes.iter().cloned().chain(rivals).collect();
        self.notes.extend(notes.iter().map(|note| format!("{}: {note}", component.name)));
        sentences.extend(notes);
        let why = self.resource.why_visible_devices.as_ref().filter(|_| component.name == "toolkit");
        sentences.extend(why.map(|why| {
            format!(
                "NVIDIA_VISIBLE_DEVICES is honoured in any pod that NVIDIA's runtime starts, because {why}"
            )
        }));

        let capped = |count: usize| count.try_into().unwrap_or(i32::MAX);
        let mut line = ComponentStatus::default();
        line.name = component.name.into();
        line.state = if is_ready { State::Ready } else { State::NotReady };
        (line.desired, line.ready, line.updated) = (capped(desired), capped(ready), capped(updated));
        line.message = one_line(&sentences.join("; "));
        self.lines.push(line);
    }

    /// Components take turns, so that one which fails everywhere hides no other. Of those that only wait for
    /// another resource's driver, one a node is named.
    fn add_blockers(&mut self, outcome: &StackOutcome, components: &[usize], claims: &[(&str, Wait)]) {
        let (mut troubled, mut waiting) = (Vec::new(), Vec::new());
        for &component in components {
            let progress = &outcome.progress[component];
            troubled
                .extend(progress.troubled.iter().enumerate().map(|(turn, node)| (turn, component, *node)));
            waiting.extend(progress.awaiting_others_driver.iter().map(|node| (component, *node)));
        }
        troubled.sort_by_key(|(turn, ..)| *turn);
        waiting.sort_by_key(|(_, node)| *node);
        waiting.dedup_by_key(|(_, node)| *node);

        let of_claims = claims.iter().map(|(node, hold)| blocker(node, "draDriver", hold));
        let troubled = troubled.into_iter().map(|(_, component, node)| (component, node));
        let of_pods = troubled.chain(waiting).filter_map(|(component, node)| {
            let at = outcome.on_node(component, node)?;
            Some(blocker(node, at.component.name, &describe(outcome, at)))
        });
        let of_changes = components.iter().flat_map(|&component| {
            let (name, held) =
                (outcome.stacks.components[component].name, &outcome.progress[component].held_back);
            held.iter().map(move |(node, reason)| blocker(node, name, &keeps_its_plugin(*reason)))
        });
        self.blockers = of_claims.chain(of_pods).chain(of_changes).take(MOST_BLOCKERS).collect();
        if let Some((node, hold)) = claims.first() {
            self.unfinished = Some(format!("draDriver: node {node}: {}", hold.detail));
        }
    }

    /// The reason and message of the condition that says whether components are managed.
    pub(super) fn management(&self) -> (bool, Reason, String) {
        if self.resource.is_managed {
            return (true, Reason::Reconciled, String::new());
        }
        let reason = Reason::ComponentsNotAskedFor;
        (false, reason, format!("{} {}", reason.meaning(), reason.advice()))
    }
}

fn blocker(node: &str, component: &str, hold: &Wait) -> Blocker {
    let mut blocker = Blocker::default();
    blocker.node = node.into();
    blocker.component = Some(component.into());
    blocker.reason = hold.reason.to_string();
    blocker.message = one_line(&hold.detail);
    blocker
}
