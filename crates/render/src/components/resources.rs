//! Which components a ClusterPolicy or a GPUCluster switches on.

use std::collections::BTreeSet;

use gpu_driver_api::{ClusterPolicy, FieldError, GpuCluster, GpuClusterSpec, SandboxMode};

use super::context::{Context, Shared};
use super::handover::Handover;
use super::parts::{
    compute_domains, dcgm, dcgm_exporter, device_plugin, dra, dra_driver, dra_validator, feature_discovery,
    mig_manager, mps, node_status_exporter, plugin_config, runtime_classes, sandbox, sandbox_managers,
    toolkit, validator,
};
use super::policy::Policy;
use super::{Objects, Platform, Stack, notes};
use crate::Site;
use crate::meta::owner;

/// The components that a ClusterPolicy switches on, with their objects.
pub fn of_policy(policy: &ClusterPolicy, site: &Site, platform: &Platform) -> Stack {
    let spec = &policy.spec;
    let (fallback, default) = (&site.fallbacks, &site.default_images);
    macro_rules! is_on {
        ($name:ident) => {
            is_on(spec.$name.as_ref().map(|section| section.enabled), [&fallback.$name, &default.$name])
        };
    }
    let (has_toolkit, has_plugin, has_dcgm) = (is_on!(toolkit), is_on!(device_plugin), is_on!(dcgm));
    let (has_exporter, has_discovery, has_mig) = (is_on!(dcgm_exporter), is_on!(gfd), is_on!(mig_manager));
    let has_status = spec.node_status_exporter.as_ref().is_some_and(|it| it.enabled == Some(true));
    let has_any =
        has_toolkit || has_plugin || has_dcgm || has_exporter || has_discovery || has_mig || has_status;

    let machines = spec.sandbox_workloads.as_ref().filter(|it| it.enabled == Some(true));
    let is_kata = machines.is_some_and(|it| it.mode == Some(SandboxMode::Kata));
    macro_rules! is_on_for_machines {
        ($name:ident) => {
            machines.is_some() && spec.$name.as_ref().is_some_and(|section| section.enabled == Some(true))
        };
    }
    let (has_vfio, has_vgpus) = (is_on_for_machines!(vfio_manager), is_on_for_machines!(vgpu_device_manager));
    let has_kubevirt = !is_kata && is_on_for_machines!(sandbox_device_plugin);
    let has_kata = is_kata && is_on_for_machines!(kata_sandbox_device_plugin);
    let has_cc_manager = is_kata && is_on_for_machines!(cc_manager);
    let has_any_for_machines = has_vfio || has_vgpus || has_kubevirt || has_kata || has_cc_manager;

    let shared = Shared {
        site,
        platform,
        owner: owner("nvidia.com/v1", "ClusterPolicy", &policy.metadata),
        daemon_sets: spec.daemonsets.clone().unwrap_or_default(),
        host_paths: spec.host_paths.clone().unwrap_or_default(),
        has_toolkit,
    };
    let policy = Policy { spec, has_plugin, has_dcgm, has_cc_manager };
    let has_classes = has_any && !(has_toolkit && policy.has_cdi() && policy.asks_for_nri());
    type Build = fn(&Context, &Policy) -> Result<Objects, FieldError>;
    let table: [(_, _, Build); _] = [
        (has_classes, runtime_classes::IDENTITY, runtime_classes::objects),
        (has_toolkit, toolkit::IDENTITY, toolkit::objects),
        (has_any, validator::IDENTITY, validator::objects),
        (has_plugin, device_plugin::IDENTITY, device_plugin::objects),
        (has_plugin, mps::IDENTITY, mps::objects),
        (has_dcgm, dcgm::IN_POLICY, dcgm::in_policy),
        (has_exporter, dcgm_exporter::IN_POLICY, dcgm_exporter::in_policy),
        (has_discovery, feature_discovery::IDENTITY, feature_discovery::objects),
        (has_mig, mig_manager::IDENTITY, mig_manager::objects),
        (has_status, node_status_exporter::IDENTITY, node_status_exporter::objects),
        (has_cc_manager, sandbox_managers::CC, sandbox_managers::cc),
        (has_vfio, sandbox_managers::VFIO, sandbox_managers::vfio),
        (has_vgpus, sandbox_managers::VGPU, sandbox_managers::vgpu),
        (has_any_for_machines, sandbox::VALIDATOR, sandbox::validator),
        (has_kubevirt, sandbox::KUBEVIRT, sandbox::kubevirt),
        (has_kata, sandbox::KATA, sandbox::kata),
    ];
    let on = table.into_iter().filter(|(is_on, ..)| *is_on);
    let parts: Vec<_> =
        on.map(|(_, identity, build)| shared.part(identity, |context| build(context, &policy))).collect();

    let [layouts, clients] = mig_manager::config_maps(spec);
    let config_maps: BTreeSet<_> = [
        plugin_config::config_map(spec).filter(|_| has_plugin || has_discovery),
        spec.dcgm_exporter.as_ref().and_then(dcgm_exporter::config_map).filter(|_| has_exporter),
        layouts.or(Some(mig_manager::FALLBACK_LAYOUTS)).filter(|_| has_mig),
        clients.filter(|_| has_mig),
        sandbox_managers::vgpu_config_map(spec)
            .or(Some(sandbox_managers::DEFAULT_LAYOUTS))
            .filter(|_| has_vgpus),
    ]
    .into_iter()
    .flatten()
    .map(Into::into)
    .collect();
    let notes = notes::of_policy(spec, &parts);
    let why_visible_devices = Handover::new(&policy, has_toolkit, &platform.grants).why_honoured;
    Stack { why_visible_devices, ..shared.stack(parts, notes, config_maps) }
}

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
        (has_driver && dra::has_domains(spec), compute_domains::IDENTITY, compute_domains::objects),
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

/// Whether a section that is on by default is on. One that is absent, with no image anywhere, is not.
fn is_on(switch: Option<Option<bool>>, images: [&String; 2]) -> bool {
    switch.map_or_else(|| images.iter().any(|image| !image.is_empty()), |enabled| enabled != Some(false))
}
