//! What in the cluster grants GPUs by `NVIDIA_VISIBLE_DEVICES`.

use gpu_driver_api::components::with_label;
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_render::components::Grants;
use k8s_openapi::api::apps::v1::DaemonSet;

use super::daemon_set::{device_lists, runtime_served, was_taken_over};
use crate::objects::ownership::annotation;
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
