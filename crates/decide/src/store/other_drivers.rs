//! Telling the drivers that someone else runs, from another namespace.

use gpu_driver_api::keys;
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

impl Store {
    pub(super) fn update_outlines(&mut self, update: Update<DaemonSetOutline>) -> Change {
        update.fold_into(&mut self.outlines);
        let is_driver = |it: &&DaemonSetOutline| runs_others_driver(it, &self.site.namespace);
        let mut drivers: Vec<_> = self.outlines.iter().filter(is_driver).cloned().collect();
        // The version changes with every count in their status.
        drivers.iter_mut().for_each(|outline| outline.resource_version.clear());
        if drivers == self.others_drivers {
            return Change::Outline;
        }
        self.others_drivers = drivers;
        Change::Configuration
    }
}
