//! The pods that count on `NVIDIA_VISIBLE_DEVICES` in vain.

use gpu_driver_model::{Controller, Pod};

use super::node::NodeComponents;
use super::stacks::Stacks;
use crate::drivers::AssessedNode;
use crate::store::Store;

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
