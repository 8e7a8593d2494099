//! What in the cluster grants GPUs by `NVIDIA_VISIBLE_DEVICES`, and which pods count on that in vain.

use gpu_driver_api::components::with_label;
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_model::{Controller, Pod};
use gpu_driver_stack::Grants;
use k8s_openapi::api::apps::v1::DaemonSet;

use super::daemon_set::{device_lists, runtime_served, was_taken_over};
use super::node::NodeComponents;
use super::ownership::annotation;
use super::stacks::Stacks;
use crate::drivers::AssessedNode;
use crate::store::Store;

pub(super) fn find(store: &Store) -> Grants {
    let named = |label| store.daemon_set(with_label(label)?.daemon_set?);
    let of_runtimes = store.component_daemon_sets().filter(|live| runtime_served(live).is_some());
    let toolkits: Vec<_> = named(deploy::CONTAINER_TOOLKIT).into_iter().chain(of_runtimes).collect();
    // A scheduler's pods come and go, and the toolkit must not restart with them.
    let has_seen_sharing = |live: &&DaemonSet| annotation(&live.metadata, keys::SHARES_GPUS).is_some();

    let mut grants = Grants::default();
    grants.other_plugins = store
        .granting_plugins
        .iter()
        .map(|it| (format!("{}/{}", it.namespace, it.name), it.device_lists))
        .collect();
    grants.has_sharing_scheduler =
        store.nodes.has_sharing_scheduler() || toolkits.iter().any(has_seen_sharing);
    grants.was_taken_over = toolkits.iter().any(|live| was_taken_over(live));
    // A plugin that is deleted, or comes late, must go on with what the running toolkits take.
    let takes_only_variable = |live: &&DaemonSet| device_lists(live).variable && !device_lists(live).mounts;
    grants.own_plugin_sets_variable = match named(deploy::DEVICE_PLUGIN) {
        Some(plugin) => device_lists(plugin).variable,
        None => toolkits.iter().any(takes_only_variable),
    };
    grants
}

/// The pods of a node that count on the variable, while its toolkit ignores that or its runtime does not start them.
pub(crate) fn pods_in_vain<'a>(
    assessed: AssessedNode<'a>,
    on_node: &NodeComponents,
    stacks: &Stacks,
    store: &Store,
) -> Vec<&'a Pod> {
    let lists_of = |name: &str| {
        let link = on_node.links.iter().find(|it| stacks.components[it.component].name == name)?;
        let running = link.pod(assessed.entry).and_then(|pod| pod.component.as_ref());
        let to_come = || Some(stacks.components[link.component].daemon_sets[link.daemon_set?].device_lists);
        running.map(|it| it.device_lists).or_else(to_come).filter(|_| link.state.is_due())
    };
    let Some(toolkit) = lists_of("toolkit") else { return Vec::new() };
    let needs_class =
        stacks.toolkit().is_some_and(|it| it.daemon_sets.iter().any(|it| it.needs_runtime_class));
    let is_heard = |pod: &Pod| toolkit.variable && (pod.has_runtime_class || !needs_class);
    let node = assessed.node;
    let others = store.granting_plugins.iter().filter(|it| it.scheduling.selects(&node.name, &node.labels));
    let plugins: Vec<_> = others.map(|it| it.device_lists).chain(lists_of("devicePlugin")).collect();
    // With no plugin that is known, a request is met by one that is not.
    let meets_requests_by_it = plugins.is_empty() || plugins.iter().any(|lists| lists.variable);
    let is_component = |pod: &Pod| pod.controller == Controller::DaemonSet && pod.component.is_some();
    let pods =
        assessed.entry.pods.iter().filter(|pod| pod.occupies_node() && !is_component(pod) && !is_heard(pod));
    pods.filter(|pod| pod.expects_visible_devices || (pod.requests_gpu && meets_requests_by_it)).collect()
}
