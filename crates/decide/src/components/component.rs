//! One component: its objects, and what must be written for them.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::DaemonSetOutline;
use gpu_driver_render::components::{Objects, PART_LABEL, Part};
use gpu_driver_render::{Companion, CompanionKind};
use gpu_driver_upgrade::{Impact, Wait};

use super::daemon_set::{ComponentDaemonSet, Owner};
use super::deployment;
use crate::decision::{Target, Write};
use crate::objects::Reconciler;
use crate::objects::ownership::{is_owned_by, label, may_adopt, metadata};
use crate::store::{Plugin, Store, plugin_of};

#[derive(Clone, Debug, Default)]
pub(crate) struct Component {
    pub(crate) name: &'static str,
    /// What NVIDIA's operator calls it in messages.
    pub(crate) state: &'static str,
    /// Its position in [`Stacks::resources`](super::stacks::Stacks::resources).
    pub(crate) resource: usize,
    /// Why its objects cannot be made. Those that exist then stay as they are.
    pub(crate) fault: Option<Wait>,
    /// What of it is someone else's.
    pub(crate) notes: Vec<String>,
    /// What keeps its Deployment from being ready.
    pub(crate) unready_deployment: Option<String>,
    /// Someone else's DaemonSets that run the same plugin on nodes of their choice.
    pub(crate) rivals: Vec<DaemonSetOutline>,
    pub(super) deploy_label: Option<&'static str>,
    pub(super) needs_toolkit: bool,
    pub(super) holds_claim: bool,
    /// Someone else runs it, in a way that leaves no node to ours.
    pub(super) is_left_to_others: bool,
    pub(super) daemon_sets: Vec<ComponentDaemonSet>,
    pub(super) companions: Vec<Target>,
    /// The companions that do not exist yet.
    pub(super) missing: Vec<Target>,
    pub(super) companion_writes: Vec<Write>,
}

impl Component {
    pub(super) fn new(part: Part, position: usize, resource: Owner, store: &Store) -> Self {
        let mut component = Self {
            name: part.name,
            state: part.state,
            resource: position,
            deploy_label: part.component.map(|row| row.deploy_label),
            needs_toolkit: part.needs_toolkit,
            holds_claim: part.holds_claim,
            ..Self::default()
        };
        // Also while its spec is faulty, or its DaemonSet would spread to their nodes.
        let rivals = store
            .outlines
            .others_components
            .iter()
            .filter(|it| component.is_same_plugin(it) && !component.shares_label(it));
        component.rivals = rivals.cloned().collect();
        // What cannot be listed may be someone else's, and must not be written over.
        let objects =
            part.objects.map_err(|error| Wait::new(Reason::ReconcileFailed, error.to_string())).and_then(
                |objects| match objects
                    .companions
                    .iter()
                    .map(|it| it.kind.resource().1)
                    .find(|kind| store.forbidden.contains(*kind))
                {
                    Some(kind) => {
                        Err(Wait::new(Reason::CannotList, format!("the operator may not list {kind}")))
                    }
                    None => Ok(objects),
                },
            );
        match objects {
            Ok(objects) => component.add_objects(objects, resource, store),
            Err(fault) => {
                component.fault = Some(fault);
                let its_own = store.component_daemon_sets().filter(|live| {
                    label(&live.metadata, PART_LABEL) == Some(part.name)
                        && is_owned_by(&live.metadata, resource.uid)
                });
                component.daemon_sets = its_own.map(ComponentDaemonSet::as_it_is).collect();
            }
        }
        component
    }

    pub(super) fn is(&self, deploy_label: &str) -> bool {
        self.deploy_label == Some(deploy_label)
    }

    /// The least that a restart of it takes. The MPS daemon ends its clients as it stops, and the MIG manager applies
    /// the node's layout as it starts. So do the managers of machines' GPUs, and the stop of NVIDIA's VFIO manager unbinds those.
    pub(super) fn impact(&self) -> Impact {
        if matches!(self.name, "mps" | "migManager" | "vfioManager" | "vgpuDeviceManager" | "ccManager") {
            Impact::NeedsGpusIdle
        } else {
            Impact::RestartsPod
        }
    }

    pub(super) fn lacks_layout(&self, name: &str) -> bool {
        self.daemon_sets.iter().any(|it| it.profiles.lacks_layout(name))
    }

