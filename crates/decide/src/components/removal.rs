//! Removing what is no longer asked for, in an order that strands no pod.

use gpu_driver_api::components::with_label;
use gpu_driver_api::{Reason, keys};
use gpu_driver_model::eviction::{Rules, screen};
use gpu_driver_model::{Controller, Pod};
use gpu_driver_render::CompanionKind;
use gpu_driver_stack::PART_LABEL;
use gpu_driver_upgrade::Hold;
use k8s_openapi::api::apps::v1::DaemonSet;

use super::component::Component;
use super::ownership::{is_owned_by, label, metadata};
use super::progress::Progress;
use super::stacks::Stacks;
use crate::decision::{Decision, Target, Write};
use crate::drivers::Facts;
use crate::objects::delete_daemon_set;
use crate::store::{NodeEntry, Store};

/// The objects of a resource that it no longer asks for.
#[derive(Clone, Debug, Default)]
pub(super) struct Leftovers {
    /// By name, less the DRA plugin.
    daemon_sets: Vec<String>,
    /// The name and UID of the DRA plugin's DaemonSet, which goes last.
    dra_plugin: Option<(String, String)>,
    /// Each with the name of the component that it was written for.
    companions: Vec<(String, Write)>,
    /// The DaemonSets of NVIDIA's operator that no component adopts. They are not ours to delete.
    unadopted: Vec<String>,
}

impl Leftovers {
    pub(super) fn new(uid: &str, wanted: &[Component], store: &Store) -> Self {
        let stays = |part: &str| {
            wanted.iter().any(|it| it.name == part && (it.fault.is_some() || it.is_left_to_others))
        };
        let is_wanted =
            |live: &DaemonSet| wanted.iter().flat_map(|it| &it.daemon_sets).any(|it| it.name == name(live));
        let has_faults = wanted.iter().any(|it| it.fault.is_some());
        let mut leftovers = Self::default();
        for live in owned_daemon_sets(uid, store).filter(|live| !is_wanted(live)) {
            match label(&live.metadata, PART_LABEL) {
                Some(part) if !stays(part) => leftovers.add_daemon_set(live),
                None if !has_faults => leftovers.unadopted.push(name(live).into()),
                _ => {}
            }
        }
        leftovers.add_companions(uid, store, |part, target| {
            part.is_some_and(|part| !stays(part)) && !wanted.iter().any(|it| it.companions.contains(target))
        });
        leftovers
    }

    /// All of a GPUCluster's DaemonSets, whichever operator wrote them, and the DeviceClasses, so that no new
    /// claim is allocated meanwhile. Garbage collection takes the rest.
    pub(super) fn on_deletion(uid: &str, store: &Store) -> Self {
        let mut leftovers = Self::default();
        owned_daemon_sets(uid, store).for_each(|live| leftovers.add_daemon_set(live));
        leftovers.add_companions(uid, store, |_, it| {
            matches!(it, Target::Companion(CompanionKind::DeviceClass, _))
        });
        leftovers
    }

    fn add_daemon_set(&mut self, live: &DaemonSet) {
        if with_label(keys::deploy::DRA_DRIVER).and_then(|row| row.daemon_set) == Some(name(live)) {
            self.dra_plugin = Some((name(live).into(), live.metadata.uid.clone().unwrap_or_default()));
        } else {
            self.daemon_sets.push(name(live).into());
        }
    }

    fn add_companions(&mut self, uid: &str, store: &Store, is_to_go: impl Fn(Option<&str>, &Target) -> bool) {
        for (&kind, all) in &store.companions {
            for (name, live) in all.iter().filter(|(_, live)| !live.is_deleting()) {
                let part = live.label(PART_LABEL);
                if is_to_go(part, &Target::Companion(kind, name.clone())) && is_owned_by(&metadata(live), uid)
                {
                    let write = Write::DeleteCompanion(kind, name.clone(), live.text("/metadata/uid").into());
                    self.companions.push((part.unwrap_or_default().into(), write));
                }
            }
        }
    }

    pub(super) fn note(&self) -> Option<String> {
        (!self.unadopted.is_empty()).then(|| {
            let names = self.unadopted.join(", ");
            format!("these DaemonSets of NVIDIA's operator run on unmanaged, until you delete them: {names}")
        })
    }

    /// Whether the node has a pod of a DRA plugin that is to go.
    pub(super) fn has_plugin_on(&self, entry: &NodeEntry) -> bool {
        let Some((_, uid)) = &self.dra_plugin else { return false };
        entry.pods.iter().filter_map(|pod| pod.component.as_ref()).any(|pod| *pod.owner_uid == **uid)
    }
}

fn name(live: &DaemonSet) -> &str {
    live.metadata.name.as_deref().unwrap_or_default()
}

fn owned_daemon_sets<'a>(uid: &'a str, store: &'a Store) -> impl Iterator<Item = &'a DaemonSet> {
    store.component_daemon_sets().filter(move |live| is_owned_by(&live.metadata, uid))
}

/// Deletes those leftovers of one resource that can go now. Returns the nodes that its DRA plugin waits for.
pub(super) fn advance<'a>(
    facts: Facts<'a>,
    stacks: &Stacks,
    position: usize,
    progress: &[Progress],
    decision: &mut Decision,
) -> Vec<(&'a str, Hold)> {
    let resource = &stacks.resources[position];
    let leftovers = &resource.leftovers;
    let waits = release_claims(facts, leftovers, resource.is_deleting, decision);
    let plugin = leftovers.dra_plugin.iter().map(|(name, _)| name);
    let due = leftovers
        .daemon_sets
        .iter()
        .chain(plugin.filter(|_| waits.is_empty() && leftovers.daemon_sets.is_empty()));
    let live = due.filter_map(|name| facts.store.daemon_set(name));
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
/// drain would. Switching the plugin off waits for them.
fn release_claims<'a>(
    facts: Facts<'a>,
    leftovers: &Leftovers,
    is_deleting: bool,
    decision: &mut Decision,
) -> Vec<(&'a str, Hold)> {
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
        let Some(first) = holders.first() else { continue };
        let mut detail =
            format!("pod {} holds a GPU claim, and cannot end without the DRA plugin", first.path());
        if is_deleting && !may_evict {
            detail.push_str("; it is not evicted while DeviceClass gpu.nvidia.com exists");
        }
        let is_job = |pod: &&&Pod| {
            !pod.terminating && !pod.is_placeholder() && pod.controller != Controller::DaemonSet
        };
        for &pod in holders.iter().filter(is_job).filter(|_| may_evict) {
            let obstacle = screen(&[pod], Rules::default(), &store.budgets).err();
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
        waits.push((assessed.node.name.as_str(), Hold::new(Reason::ClaimsHeld, refusal.unwrap_or(detail))));
    }
    waits
}
