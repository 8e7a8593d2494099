//! What a resource has, and no longer asks for.

use gpu_driver_api::components::with_label;
use gpu_driver_api::keys;
use gpu_driver_render::CompanionKind;
use gpu_driver_render::components::PART_LABEL;
use k8s_openapi::api::apps::v1::DaemonSet;

use super::component::Component;
use crate::decision::{Target, Write};
use crate::objects::ownership::{is_owned_by, label, metadata};
use crate::store::{NodeEntry, Store};

/// The objects of a resource that it no longer asks for.
#[derive(Clone, Debug, Default)]
pub(super) struct Leftovers {
    /// By name, less the DRA plugin.
    pub(super) daemon_sets: Vec<String>,
    /// The name and UID of the DRA plugin's DaemonSet, which goes last.
    pub(super) dra_plugin: Option<(String, String)>,
    /// Each with the name of the component that it was written for.
    pub(super) companions: Vec<(String, Write)>,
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
