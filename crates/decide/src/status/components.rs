//! The components of one resource, added up.

use gpu_driver_api::{Blocker, ComponentStatus, Reason, State};
use gpu_driver_model::syntax::one_line;
use gpu_driver_upgrade::Hold;

use crate::components::{
    Component, Progress, ResourceStack, StackOutcome, Trouble, describe, driver_is_missing,
};
use crate::drivers::{Counts, Facts};
use crate::store::{ResourceId, ResourceKind};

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
    pub(super) fault: Option<(&'static str, Hold)>,
    /// NVIDIA's names for the components that are not ready.
    pub(super) unready_states: Vec<&'static str>,
    /// What the first of them waits for.
    pub(super) unfinished: Option<String>,
    /// Whether one of them works on no node, though it has had its time.
    pub(super) never_came_up: bool,
}

impl<'a> StackSummary<'a> {
    /// `None` for a kind of resource that has no components.
    pub(super) fn new(
        facts: Facts,
        counts: &Counts,
        outcome: &'a StackOutcome,
        id: &ResourceId,
    ) -> Option<Self> {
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
        let all = outcome.stacks.components.iter().zip(&outcome.progress);
        let its_own: Vec<_> = all.filter(|(component, _)| component.resource == position).collect();
        for (component, progress) in &its_own {
            summary.add_line(facts, outcome, component, progress);
            summary.never_came_up |= progress.never_came_up;
        }
        summary.add_blockers(facts, outcome, &its_own, &outcome.claims[position]);

        if !its_own.is_empty() && !counts.has_discovery_labels {
            summary.notes.push(WITHOUT_DISCOVERY.into());
        }
        let has_no_node = !its_own.is_empty() && its_own.iter().all(|(_, progress)| progress.desired == 0);
        if id.kind == ResourceKind::ClusterPolicy && has_no_node && !facts.store.gpu_clusters.is_empty() {
            summary.notes.push(
                "beside a GPUCluster, its components run only on nodes that have its own driver".into(),
            );
        }
        Some(summary)
    }

    fn add_line(&mut self, facts: Facts, outcome: &StackOutcome, component: &Component, progress: &Progress) {
        let fault = component.fault.as_ref().or(progress.fault.as_ref());
        let Progress { desired, ready, updated, .. } = *progress;
        let on_node = |at: &Trouble| {
            format!("node {}: {}", facts.nodes[at.node].node.name, describe(facts, outcome, *at).detail)
        };
        let first_node = progress.troubles.first().or(progress.waits.first()).map(on_node);
        let update = (updated < desired && ready > updated)
            .then(|| format!("{updated} of {desired} nodes are updated"));
        let causes =
            [fault.map(|it| it.detail.clone()), component.unready_deployment.clone(), update, first_node];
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
        let rivals = [(progress.left_to_rivals, "is not added"), (progress.beside_rivals, "runs too")];
        let rivals = rivals.into_iter().filter_map(|(tally, ours)| {
            let (nodes, first) = tally?;
            let rival = &component.rivals[first.link.rival?];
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
    fn add_blockers(
        &mut self,
        facts: Facts,
        outcome: &StackOutcome,
        components: &[(&Component, &Progress)],
        claims: &[(&str, Hold)],
    ) {
        let mut ranked: Vec<_> =
            components.iter().flat_map(|(_, it)| it.troubles.iter().enumerate()).collect();
        ranked.sort_by_key(|(turn, _)| *turn);
        let lacks_others_driver = |at: &&Trouble| {
            let assessed = facts.nodes[at.node];
            let owner = assessed.assessment.owner.map(|owner| &facts.catalog.drivers[owner].id);
            driver_is_missing(assessed) && owner != Some(&self.resource.id)
        };
        let mut waiting: Vec<_> =
            components.iter().flat_map(|(_, it)| &it.waits).filter(lacks_others_driver).collect();
        waiting.sort_by_key(|at| at.node);
        waiting.dedup_by_key(|at| at.node);

        let of_claims = claims.iter().map(|(node, hold)| blocker(node, "draDriver", hold));
        let of_pods = ranked.into_iter().map(|(_, at)| at).chain(waiting).map(|at| {
            let component = outcome.stacks.components[at.link.component].name;
            blocker(&facts.nodes[at.node].node.name, component, &describe(facts, outcome, *at))
        });
        self.blockers = of_claims.chain(of_pods).take(super::blockers::MOST_BLOCKERS).collect();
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

fn blocker(node: &str, component: &str, hold: &Hold) -> Blocker {
    let mut blocker = Blocker::default();
    blocker.node = node.into();
    blocker.component = Some(component.into());
    blocker.reason = hold.reason.to_string();
    blocker.message = one_line(&hold.detail);
    blocker
}
