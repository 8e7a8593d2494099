//! Telling the drivers and the plugins that someone else runs.

use gpu_driver_api::{components, keys};
use gpu_driver_model::{Controller, DaemonSetOutline, Labels, Pod, Update};

use super::{Change, Store};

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
    let is_named = |marks: &[&str]| {
        let mut texts = daemon_set.images.iter().chain([name]);
        texts.any(|text| marks.iter().any(|mark| text.contains(mark)))
    };
    let is_domain_daemon = daemon_set.pod_labels.contains("resource.nvidia.com/computeDomain");
    if is_domain_daemon || OTHER_PROGRAMS.iter().any(|program| name.contains(program)) {
        None
    } else if is_named(&DEVICE_PLUGINS) {
        Some(Plugin::Device)
    } else {
        is_named(&DRA_PLUGINS).then_some(Plugin::Dra)
    }
}

impl Store {
    pub(super) fn update_outlines(&mut self, update: Update<DaemonSetOutline>) -> Change {
        update.fold_into(&mut self.outlines);
        let those = |is_wanted: &dyn Fn(&DaemonSetOutline) -> bool| -> Vec<_> {
            let mut some: Vec<_> = self.outlines.iter().filter(|it| is_wanted(it)).cloned().collect();
            // The version changes with every count in their status.
            some.iter_mut().for_each(|outline| outline.resource_version.clear());
            some
        };
        let drivers = those(&|it| runs_others_driver(it, &self.site.namespace));
        let is_in_table = |name: &str| components::ALL.iter().any(|row| row.daemon_set == Some(name));
        let components = those(&|it| plugin_of(it).is_some() || is_in_table(&it.name));
        if drivers == self.others_drivers && components == self.component_outlines {
            return Change::Outline;
        }
        (self.others_drivers, self.component_outlines) = (drivers, components);
        Change::Configuration
    }
}
