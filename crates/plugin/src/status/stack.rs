//! The status of the components of one ClusterPolicy or GPUCluster.

use gpu_driver_api::{ComponentStatus, NodeCounts, Reason, State, Status, keys};
use gpu_driver_decide::ResourceId;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Serialize;

use super::StatusSource;
use super::offers::Offer;
use super::outcome::{Outcome, UNOBSERVED};
use crate::chain::{DRIVER, ESSENTIAL, GPUS};
use crate::drivers::component_fault;
use crate::output::{Page, Tone, age, is_cut, some_of_blockers};

/// The components of one resource in an [`Overview`](super::Overview).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct StackStatus {
    /// `clusterpolicy/NAME` or `gpucluster/NAME`.
    pub name: String,
    /// Where its components stand.
    pub outcome: Outcome,
    /// Whether the operator has seen its latest change. If not, the rest describes an earlier one.
    pub observed: bool,
    /// Where its status comes from.
    pub source: StatusSource,
    /// False while its components are left as they are.
    pub managed: bool,
    /// The steps from the driver to allocatable GPUs.
    pub chain: Vec<ChainStep>,
    /// The first step that some node has not reached.
    pub breaks_at: Option<String>,
    /// How many GPUs, shares and MIG devices the nodes offer, if the user may see that.
    pub allocatable: Option<usize>,
    /// Its `status.components`.
    pub components: Vec<ComponentStatus>,
    /// Up to 20 nodes on which a component is held up.
    pub blockers: Vec<ComponentBlocker>,
    /// Whether there may be more of them.
    #[serde(skip)]
    has_more_blockers: bool,
    /// What its spec asks for that the operator does not do, unless that is shown with its driver.
    pub not_acted_on: Vec<String>,
}

/// One step from the driver to allocatable GPUs, on all nodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ChainStep {
    /// `driver`, a component's name or `gpus`.
    pub name: String,
    /// The nodes that have reached it.
    pub ready: i32,
    /// The nodes that should.
    pub desired: i32,
}

/// A component that is held up on a node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ComponentBlocker {
    /// The node.
    pub node: String,
    /// The component.
    pub component: String,
    /// What it waits for.
    pub reason: String,
    /// The details.
    pub message: String,
    /// Since when.
    pub since: Option<Timestamp>,
}

impl StackStatus {
    /// `drivers` are the counts of the drivers that the components run on.
    pub(super) fn new(
        id: &ResourceId,
        meta: &ObjectMeta,
        status: Option<&Status>,
        source: StatusSource,
        drivers: &[NodeCounts],
        offer: Option<Offer>,
    ) -> Self {
        let status = status.cloned().unwrap_or_default();
        let condition = status.conditions.iter().find(|condition| condition.type_ == "ComponentsManaged");
        let managed = condition.map(|condition| condition.status == "True");
        // An annotation changes no generation.
        let asked = meta.annotations.as_ref().and_then(|all| all.get(keys::DEPLOY_COMPONENTS));
        let is_pending = asked.zip(managed).is_some_and(|(asked, managed)| (asked == "true") != managed);
        let observed = status.observed_generation == meta.generation && !is_pending;

        let is_faulty = component_fault(&status) == Some(Reason::ReconcileFailed);
        let has_more_blockers = is_cut(&status);
        let blockers = status.blockers.into_iter().filter_map(|blocker| {
            Some(ComponentBlocker {
                component: blocker.component?,
                node: blocker.node,
                reason: blocker.reason,
                message: blocker.message,
                since: blocker.since.map(|since| since.0),
            })
        });
        let blockers: Vec<_> = blockers.collect();
        let is_ready = blockers.is_empty() && status.components.iter().all(|it| it.state == State::Ready);
        let outcome = match (observed, is_ready) {
            _ if source.is_nvidias() => Outcome::Unknown,
            (true, true) => Outcome::Done,
            (true, false) if is_faulty => Outcome::Halted,
            _ => Outcome::UnderWay,
        };
        let chain = chain(&status.components, drivers, offer);
        Self {
            name: id.to_string(),
            outcome,
            observed,
            source,
            managed: managed != Some(false),
            breaks_at: chain.iter().find(|step| step.ready < step.desired).map(|step| step.name.clone()),
            allocatable: offer.map(|offer| offer.devices),
            chain,
            components: status.components,
            blockers,
            has_more_blockers,
            not_acted_on: status.not_acted_on,
        }
    }

    /// Whether it has components, or may be about to.
    pub(super) fn is_in_use(&self) -> bool {
        !self.components.is_empty() || self.outcome != Outcome::Done
    }

