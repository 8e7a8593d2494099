//! Telling the drivers and the plugins that someone else runs.

use gpu_driver_api::{components, keys};
use gpu_driver_model::{Controller, DaemonSetOutline, Labels, Pod};

/// The pod label of Google's driver installer, for GKE.
const GOOGLE_INSTALLER: (&str, &str) = ("k8s-app", "nvidia-driver-installer");

/// Older releases of NVIDIA's operator set only `app`, on OpenShift with a suffix.
fn mark_a_driver(labels: &Labels) -> bool {
    let app = labels.get(keys::APP).unwrap_or_default();
    matches!(labels.get(keys::COMPONENT), Some(keys::DRIVER_COMPONENT | keys::HOST_MANAGER_COMPONENT))
        || app.starts_with(keys::POLICY_DRIVER_APP)
        || app.starts_with(keys::POLICY_VGPU_MANAGER_APP)
        || labels.get(GOOGLE_INSTALLER.0) == Some(GOOGLE_INSTALLER.1)
}

/// Whether a DaemonSet of another namespace has made this pod, and labelled it as a driver.
pub(crate) fn is_others_driver(pod: &Pod, own_namespace: &str) -> bool {
    pod.controller == Controller::DaemonSet && pod.namespace != own_namespace && mark_a_driver(&pod.labels)
}

pub(crate) fn runs_others_driver(daemon_set: &DaemonSetOutline, own_namespace: &str) -> bool {
    daemon_set.namespace != own_namespace && mark_a_driver(&daemon_set.pod_labels)
}

/// A program of which a node can have only one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plugin {
    Device,
    Dra,
}

/// The plugin for NVIDIA's GPUs that a DaemonSet runs, going by its name and its images.
pub(crate) fn plugin_of(daemon_set: &DaemonSetOutline) -> Option<Plugin> {
    /// These share the plugins' images, or their charts and so the start of their names.
    const OTHER_PROGRAMS: [&str; 7] =
        ["feature-discovery", "gfd", "mps-control", "sandbox", "kubevirt", "sriov", "computedomain"];
    const DEVICE_PLUGINS: [&str; 4] = [
        "nvidia/k8s-device-plugin",
        "nvidia-device-plugin",
        "nvidia-gpu-device-plugin",
        "hami-device-plugin",
    ];
    const DRA_PLUGINS: [&str; 3] = ["dra-driver-nvidia-gpu", "nvidia/k8s-dra-driver", "nvidia-dra-driver"];

    let name = &daemon_set.name;
    let is_domain_daemon = daemon_set.pod_labels.contains("resource.nvidia.com/computeDomain");
    if is_domain_daemon || OTHER_PROGRAMS.iter().any(|program| name.contains(program)) {
        None
    } else if is_named(daemon_set, &DEVICE_PLUGINS) {
        Some(Plugin::Device)
    } else {
        is_named(daemon_set, &DRA_PLUGINS).then_some(Plugin::Dra)
    }
}

/// Whether it is a device plugin for NVIDIA's GPUs, also one that offers them under another name beside ours.
pub(crate) fn hands_out_gpus(daemon_set: &DaemonSetOutline) -> bool {
    const SHARING_PLUGINS: [&str; 4] =
        ["projecthami/hami", "vgpu-device-plugin", "volcano-device-plugin", "gpushare-device-plugin"];
    plugin_of(daemon_set) == Some(Plugin::Device) || is_named(daemon_set, &SHARING_PLUGINS)
}

fn is_named(daemon_set: &DaemonSetOutline, marks: &[&str]) -> bool {
    let mut texts = daemon_set.images.iter().chain([&daemon_set.name]);
    texts.any(|text| marks.iter().any(|mark| text.contains(mark)))
}

pub(super) fn is_in_table(name: &str) -> bool {
    components::ALL.iter().any(|row| row.daemon_set == Some(name))
}
