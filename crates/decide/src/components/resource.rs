//! Whether a resource's components are managed, and which it asks for.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use gpu_driver_api::{ClusterPolicy, FieldError, GpuCluster, keys};
use gpu_driver_model::pod_spec;
use gpu_driver_render::CompanionKind;
use gpu_driver_render::components::{PART_LABEL, Platform, Runtime, Stack};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::component::Component;
use super::daemon_set::{Owner, runtime_served};
use super::grants;
use super::leftovers::Leftovers;
use crate::drivers::remembers_hold_on_components;
use crate::objects::ownership::{annotation, is_owned_by, label};
use crate::store::{Resource, ResourceId, ResourceKind, Store};

const TOOLKIT_DAEMON_SET: &str = "nvidia-container-toolkit-daemonset";

/// What is known of one ClusterPolicy or GPUCluster, apart from its components.
#[derive(Clone, Debug)]
pub(crate) struct ResourceStack {
    pub(crate) id: ResourceId,
    pub(super) uid: String,
    /// False while its owner has not asked for components. Nothing of them is then written.
    pub(crate) is_managed: bool,
    pub(super) is_deleting: bool,
    pub(crate) not_acted_on: Vec<String>,
    /// Why its toolkit honours `NVIDIA_VISIBLE_DEVICES`, where the spec does not say so.
    pub(crate) why_visible_devices: Option<String>,
    /// Whether that is to be remembered of a scheduler that shares GPUs.
    remembers_sharing: bool,
    /// Whether it has DaemonSets that must go in order, before it does.
    pub(crate) needs_finalizer: bool,
    pub(super) max_unavailable: Result<IntOrString, FieldError>,
    /// False under the update strategy `OnDelete`.
    pub(super) replaces_pods: bool,
    pub(super) skips_dry_run: bool,
    pub(super) config_maps: BTreeSet<String>,
    pub(super) leftovers: Leftovers,
}

/// A resource and its components. `position` is the one that it has among the resources.
pub(super) fn of_policy(
    policy: &Resource<ClusterPolicy>,
    position: usize,
    is_in_force: bool,
    store: &Store,
) -> (ResourceStack, Vec<Component>) {
    let mut resource = ResourceStack::new(ResourceKind::ClusterPolicy, policy, store);
    if !is_in_force {
        return (resource, Vec::new());
    }
    let platform = platform(store);
    let stack = gpu_driver_render::components::of_policy(&policy.object, &store.site, &platform);
    resource.why_visible_devices.clone_from(&stack.why_visible_devices);
    resource.remembers_sharing = platform.grants.has_sharing_scheduler && stack.why_visible_devices.is_some();
    with_components(resource, position, stack, &policy.all_unreadable, store)
}

pub(super) fn of_gpu_cluster(
    cluster: &Resource<GpuCluster>,
    position: usize,
    store: &Store,
) -> (ResourceStack, Vec<Component>) {
    let mut resource = ResourceStack::new(ResourceKind::GpuCluster, cluster, store);
    let owned = || store.component_daemon_sets().filter(|live| is_owned_by(&live.metadata, &resource.uid));
    if resource.is_deleting {
        let leaves_orphans = store.leaves_orphans(&resource.uid);
        resource.needs_finalizer = !leaves_orphans && owned().next().is_some();
        if !leaves_orphans {
            resource.leftovers = Leftovers::on_deletion(&resource.uid, store);
        }
        return (resource, Vec::new());
    }
    resource.needs_finalizer = owned().any(|live| label(&live.metadata, PART_LABEL).is_some());
    let stack = gpu_driver_render::components::of_gpu_cluster(&cluster.object, &store.site, &platform(store));
    let lost = store.fields_of(ResourceKind::GpuCluster, cluster).loss().into_iter().flat_map(|it| it.fields);
    let lost = lost
        .map(|field| FieldError::new(field, "a replaced CRD has dropped it; see the condition FieldsKept"));
    let unreadable: Vec<_> = lost.chain(cluster.all_unreadable.iter().cloned()).collect();
    with_components(resource, position, stack, &unreadable, store)
}

fn with_components(
    mut resource: ResourceStack,
    position: usize,
    mut stack: Stack,
    unreadable: &[FieldError],
    store: &Store,
) -> (ResourceStack, Vec<Component>) {
    if !resource.is_managed {
        let names: Vec<_> = stack.parts.iter().map(|part| part.name).collect();
        resource.not_acted_on.extend((!names.is_empty()).then(|| how_to_ask(&resource.id, &names)));
        return (resource, Vec::new());
    }
    for error in unreadable {
        stack.refuse(error);
    }
    let owner = Owner { id: &resource.id, uid: &resource.uid, remembers_sharing: resource.remembers_sharing };
    let components: Vec<_> =
        stack.parts.into_iter().map(|part| Component::new(part, position, owner, store)).collect();
    // A component whose `enabled` could not be read may only seem to be switched off.
    if unreadable.is_empty() {
        resource.leftovers = Leftovers::new(&resource.uid, &components, store);
    }
    resource.not_acted_on.extend(stack.not_acted_on);
    let unknown = |kind| format!("the operator may not list {kind}, so it neither checks nor writes any");
    resource.not_acted_on.extend(store.forbidden.iter().filter(|_| !components.is_empty()).map(unknown));
    resource.not_acted_on.extend(resource.leftovers.note());
    resource.max_unavailable = stack.max_unavailable;
    resource.replaces_pods = stack.replaces_pods;
    resource.config_maps = stack.config_maps;
    (resource, components)
}

