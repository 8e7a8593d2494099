//! What a driver's DaemonSets remember for it: a copy of its rollout, the upgrade policy that it was delegated,
//! and the drivers that their pods run.
//!
//! They are in no Git repository and outlast a restore of the resource, which loses its status and its UID.

use std::borrow::Cow;

use gpu_driver_api::{LastReady, Rollout, RolloutPhase, UpgradePolicy, keys};
use gpu_driver_model::{DriverPod, pod_spec};
use gpu_driver_placement::{active_policy, workload_fingerprint};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde::{Deserialize, Serialize};

use super::former::was_written_for;
use crate::store::{Resource, ResourceId, ResourceKind, Store};

const MOST_TEMPLATES: usize = 4;
/// A third of what Kubernetes allows for all annotations of an object. A trial may need the rest.
const MOST_BYTES: usize = 88_000;

/// The value of [`keys::DAEMON_SET_MEMORY`]. Fields may be added, with defaults, but never changed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Memory {
    /// Grows with each change of the next two. The DaemonSets of a resource are written one by one.
    sequence: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    rollout: Option<Rollout>,
    /// The upgrade policy that a ClusterPolicy last gave to an NVIDIADriver without one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) delegated_policy: Option<UpgradePolicy>,
    /// The kinds of resource whose components have not been asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    components_held: Vec<String>,
    /// Its latest templates, oldest first.
    templates: Vec<Template>,
}

/// The driver that a pod template was made from, and how its pods are known.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Template {
    workload: String,
    digest: String,
    driver: LastReady,
}

pub(super) fn annotation<'a>(daemon_set: &'a DaemonSet, key: &str) -> Option<&'a str> {
    daemon_set.metadata.annotations.as_ref()?.get(key).map(String::as_str)
}

/// The resource with, if its status has no rollout, the copy of that.
pub(super) fn with_rollout<'a, T: Clone + kube::Resource>(
    kind: ResourceKind,
    resource: &'a Resource<T>,
    store: &Store,
) -> Cow<'a, Resource<T>> {
    let mut whole = Cow::Borrowed(resource);
    if resource.status.as_ref().is_none_or(|status| status.rollout.is_none()) {
        let id = ResourceId { kind, name: resource.meta().name.clone().unwrap_or_default() };
        if let Some(rollout) = Memory::latest(&id, store).rollout {
            whole.to_mut().status.get_or_insert_default().rollout = Some(rollout);
        }
    }
    whole
}

/// Whether a resource of this kind has had its components left alone. A restore loses the condition that says so.
pub(crate) fn remembers_hold_on_components(kind: ResourceKind, store: &Store) -> bool {
    // Nearly all have no such field, and so need not be parsed.
    let may_hold = |it: &&DaemonSet| {
        annotation(it, keys::DAEMON_SET_MEMORY).is_some_and(|it| it.contains("componentsHeld"))
    };
    store.daemon_sets().filter(may_hold).any(|it| Memory::of(it).components_held.contains(&kind.api().kind))
}

fn components_held(store: &Store) -> Vec<String> {
    let of_policies =
        store.policies.values().filter_map(Resource::says_it_manages).reduce(|one, other| one || other);
    let of_clusters = store.gpu_clusters.values().find_map(Resource::says_it_manages);
    let all =
        [(ResourceKind::ClusterPolicy, of_policies), (ResourceKind::GpuCluster, of_clusters)].into_iter();
    let held = all.filter(|(kind, manages)| {
        manages.map_or_else(|| remembers_hold_on_components(*kind, store), |it| !it)
    });
    held.map(|(kind, _)| kind.api().kind).collect()
}

impl Memory {
    /// Empty if the annotation is missing or cannot be read.
    pub(super) fn of(daemon_set: &DaemonSet) -> Self {
        let text = annotation(daemon_set, keys::DAEMON_SET_MEMORY);
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// The ClusterPolicy in force adopts the DaemonSets of one with another name, and so their memory too.
    pub(super) fn latest(id: &ResourceId, store: &Store) -> Self {
        let in_force = active_policy(store.policies.values().map(|policy| &policy.object));
        let adopts = id.kind == ResourceKind::ClusterPolicy
            && in_force.is_some_and(|policy| policy.metadata.name.as_ref() == Some(&id.name));
        let resource = id.to_string();
        let its_own = store.daemon_sets().filter(|it| {
            annotation(it, keys::DAEMON_SET_RESOURCE) == Some(&resource)
                || (adopts && was_written_for(it, id))
        });
        its_own.map(Self::of).max_by_key(|memory| memory.sequence).unwrap_or_default()
    }

    /// The annotation that follows this, the [latest](Self::latest), on a DaemonSet that is `live`. It may be `rendered`
    /// anew, from that driver.
    pub(super) fn next(
        self,
        rollout: Option<&Rollout>,
        delegated_policy: Option<UpgradePolicy>,
        live: Option<&DaemonSet>,
        rendered: Option<(&DaemonSet, LastReady)>,
        store: &Store,
    ) -> Option<String> {
        let rollout = rollout.map(lasting_part);
        let has_changed = rollout != self.rollout || delegated_policy != self.delegated_policy;
        let mut memory = Self {
            sequence: self.sequence.saturating_add(has_changed.into()),
            rollout,
            delegated_policy,
            components_held: components_held(store),
            templates: live.map(Self::of).unwrap_or_default().templates,
        };
        if let Some(template) = rendered.and_then(|(rendered, driver)| Template::new(rendered, driver)) {
            memory.templates.retain(|known| known.workload != template.workload);
            memory.templates.push(template);
        }
        loop {
            let text = serde_json::to_string(&memory).ok()?;
            if memory.templates.len() <= MOST_TEMPLATES && text.len() <= MOST_BYTES {
                return Some(text);
            } else if memory.templates.is_empty() {
                return None;
            }
            memory.templates.remove(0);
        }
    }

    /// Whether the template with this fingerprint was made from `driver`.
    pub(super) fn was_made_from(&self, workload: &str, driver: &LastReady) -> bool {
        self.templates.iter().any(|it| it.workload == workload && it.driver.revision == driver.revision)
    }

    /// The position of the template that a pod was made from. A pod from NVIDIA's operator has only a digest.
    pub(super) fn template_of(&self, pod: &DriverPod) -> Option<usize> {
        let made_it = |template: &Template| match pod.workload.as_str() {
            "" => !pod.digest.is_empty() && template.digest == pod.digest,
            workload => template.workload == workload,
        };
        self.templates.iter().position(made_it)
    }

    pub(super) fn driver_at(&self, template: usize) -> Option<&LastReady> {
        Some(&self.templates.get(template)?.driver)
    }
}

impl Template {
    fn new(rendered: &DaemonSet, driver: LastReady) -> Option<Self> {
        let mut env = pod_spec(rendered)?.containers.iter().flat_map(|it| it.env.iter().flatten());
        let digest = env.find(|variable| variable.name == keys::DIGEST_ENV).and_then(|it| it.value.clone());
        Some(Self {
            workload: workload_fingerprint(&rendered.spec.as_ref()?.template)?.into(),
            digest: digest.unwrap_or_default(),
            driver,
        })
    }
}

/// Leaves out what every decision works out anew, so that it causes no write.
fn lasting_part(rollout: &Rollout) -> Rollout {
    let mut lasting = rollout.clone();
    (lasting.next_window, lasting.on_trial) = (None, None);
    if rollout.phase != Some(RolloutPhase::RolledBack) {
        lasting.message = None;
        lasting.phase = rollout.phase.filter(|phase| *phase == RolloutPhase::Halted);
    }
    lasting
}
