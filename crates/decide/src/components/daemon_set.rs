//! One DaemonSet of a component: what it should be, and what its pods count as.
//!
//! All are `OnDelete`, so writing a template restarts nothing. A pod is replaced when its fingerprint differs.

use gpu_driver_api::keys;
use gpu_driver_model::device_list::DeviceLists;
use gpu_driver_model::{ComponentPod, Node, Phase, Pod, Scheduling, is_newer, pod_spec, syntax};
use gpu_driver_placement::is_observed;
use gpu_driver_render::components::profiles::{Difference, Profiles};
use gpu_driver_render::components::{Runtime, Workload};
use gpu_driver_render::{Bundle, fingerprint_of, restart, template_generation};
use gpu_driver_upgrade::Impact;
use k8s_openapi::api::apps::v1::DaemonSet;

use crate::objects::ownership::{annotation, wanted_owners};
use crate::objects::writable_copy;
use crate::store::{ResourceId, Store};

const POD_TEMPLATE_GENERATION: &str = "pod-template-generation";

/// What a component's objects take from their ClusterPolicy or GPUCluster.
#[derive(Clone, Copy)]
pub(super) struct Owner<'a> {
    pub(super) id: &'a ResourceId,
    pub(super) uid: &'a str,
    /// Whether the toolkit is to remember that a scheduler shares GPUs.
    pub(super) remembers_sharing: bool,
}

#[derive(Clone, Debug)]
pub(super) struct ComponentDaemonSet {
    pub(super) name: String,
    /// `None` until it exists.
    pub(super) uid: Option<String>,
    pub(super) scheduling: Scheduling,
    /// What to create, or to replace the live one with.
    pub(super) write: Option<Box<DaemonSet>>,
    /// Whether a pod that is deleted now comes back with the settings of the spec.
    pub(super) makes_current_pods: bool,
    pub(super) device_lists: DeviceLists,
    /// Of a toolkit: that it does not make NVIDIA's runtime the default.
    pub(super) needs_runtime_class: bool,
    fingerprint: String,
    pub(super) profiles: Profiles,
    restarted_at: Option<String>,
    /// The fingerprint that the pods of NVIDIA's operator, which have none, count as having.
    adopted_as: Option<String>,
    /// Counts the changes to its template. Kubernetes labels each pod with it.
    template_generation: Option<String>,
}

impl ComponentDaemonSet {
    pub(super) fn new(workload: Workload, is_plugin: bool, resource: Owner, store: &Store) -> Self {
        let live = store.daemon_set(workload.daemon_set.metadata.name.as_deref().unwrap_or_default());
        let remembers_sharing = workload.runtime.is_some() && resource.remembers_sharing;
        let mut wanted = workload.in_place_of(live, is_plugin);
        if remembers_sharing {
            wanted
                .metadata
                .annotations
                .get_or_insert_default()
                .insert(keys::SHARES_GPUS.into(), "true".into());
        }
        let of_live = live.map(|live| &live.metadata);
        let owners = Some(wanted_owners(resource.id, resource.uid, of_live, store));
        wanted.metadata.owner_references.clone_from(&owners);
        let as_wanted = Self::as_it_is(&wanted);

        let only_owners = || {
            let mut copy = writable_copy(live.filter(|live| live.metadata.owner_references != owners)?);
            copy.metadata.owner_references.clone_from(&owners);
            Some(copy)
        };
        let is_deleting = of_live.is_some_and(|it| it.deletion_timestamp.is_some());
        let write = Bundle::new(wanted, Vec::new()).into_daemon_set_write(live).map(Box::new);
        let write = write.or_else(only_owners).filter(|_| !is_deleting);
        Self {
            uid: of_live.and_then(|it| it.uid.clone()),
            makes_current_pods: write.is_none() && !is_deleting && live.is_some_and(is_observed),
            write,
            restarted_at: live.and_then(restart::asked_at).map(Into::into),
            template_generation: live.and_then(template_generation).map(Into::into),
            ..as_wanted
        }
    }