impl ResourceStack {
    fn new<T: kube::Resource>(kind: ResourceKind, resource: &Resource<T>, store: &Store) -> Self {
        let meta = resource.meta();
        let uid = meta.uid.clone().unwrap_or_default();
        let is_deployed = |live: &DaemonSet| {
            label(&live.metadata, PART_LABEL).is_some() && is_owned_by(&live.metadata, &uid)
        };
        let mut not_acted_on = Vec::new();
        let is_managed = match annotation(meta, keys::DEPLOY_COMPONENTS) {
            None if resource.says_it_manages().is_none() && remembers_hold_on_components(kind, store) => {
                false
            }
            None => resource.manages_components(store.component_daemon_sets().any(is_deployed)),
            Some(value) => value.parse().unwrap_or_else(|_| {
                let key = keys::DEPLOY_COMPONENTS;
                not_acted_on.push(format!("annotation {key} counts as false; write true or false"));
                false
            }),
        };
        Self {
            id: ResourceId { kind, name: meta.name.clone().unwrap_or_default() },
            uid,
            is_managed,
            is_deleting: meta.deletion_timestamp.is_some(),
            not_acted_on,
            why_visible_devices: None,
            remembers_sharing: false,
            needs_finalizer: false,
            max_unavailable: Ok(IntOrString::Int(1)),
            replaces_pods: true,
            skips_dry_run: annotation(meta, keys::SKIP_DRY_RUN) == Some("true"),
            config_maps: BTreeSet::new(),
            leftovers: Leftovers::default(),
        }
    }
}

fn how_to_ask(id: &ResourceId, components: &[&str]) -> String {
    format!(
        "these components are not deployed or changed until you ask: {}; run `kubectl annotate --overwrite {} {}=true`, \
         or set the chart's value deployComponents=true",
        components.join(", "),
        id.for_kubectl(),
        keys::DEPLOY_COMPONENTS
    )
}

fn platform(store: &Store) -> Platform {
    let mut platform = Platform::default();
    platform.runtimes = toolkit_runtimes(store);
    platform.dra_version = store.dra_version.map(Into::into);
    platform.has_service_monitors = store.companions.contains_key(&CompanionKind::ServiceMonitor);
    platform.startup_taints = store.startup_taints();
    platform.grants = grants::find(store);
    let is_others = |name: &&String| store.companion(CompanionKind::ConfigMap, name).is_none();
    platform.others_config_maps = store.site.config_maps.keys().filter(is_others).cloned().collect();
    platform
}

/// The runtimes to make a toolkit for. The first has the DaemonSet with NVIDIA's name. No runtime ever moves to
/// another DaemonSet, since that would restart it on every node.
fn toolkit_runtimes(store: &Store) -> Vec<Runtime> {
    let in_use = store.nodes.runtimes();
    let plain = store.daemon_set(TOOLKIT_DAEMON_SET);
    let has_daemon_set =
        |runtime: Runtime| store.component_daemon_sets().any(|it| runtime_served(it) == Some(runtime));
    let first = plain.and_then(runtime_served).or_else(|| {
        let without = in_use.iter().filter(|(runtime, _)| !has_daemon_set(**runtime));
        let best = without.min_by_key(|(runtime, nodes)| {
            (!plain.is_some_and(|it| sets_up(it, **runtime)), Reverse(**nodes))
        });
        let unused =
            || [Runtime::Containerd, Runtime::CriO].into_iter().find(|runtime| !has_daemon_set(*runtime));
        best.map(|(runtime, _)| *runtime).or_else(unused)
    });
    first.into_iter().chain(in_use.keys().copied().filter(|runtime| Some(*runtime) != first)).collect()
}

/// Whether the one toolkit of NVIDIA's operator was made for nodes like these.
fn sets_up(toolkit: &DaemonSet, runtime: Runtime) -> bool {
    let family = match runtime {
        Runtime::CriO => "crio",
        Runtime::Docker => "docker",
        _ => "containerd",
    };
    let containers = pod_spec(toolkit).into_iter().flat_map(|pod| &pod.containers);
    let mut variables = containers.flat_map(|container| container.env.iter().flatten());
    variables.any(|variable| variable.name == "RUNTIME" && variable.value.as_deref() == Some(family))
}
