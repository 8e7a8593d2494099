//! The state of a resource, and why. Many of the messages are those of NVIDIA's operator, which alerts
//! and scripts look for.

use gpu_driver_api::{Reason, RolloutPhase, State};
use gpu_driver_placement::{Gate, delegates};

use super::resource::StoredResource;
use super::summary::Summary;
use crate::drivers::{DriverIndex, Drivers, Facts, InCluster};

pub(super) struct Verdict {
    pub(super) state: State,
    pub(super) reason: Reason,
    pub(super) message: String,
}

fn ready(reason: Reason, message: &str) -> Verdict {
    Verdict { state: State::Ready, reason, message: message.into() }
}

fn not_ready(reason: Reason, message: impl Into<String>) -> Verdict {
    Verdict { state: State::NotReady, reason, message: message.into() }
}

/// The first of these rules that applies gives the state.
pub(super) fn judge(
    facts: Facts,
    drivers: &Drivers,
    resource: &StoredResource,
    summary: &Summary,
) -> Verdict {
    second_policy_is_ignored(facts, resource)
        .or_else(|| has_fault(facts, resource, summary))
        .or_else(|| shares_a_node(facts, summary))
        .or_else(|| is_rolled_back(summary))
        .or_else(|| has_faulty_component(summary))
        // Every driver upgrade stops components, so that is the better reason.
        .or_else(|| {
            waits_for_delegated_drivers(facts, drivers, resource).filter(|_| summary.unfinished.is_none())
        })
        .or_else(|| is_unfinished(resource, summary))
        .unwrap_or_else(|| with_sick_nodes(is_ready(facts, resource, summary), summary))
}

fn with_sick_nodes(mut verdict: Verdict, summary: &Summary) -> Verdict {
    if let nodes @ 1.. = summary.report.unhealthy_nodes {
        verdict.message += &format!("; nodes with a sick GPU: {nodes}");
    }
    verdict
}

fn second_policy_is_ignored(facts: Facts, resource: &StoredResource) -> Option<Verdict> {
    let in_force = facts.config.policy_name();
    if !resource.is_policy() || resource.is_deleting() || in_force == Some(&resource.id.name) {
        return None;
    }
    let older = in_force.unwrap_or_default();
    let message = format!("ClusterPolicy {older} is older and in force; delete one of the two");
    Some(Verdict { state: State::Ignored, reason: Reason::ReconcileFailed, message })
}

fn has_fault(facts: Facts, resource: &StoredResource, summary: &Summary) -> Option<Verdict> {
    let fault = summary.fault.as_ref()?;
    let context = if resource.is_deleting() { "its deletion waits for this: " } else { "" };
    let message = format!("{context}{}", fault.detail);
    if fault.reason == Reason::NoConfiguration && facts.config.gate == Gate::Disabled {
        return Some(Verdict { state: State::Disabled, reason: Reason::Reconciled, message });
    }
    Some(not_ready(fault.reason, message))
}

fn shares_a_node(facts: Facts, summary: &Summary) -> Option<Verdict> {
    let (node, drivers) = summary.contested?;
    let names = facts.catalog.names(drivers);
    let message = format!("multiple NVIDIADrivers match the same node {node}: [{names}]; change a selector");
    Some(not_ready(Reason::ConflictingNodeSelector, message))
}

fn is_rolled_back(summary: &Summary) -> Option<Verdict> {
    let rollout = summary.status.rollout.as_ref().filter(|it| it.phase == Some(RolloutPhase::RolledBack))?;
    let image = rollout.last_ready.as_ref().and_then(|last| last.image.as_deref()).unwrap_or_default();
    let cause = rollout.message.as_deref().unwrap_or_default();
    Some(not_ready(Reason::RolledBack, format!("rolled back to {image}, because {cause}")))
}

fn has_faulty_component(summary: &Summary) -> Option<Verdict> {
    let (state, fault) = summary.stack.as_ref()?.fault.as_ref()?;
    Some(not_ready(fault.reason, format!("Failed to reconcile {state}: {}", fault.detail)))
}

fn is_unfinished(resource: &StoredResource, summary: &Summary) -> Option<Verdict> {
    let of_stack = summary.stack.as_ref().and_then(|stack| stack.unfinished.as_ref());
    let detail = summary.unfinished.as_ref().or(of_stack)?;
    let is_driver = summary.unfinished.is_some();
    let reason = if is_driver { Reason::DriverNotReady } else { Reason::OperandNotReady };
    Some(if resource.is_deleting() {
        not_ready(reason, format!("being deleted once its nodes have left it: {detail}"))
    } else if resource.is_policy() {
        let components = summary.stack.iter().flat_map(|stack| stack.unready_states.iter().copied());
        let states: Vec<_> =
            is_driver.then_some(summary.unfinished_state).into_iter().chain(components).collect();
        let message =
            format!("ClusterPolicy is not ready; states not ready: [{}]; {detail}", states.join(" "));
        not_ready(Reason::OperandNotReady, message)
    } else if is_driver {
        not_ready(reason, format!("Waiting for driver pod to be ready: {detail}"))
    } else {
        not_ready(reason, format!("Waiting for operand pods to be ready: {detail}"))
    })
}

/// A ClusterPolicy that hands drivers to NVIDIADrivers is not ready while one of those is upgrading.
fn waits_for_delegated_drivers(
    facts: Facts,
    drivers: &Drivers,
    resource: &StoredResource,
) -> Option<Verdict> {
    if !resource.is_policy() || !facts.config.policy.as_ref().is_some_and(delegates) {
        return None;
    }
    let mut all = facts.catalog.drivers.iter_enumerated();
    let is_upgrading = all.any(|(index, driver)| {
        !driver.kind.is_policy() && driver.upgrades_automatically() && is_under_way(drivers, index)
    });
    let message = "ClusterPolicy is not ready; NVIDIADriver upgrade has not completed";
    is_upgrading.then(|| not_ready(Reason::OperandNotReady, message))
}

/// Nodes that a person has labelled to be skipped do not count.
fn is_under_way(drivers: &Drivers, driver: DriverIndex) -> bool {
    let skipped = drivers.waits.reasons(driver).find(|(reason, _)| *reason == Reason::Skipped);
    let tally = drivers.upgrades[driver].report().tally;
    tally.waiting > skipped.map_or(0, |(_, nodes)| nodes) || tally.upgrading + tally.failed > 0
}

fn is_ready(facts: Facts, resource: &StoredResource, summary: &Summary) -> Verdict {
    let has = |what| facts.counts.cluster.has((), what);
    if !has(InCluster::HasGpu) && !has(InCluster::HasDiscoveryLabels) {
        ready(Reason::NfdLabelsMissing, "No NFD labels found")
    } else if !has(InCluster::HasGpu) {
        ready(Reason::NoGpuNodes, "No GPU node found, watching for new nodes to join the cluster.")
    } else if resource.is_policy() {
        ready(Reason::Reconciled, "ClusterPolicy is ready as all resources have been successfully reconciled")
    } else if summary.status.nodes.is_some_and(|nodes| nodes.desired == 0) {
        ready(Reason::NoGpuNodes, "No GPU node is due this driver")
    } else {
        ready(Reason::Reconciled, "All resources have been successfully reconciled")
    }
}
