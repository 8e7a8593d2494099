//! Removing what is no longer asked for, in an order that strands no pod.

use gpu_driver_api::Reason;
use gpu_driver_api::components::with_label;
use gpu_driver_api::keys::deploy;
use gpu_driver_model::eviction::{Rules, screen};
use gpu_driver_model::{Controller, Pod};
use gpu_driver_render::CompanionKind;
use gpu_driver_upgrade::Wait;

use super::leftovers::Leftovers;
use super::progress::Progress;
use super::stacks::Stacks;
use crate::decision::{Decision, Write};
use crate::drivers::{AssessedNode, Facts};
use crate::objects::delete_daemon_set;

/// Deletes those leftovers of one resource that can go now. Returns the nodes that its DRA plugin waits for.
pub(super) fn advance<'a>(
    facts: Facts<'a>,
    stacks: &Stacks,
    position: usize,
    progress: &[Progress],
    decision: &mut Decision,
) -> Vec<(&'a str, Wait)> {
    let resource = &stacks.resources[position];
    let leftovers = &resource.leftovers;
    let waits = release_claims(facts, stacks, leftovers, resource.is_deleting, decision);
    let plugin = leftovers.dra_plugin.iter().map(|(name, _)| name);
    let due = leftovers
        .daemon_sets
        .iter()
        .chain(plugin.filter(|_| waits.is_empty() && leftovers.daemon_sets.is_empty()));
    // As a pod from NVIDIA's operator stops, it unbinds the GPUs.
    let has_machine = |it: AssessedNode| it.assessment.hosts_machines && it.entry.has_machine();
    let serves_machine = |name: &str| {
        with_label(deploy::VFIO_MANAGER).and_then(|row| row.daemon_set) == Some(name)
            && facts.all_nodes().any(has_machine)
    };
    let live = due.filter(|name| !serves_machine(name)).filter_map(|name| facts.store.daemon_set(name));
    decision.writes.extend(live.filter(|it| it.metadata.deletion_timestamp.is_none()).map(delete_daemon_set));

    // A pod with earlier settings needs its ServiceAccount, ConfigMap and RuntimeClass whenever it restarts.
    let updating =
        || stacks.components.iter().zip(progress).filter(|(_, it)| it.outdated > 0).map(|(it, _)| it.name);
    for (part, write) in &leftovers.companions {
        let is_needed = match write {
            Write::DeleteCompanion(
                CompanionKind::DeviceClass | CompanionKind::Service | CompanionKind::ServiceMonitor,
                ..,
            ) => false,
            Write::DeleteCompanion(CompanionKind::RuntimeClass, ..) => updating().next().is_some(),
            _ => leftovers.dra_plugin.is_some() || updating().any(|name| name == part),
        };
        decision.writes.extend((!is_needed).then(|| write.clone()));
    }
    waits
}

/// A pod that holds a claim cannot end without the DRA plugin. Deleting the GPUCluster evicts such pods, as a
/// drain would, except where the device plugin takes over: those nodes are drained in their turn. Switching the plugin off waits for them.
fn release_claims<'a>(
    facts: Facts<'a>,
    stacks: &Stacks,
    leftovers: &Leftovers,
    is_deleting: bool,
    decision: &mut Decision,
) -> Vec<(&'a str, Wait)> {
    if leftovers.dra_plugin.is_none() {
        return Vec::new();
    }
    let store = facts.store;
    // While claims can still be allocated, an evicted pod would come straight back.
    let may_evict = is_deleting && store.companion(CompanionKind::DeviceClass, "gpu.nvidia.com").is_none();
    let mut waits = Vec::new();
    for assessed in facts.all_nodes().filter(|it| leftovers.has_plugin_on(it.entry)) {
        let holders: Vec<_> =
            assessed.entry.pods.iter().filter(|pod| pod.may_hold_gpu_claim(&store.claims)).collect();
        let successor = assessed.assessment.plugin_change.and_then(|change| stacks.deployable(change.to));
        let Some(first) = holders.first() else {
            // Without the plugin, all such nodes would change at once.
            if successor.is_some() && !assessed.node.not_ready {
                let detail = "it keeps the DRA plugin until its turn to change to the device plugin";
                waits.push((assessed.node.name.as_str(), Wait::new(Reason::Upgrading, detail)));
            }
            continue;
        };
        let mut detail =
            format!("pod {} holds a GPU claim, and cannot end without the DRA plugin", first.path());
        if is_deleting && !may_evict {
            detail.push_str("; it is not evicted while DeviceClass gpu.nvidia.com exists");
        }
        let is_job = |pod: &&&Pod| {
            !pod.terminating && !pod.is_placeholder() && pod.controller != Controller::DaemonSet
        };
        let takes_slot = successor.is_some() && assessed.assessment.upgraded_by.is_some();
        for &pod in holders.iter().filter(is_job).filter(|_| may_evict && !takes_slot) {
            let of_job = store.jobs.as_ref().and_then(|jobs| jobs.obstacle(pod));
            let obstacle = of_job.or_else(|| screen(&[pod], Rules::default(), &store.budgets).err());
            // A disruption budget may open, and some applications act only once an eviction is asked for.
            if obstacle.as_ref().is_none_or(|it| it.reason == Reason::DisruptionBudget) {
                decision.writes.push(Write::Evict(pod.into()));
            }
            if let Some(obstacle) = obstacle {
                detail =
                    format!("{obstacle}, and holds a GPU claim; the DRA plugin stays until it has ended");
            }
        }
        let refusal =
            facts.feedback.nodes.get(&assessed.node.name).map(|failure| failure.wait.detail.clone());
        waits.push((assessed.node.name.as_str(), Wait::new(Reason::ClaimsHeld, refusal.unwrap_or(detail))));
    }
    waits
}