    /// One that is not to be changed, because its spec is faulty.
    pub(super) fn as_it_is(live: &DaemonSet) -> Self {
        Self {
            name: live.metadata.name.clone().unwrap_or_default(),
            uid: live.metadata.uid.clone(),
            scheduling: Scheduling::from(live),
            write: None,
            makes_current_pods: false,
            device_lists: device_lists(live),
            needs_runtime_class: needs_runtime_class(live),
            fingerprint: fingerprint_of(live).unwrap_or_default().into(),
            profiles: Profiles::of(live),
            restarted_at: restart::asked_at(live).map(Into::into),
            adopted_as: annotation(&live.metadata, keys::DAEMON_SET_ADOPTED).map(Into::into),
            template_generation: None,
        }
    }

    pub(super) fn has_made(&self, pod: &ComponentPod) -> bool {
        self.uid.as_deref() == Some(&pod.owner_uid)
    }

    /// What replacing a pod takes, if it is outdated.
    ///
    /// A pod that fails before it has ever run is outdated by any change to the template. That is how a pull
    /// secret or a mended validator, which are in no fingerprint, reach it.
    pub(super) fn restart_for(&self, pod: &Pod, details: &ComponentPod, node: &Node) -> Option<Impact> {
        let predates = |generation: &str| {
            pod.labels.get(POD_TEMPLATE_GENERATION).is_some_and(|own| is_newer(generation, own))
        };
        let adopted_as = self.adopted_as.as_deref().unwrap_or_default();
        let is_current = match adopted_as.split_once('/') {
            _ if !details.workload.is_empty() => *details.workload == *self.fingerprint,
            Some((fingerprint, generation)) => fingerprint == self.fingerprint && !predates(generation),
            None => adopted_as == self.fingerprint,
        };
        let has_never_run = pod.phase == Phase::Pending && details.is_failing;
        let of_settings = match self.profiles.compare(&details.profiles, node) {
            _ if is_current => None,
            Difference::OtherProfiles => None,
            // Jobs hold shares of the GPUs as the old profile divided them.
            Difference::OwnProfile => Some(Impact::NeedsGpusIdle),
            Difference::OtherSettings => Some(Impact::RestartsPod),
        };
        let is_asked_to = self.restarted_at.as_deref().is_some_and(|date| *pod.restarted_at != *date);
        let may_be_mended = has_never_run && self.template_generation.as_deref().is_some_and(predates);
        of_settings.max((is_asked_to || may_be_mended).then_some(Impact::RestartsPod))
    }

    /// How a pod's device lists compare with the template's, if they differ.
    pub(super) fn compare_lists(&self, pod: &Pod, details: &ComponentPod) -> Option<Lists> {
        // What a webhook has changed would be changed again in the next pod.
        let generation = pod.labels.get(POD_TEMPLATE_GENERATION);
        if generation.is_some() && generation == self.template_generation.as_deref() && self.write.is_none() {
            return None;
        }
        let mut has = details.device_lists;
        // A takeover restarts no toolkit for a mode that NVIDIA's operator never had.
        if details.workload.is_empty() {
            has.uuids = self.device_lists.uuids;
        }
        (has != self.device_lists)
            .then(|| if has.covers(self.device_lists) { Lists::TooMany } else { Lists::TooFew })
    }
}

pub(super) enum Lists {
    TooFew,
    TooMany,
}

fn variables(daemon_set: &DaemonSet) -> impl Iterator<Item = (&str, &str)> {
    let containers = pod_spec(daemon_set).into_iter().flat_map(|pod| &pod.containers);
    let env = containers.flat_map(|container| container.env.iter().flatten());
    env.map(|it| (it.name.as_str(), it.value.as_deref().unwrap_or_default()))
}

pub(super) fn device_lists(daemon_set: &DaemonSet) -> DeviceLists {
    DeviceLists::of(variables(daemon_set))
}

fn needs_runtime_class(toolkit: &DaemonSet) -> bool {
    variables(toolkit)
        .any(|(name, value)| name == "NVIDIA_RUNTIME_SET_AS_DEFAULT" && syntax::switch(value) == Some(false))
}

/// Whether NVIDIA's operator made it, whoever wrote it last.
pub(super) fn was_taken_over(live: &DaemonSet) -> bool {
    fingerprint_of(live).is_none() || annotation(&live.metadata, keys::DAEMON_SET_ADOPTED).is_some()
}

/// The container runtime that a toolkit DaemonSet of ours is for.
pub(super) fn runtime_served(live: &DaemonSet) -> Option<Runtime> {
    Runtime::parse(annotation(&live.metadata, keys::RUNTIME)?)
}