    /// The plugin that it is, or is of no use without.
    pub(super) fn plugin(&self) -> Option<Plugin> {
        match self.name {
            "devicePlugin" | "mps" => Some(Plugin::Device),
            "draDriver" | "computeDomains" => Some(Plugin::Dra),
            _ => None,
        }
    }

    fn is_same_plugin(&self, other: &DaemonSetOutline) -> bool {
        self.plugin().is_some() && plugin_of(other) == self.plugin()
    }

    fn shares_label(&self, other: &DaemonSetOutline) -> bool {
        other.scheduling.keys().any(|key| Some(key) == self.deploy_label)
    }

    fn add_objects(&mut self, objects: Objects, resource: Owner, store: &Store) {
        let Objects { daemon_sets, companions, .. } = objects;
        let names: Vec<_> =
            daemon_sets.iter().filter_map(|it| it.daemon_set.metadata.name.as_deref()).collect();
        if let Some(other) = self.find_others(&names, &companions, resource, store) {
            self.notes.push(format!("it is left to DaemonSet {other}, which someone else has installed"));
            self.is_left_to_others = true;
            return;
        }
        let is_plugin = self.plugin().is_some();
        self.daemon_sets = daemon_sets
            .into_iter()
            .map(|it| ComponentDaemonSet::new(it, is_plugin, resource, store))
            .collect();
        let companions =
            companions.into_iter().filter_map(|it| self.take_companion(it, resource, store)).collect();
        let mut reconciler = Reconciler::new(store);
        reconciler.add_companions(companions);
        self.companion_writes.extend(reconciler.finish(&[]).writes);
    }

    /// Returns a DaemonSet of someone else's that rules ours out on every node.
    fn find_others(
        &mut self,
        names: &[&str],
        companions: &[Companion],
        resource: Owner,
        store: &Store,
    ) -> Option<String> {
        let namespace = &store.site.namespace;
        let live = || names.iter().filter_map(|name| Some((name, store.daemon_set(name)?)));
        if let Some((name, _)) = live().find(|(_, live)| !may_adopt(&live.metadata, resource.id)) {
            return Some(format!("{namespace}/{name}"));
        }
        // Nodes cannot be divided with a DaemonSet that follows our own label, and a controller serves all nodes.
        let has_twin = |it: &&DaemonSetOutline| {
            let is_same =
                self.is_same_plugin(it) || (it.namespace != *namespace && names.contains(&it.name.as_str()));
            is_same && (names.is_empty() || self.shares_label(it))
        };
        let twin = store
            .outlines
            .others_components
            .iter()
            .find(has_twin)
            .map(|it| format!("{}/{}", it.namespace, it.name));
        let is_running = live().next().is_some()
            || companions.iter().any(|it| {
                it.kind == CompanionKind::Deployment && store.companion(it.kind, &it.name).is_some()
            });
        if is_running {
            self.notes.extend(
                twin.as_ref().map(|twin| format!("DaemonSet {twin} doubles it; remove one of the two")),
            );
        }
        twin.filter(|_| !is_running)
    }

    /// Returns the companion to reconcile as any other, unless it is someone else's or needs more care.
    fn take_companion(&mut self, wanted: Companion, resource: Owner, store: &Store) -> Option<Companion> {
        let target = Target::Companion(wanted.kind, wanted.name.clone());
        let live = store.companion(wanted.kind, &wanted.name);
        match live {
            Some(live) if !may_adopt(&metadata(live), resource.id) => {
                self.notes.push(format!(
                    "{:?} {} is someone else's, and is used as it is",
                    wanted.kind, wanted.name
                ));
                return None;
            }
            Some(_) => {}
            None => self.missing.push(target.clone()),
        }
        self.companions.push(target);
        match wanted.kind {
            CompanionKind::Deployment => {
                self.unready_deployment = deployment::why_not_ready(&wanted.name, live);
                self.companion_writes.extend(deployment::write(wanted, live, resource.uid, store));
                None
            }
            // The API server refuses a claim for admin access until the namespace allows that.
            CompanionKind::ResourceClaimTemplate if !allows_admin_access(store) => {
                let labels = [(keys::ADMIN_ACCESS.into(), "true".into())].into();
                self.companion_writes.push(Write::LabelNamespace(labels));
                None
            }
            _ => Some(wanted),
        }
    }
}

fn allows_admin_access(store: &Store) -> bool {
    store.namespace.as_ref().is_none_or(|namespace| namespace.label(keys::ADMIN_ACCESS) == Some("true"))
}