    pub(super) fn write(&self, page: &mut Page, now: Timestamp) {
        let ready = self.components.iter().filter(|component| component.state == State::Ready).count();
        let summary = match self.components.len() {
            _ if self.source != StatusSource::Operator => "components unknown".into(),
            0 if !self.managed => "components are not managed".into(),
            0 => "no components".into(),
            all => format!("{ready} of {all} components ready"),
        };
        page.gap();
        page.line(Tone::Heading, format!("{}: {summary}", self.name));
        if self.source != StatusSource::Operator {
            return self.source.write(page);
        }
        if !self.observed {
            page.line(Tone::Busy, UNOBSERVED);
        }
        self.write_chain(page);
        let rows = self.components.iter().map(|it| {
            // Some have no pod on GPU nodes.
            let of_all = |nodes| if it.desired == 0 { "-".into() } else { format!("{nodes}/{}", it.desired) };
            let tone = if it.state == State::Ready { Tone::Plain } else { self.outcome.tone() };
            (
                tone,
                [
                    it.name.clone(),
                    it.state.to_string(),
                    of_all(it.ready),
                    of_all(it.updated),
                    it.message.clone(),
                ],
            )
        });
        page.table(["COMPONENT", "STATE", "READY", "UPDATED", "DETAIL"], rows.collect());
        self.write_blockers(page, now);
        self.not_acted_on.iter().for_each(|note| page.line(Tone::Plain, format!("  Note: {note}")));
    }

    fn write_chain(&self, page: &mut Page) {
        if self.chain.is_empty() {
            return;
        }
        let steps = self.chain.iter().map(|step| format!("{} {}/{}", step.name, step.ready, step.desired));
        let steps = steps.collect::<Vec<_>>().join(" > ");
        let devices = self.allocatable.map(|count| format!(" ({count} allocatable)")).unwrap_or_default();
        match &self.breaks_at {
            None => page.line(Tone::Good, format!("  {steps}{devices}")),
            Some(step) => page.line(Tone::Busy, format!("  {steps}{devices}: breaks at {step}")),
        }
    }

    /// One row for each cause.
    fn write_blockers(&self, page: &mut Page, now: Timestamp) {
        let mut groups: Vec<(&ComponentBlocker, Vec<&str>)> = Vec::new();
        for blocker in &self.blockers {
            let is_alike = |first: &ComponentBlocker| {
                (&first.component, &first.reason, &first.message)
                    == (&blocker.component, &blocker.reason, &blocker.message)
            };
            match groups.iter_mut().find(|(first, _)| is_alike(first)) {
                Some((_, nodes)) => nodes.push(&blocker.node),
                None => groups.push((blocker, vec![&blocker.node])),
            }
        }
        let rows = groups.into_iter().map(|(first, nodes)| {
            let since = first.since.map_or("-".into(), |since| age(since, now));
            let ComponentBlocker { component, reason, message, .. } = first.clone();
            (
                Tone::Plain,
                [some_of_blockers(&nodes, self.has_more_blockers), component, since, reason, message],
            )
        });
        page.table(["NODE", "COMPONENT", "FOR", "REASON", "DETAIL"], rows.collect());
    }
}

/// Steps that no node is due are left out, as the driver is where the hosts have their own.
fn chain(components: &[ComponentStatus], drivers: &[NodeCounts], offer: Option<Offer>) -> Vec<ChainStep> {
    let step = |name: &str, ready, desired| ChainStep { name: name.into(), ready, desired };
    let Some(most) = components.iter().map(|component| component.desired).max() else { return Vec::new() };
    let total = |count: fn(&NodeCounts) -> i32| drivers.iter().map(count).fold(0, i32::saturating_add);
    let mut steps = vec![step(DRIVER, total(|nodes| nodes.ready), total(|nodes| nodes.desired))];
    let essential = components.iter().filter(|component| ESSENTIAL.contains(&component.name.as_str()));
    steps.extend(essential.map(|it| step(&it.name, it.ready, it.desired)));
    if let Some(offer) = offer {
        // Where someone else's plugin runs in place of ours, more nodes offer GPUs than are due our plugin.
        let plugin = steps.iter().find(|step| ["devicePlugin", "draDriver"].contains(&step.name.as_str()));
        let due = plugin.map(|plugin| plugin.desired).filter(|nodes| *nodes > 0).unwrap_or(most);
        let ready = offer.nodes.try_into().unwrap_or(i32::MAX);
        steps.push(step(GPUS, ready, due.max(ready)));
    }
    steps.retain(|step| step.desired > 0);
    steps
}
