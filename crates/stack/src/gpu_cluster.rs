//! The stack of a GPUCluster.

use gpu_driver_api::{FieldError, GpuCluster, GpuClusterSpec};
use gpu_driver_render::Site;

use crate::context::{Context, Shared, is_on, owner};
use crate::parts::{compute_domains, dcgm, dcgm_exporter, dra_driver, dra_validator};
use crate::{Objects, Platform, Stack, notes};

/// The components that a GPUCluster switches on, with their objects.
pub fn of_gpu_cluster(cluster: &GpuCluster, site: &Site, platform: &Platform) -> Stack {
    let spec = &cluster.spec;
    let images = [&site.fallbacks.dra_driver, &site.default_images.dra_driver];
    let has_driver = is_on(spec.dra_driver.as_ref().map(|section| section.enabled), images);
    let has_dcgm = dcgm::is_on_in_gpu_cluster(spec);
    let exporter = spec.dcgm_exporter.as_ref().filter(|section| section.enabled != Some(false));

    let shared = Shared {
        site,
        platform,
        owner: owner("nvidia.com/v1alpha1", "GPUCluster", &cluster.metadata),
        daemon_sets: spec.daemonsets.clone().unwrap_or_default(),
        host_paths: spec.host_paths.clone().unwrap_or_default(),
        has_toolkit: false,
    };
    type Build = fn(&Context, &GpuClusterSpec) -> Result<Objects, FieldError>;
    let table: [(_, _, Build); _] = [
        (has_driver, dra_driver::IDENTITY, dra_driver::objects),
        (has_driver && compute_domains::is_on(spec), compute_domains::IDENTITY, compute_domains::objects),
        (has_driver || has_dcgm || exporter.is_some(), dra_validator::IDENTITY, dra_validator::objects),
        (has_dcgm, dcgm::IN_GPU_CLUSTER, dcgm::in_gpu_cluster),
        (exporter.is_some(), dcgm_exporter::IN_GPU_CLUSTER, dcgm_exporter::in_gpu_cluster),
    ];
    let on = table.into_iter().filter(|(is_on, ..)| *is_on);
    let parts: Vec<_> =
        on.map(|(_, identity, build)| shared.part(identity, |context| build(context, spec))).collect();
    let config_maps = exporter.and_then(dcgm_exporter::config_map).into_iter().map(Into::into).collect();
    let notes = notes::of_gpu_cluster(spec, &parts);
    shared.stack(parts, notes, config_maps)
}
