//! The components that a ClusterPolicy or a GPUCluster asks for, from the table in `gpu-driver-api`.

use gpu_driver_api::components::{self, Component};
use gpu_driver_api::{ClusterPolicy, GpuCluster};

pub(crate) fn not_deployed_for_policy(policy: &ClusterPolicy) -> Option<String> {
    not_deployed(components::enabled_by_policy(policy))
}

pub(crate) fn not_deployed_for_gpu_cluster(cluster: &GpuCluster) -> Option<String> {
    not_deployed(components::enabled_by_gpu_cluster(cluster))
}

/// A note for status, so that nothing that was asked for is ignored in silence.
fn not_deployed(enabled: impl Iterator<Item = &'static Component>) -> Option<String> {
    let names: Vec<_> = enabled.filter_map(|component| component.spec_key).collect();
    (!names.is_empty()).then(|| {
        format!("this operator deploys drivers only, and not these enabled components: {}", names.join(", "))
    })
}
