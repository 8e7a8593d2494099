//! One DaemonSet of a component: what it should be, and what its pods count as.
//!
//! All are `OnDelete`, so writing a template restarts nothing. A pod is replaced when its fingerprint differs.

use gpu_driver_api::keys;
use gpu_driver_model::device_list::DeviceLists;
use gpu_driver_model::{ComponentPod, Node, Phase, Pod, Scheduling, is_newer, pod_spec, syntax};
use gpu_driver_placement::{is_observed, workload_fingerprint};
use gpu_driver_render::{Bundle, restart};
use gpu_driver_stack::profiles::{self, Difference};
use gpu_driver_stack::{Runtime, Workload, has_same_settings};
use gpu_driver_upgrade::Impact;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec};

use super::ownership::annotation;
use super::resource::ResourceStack;
use crate::store::Store;

const OUTDATED: &str = "outdated";
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";
const POD_TEMPLATE_GENERATION: &str = "pod-template-generation";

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
    profiles: String,
    restarted_at: Option<String>,
    /// The fingerprint that the pods of NVIDIA's operator, which have none, count as having.
    adopted_as: Option<String>,
    /// Counts the changes to its template. Kubernetes labels each pod with it.
    template_generation: Option<String>,
}

impl ComponentDaemonSet {
    pub(super) fn new(workload: Workload, is_plugin: bool, resource: &ResourceStack, store: &Store) -> Self {
        let Workload { daemon_set: mut wanted, runtime, .. } = workload;
        let name = wanted.metadata.name.clone().unwrap_or_default();
        let live = store.daemon_set(&name);
        let fingerprint = fingerprint_of(&wanted).unwrap_or_default().to_owned();
        let adopted_as = live.and_then(|live| adopted_as(live, &wanted, &fingerprint));

        let annotations = wanted.metadata.annotations.get_or_insert_default();
        annotations.extend(adopted_as.clone().map(|it| (keys::DAEMON_SET_ADOPTED.into(), it)));
        annotations.extend(runtime.map(|it| (keys::RUNTIME.into(), it.as_str().into())));
        if runtime.is_some() && resource.remembers_sharing {
            annotations.insert(keys::SHARES_GPUS.into(), "true".into());
        }
        wanted
            .metadata
            .owner_references
            .get_or_insert_default()
            .extend(store.anchor_reference(&resource.uid));
        if let Some(live) = live {
            keep_selector(&mut wanted, live);
        }
        match (wanted.spec.as_mut().and_then(|it| it.template.spec.as_mut()), runtime) {
            (Some(pod), Some(runtime)) => select_runtime(pod, runtime, adopted_as.is_some()),
            (Some(pod), None) if is_plugin => avoid_other_plugins(pod),
            _ => {}
        }

        let (scheduling, device_lists) = (Scheduling::from(&wanted), device_lists(&wanted));
        let needs_runtime_class = needs_runtime_class(&wanted);
        let profiles = profiles_of(&wanted);
        let is_deleting = live.is_some_and(|live| live.metadata.deletion_timestamp.is_some());
        let write = write(wanted, live).filter(|_| !is_deleting);
        Self {
            uid: live.and_then(|live| live.metadata.uid.clone()),
            makes_current_pods: write.is_none() && !is_deleting && live.is_some_and(is_observed),
            name,
            scheduling,
            write,
            device_lists,
            needs_runtime_class,
            fingerprint,
            profiles,
            restarted_at: live.and_then(restarted_at),
            adopted_as,
            template_generation: live
                .and_then(|live| annotation(&live.metadata, TEMPLATE_GENERATION))
                .map(Into::into),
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
            profiles: profiles_of(live),
            restarted_at: restarted_at(live),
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
        let counts_as = match adopted_as.split_once('/') {
            _ if !details.workload.is_empty() => &*details.workload,
            Some((_, generation)) if predates(generation) => OUTDATED,
            Some((fingerprint, _)) => fingerprint,
            None => adopted_as,
        };
        let has_never_run = pod.phase == Phase::Pending && details.is_failing;
        let profile = node.labels.get(profiles::LABEL).unwrap_or_default();
        let of_settings = match profiles::compare(&details.profiles, &self.profiles, profile) {
            _ if counts_as == self.fingerprint => None,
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

fn profiles_of(daemon_set: &DaemonSet) -> String {
    let metadata = daemon_set.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref());
    metadata.and_then(|it| annotation(it, keys::PROFILES)).unwrap_or_default().into()
}

fn restarted_at(daemon_set: &DaemonSet) -> Option<String> {
    restart::asked_at(daemon_set).map(Into::into)
}

fn fingerprint_of(daemon_set: &DaemonSet) -> Option<&str> {
    workload_fingerprint(&daemon_set.spec.as_ref()?.template)
}

/// At a takeover, running pods are current if they have the settings of the spec, however they were rendered.
/// If NVIDIA's operator has left a rollout unfinished, that holds only for the pods of its last template.
fn adopted_as(live: &DaemonSet, wanted: &DaemonSet, fingerprint: &str) -> Option<String> {
    if fingerprint_of(live).is_some() {
        return annotation(&live.metadata, keys::DAEMON_SET_ADOPTED).map(Into::into);
    }
    let is_same = has_same_settings(&live.spec.as_ref()?.template, &wanted.spec.as_ref()?.template);
    let is_rolled_out = live.status.as_ref().is_none_or(|status| {
        !is_observed(live) || status.updated_number_scheduled.unwrap_or(0) >= status.current_number_scheduled
    });
    Some(match annotation(&live.metadata, TEMPLATE_GENERATION) {
        _ if !is_same => OUTDATED.into(),
        Some(generation) if !is_rolled_out => format!("{fingerprint}/{generation}"),
        _ => fingerprint.into(),
    })
}

/// A selector cannot be changed, and an older release of NVIDIA's operator may have written another.
fn keep_selector(wanted: &mut DaemonSet, live: &DaemonSet) {
    let Some((wanted, live)) = wanted.spec.as_mut().zip(live.spec.as_ref()) else { return };
    wanted.selector.clone_from(&live.selector);
    let labels = wanted.template.metadata.get_or_insert_default().labels.get_or_insert_default();
    labels.extend(live.selector.match_labels.clone().unwrap_or_default());
}

/// One that was taken over also keeps the nodes that have no runtime label yet, or their pods would be deleted.
fn select_runtime(pod: &mut PodSpec, runtime: Runtime, was_taken_over: bool) {
    if !was_taken_over {
        pod.node_selector.get_or_insert_default().insert(keys::RUNTIME.into(), runtime.as_str().into());
        return;
    }
    let term = |operator: &str, values| NodeSelectorTerm {
        match_expressions: Some(vec![NodeSelectorRequirement {
            key: keys::RUNTIME.into(),
            operator: operator.into(),
            values,
        }]),
        match_fields: None,
    };
    let affinity = pod.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    affinity
        .required_during_scheduling_ignored_during_execution
        .get_or_insert_default()
        .node_selector_terms =
        vec![term("In", Some(vec![runtime.as_str().into()])), term("DoesNotExist", None)];
}

fn avoid_other_plugins(pod: &mut PodSpec) {
    let affinity = pod.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let required = affinity.required_during_scheduling_ignored_during_execution.get_or_insert_default();
    if required.node_selector_terms.is_empty() {
        required.node_selector_terms.push(NodeSelectorTerm::default());
    }
    for term in &mut required.node_selector_terms {
        let (key, operator) = (keys::OTHER_PLUGIN.into(), "DoesNotExist".into());
        term.match_expressions.get_or_insert_default().push(NodeSelectorRequirement {
            key,
            operator,
            values: None,
        });
    }
}

/// `None` if the live one is right.
fn write(wanted: DaemonSet, live: Option<&DaemonSet>) -> Option<Box<DaemonSet>> {
    let owners = wanted.metadata.owner_references.clone();
    let has_owners = |live: &&DaemonSet| {
        let present = live.metadata.owner_references.as_deref().unwrap_or_default();
        owners.iter().flatten().all(|owner| present.iter().any(|it| it.uid == owner.uid))
    };
    let only_owners = || {
        let mut copy = crate::objects::writable_copy(live.filter(|live| !has_owners(live))?);
        copy.metadata.owner_references.clone_from(&owners);
        Some(copy)
    };
    Bundle::new(wanted, Vec::new()).into_daemon_set_write(live).map(Box::new).or_else(only_owners)
}
