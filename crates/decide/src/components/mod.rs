//! The components that a ClusterPolicy or a GPUCluster asks for, from the table in `gpu-driver-api`.

use gpu_driver_api::components::{self, Component};
use gpu_driver_api::{ClusterPolicy, GpuCluster};
use gpu_driver_render::Bundle;

use crate::config::Config;
use crate::store::Store;

/// A component's bundle, or `None` while it is not asked for.
type Build = fn(&Config, &Store) -> Option<Bundle>;

/// The components that the operator deploys, by their deploy labels. So far it deploys drivers only.
const DEPLOYED: &[(&str, Build)] = &[];

pub(crate) fn bundles(config: &Config, store: &Store) -> Vec<Bundle> {
    DEPLOYED.iter().filter_map(|(_, build)| build(config, store)).collect()
}

pub(crate) fn not_deployed_for_policy(policy: &ClusterPolicy) -> Option<String> {
    not_deployed(components::enabled_by_policy(policy))
}

pub(crate) fn not_deployed_for_gpu_cluster(cluster: &GpuCluster) -> Option<String> {
    not_deployed(components::enabled_by_gpu_cluster(cluster))
}

/// A note for status, so that nothing that was asked for is ignored in silence.
fn not_deployed(enabled: impl Iterator<Item = &'static Component>) -> Option<String> {
    let is_deployed =
        |component: &Component| DEPLOYED.iter().any(|(label, _)| *label == component.deploy_label);
    let names: Vec<_> = enabled
        .filter(|component| !is_deployed(component))
        .filter_map(|component| component.spec_key)
        .collect();
    (!names.is_empty()).then(|| {
        format!("this operator deploys drivers only, and not these enabled components: {}", names.join(", "))
    })
}
