//! Which node labels stop the components that use the driver, and which pods those are.

use gpu_driver_api::keys::{self, deploy};
use gpu_driver_model::operands::{paused, restored};
use gpu_driver_model::{Controller, Node, NodePatch, Pod, syntax};

use crate::Settings;

/// Each label, with the `app` of the pod that NVIDIA's operator runs for it, if there is one.
const OPERANDS: [(&str, &str); 16] = [
    (deploy::OPERATOR_VALIDATOR, "nvidia-operator-validator"),
    (deploy::DRA_VALIDATOR, "nvidia-operator-validator"),
    (deploy::CONTAINER_TOOLKIT, "nvidia-container-toolkit-daemonset"),
    (deploy::DEVICE_PLUGIN, "nvidia-device-plugin-daemonset"),
    (deploy::GPU_FEATURE_DISCOVERY, "gpu-feature-discovery"),
    (deploy::DCGM_EXPORTER, "nvidia-dcgm-exporter"),
    (deploy::DCGM, "nvidia-dcgm"),
    (deploy::DCGM_EXPORTER_DRA, "nvidia-dcgm-exporter-dra"),
    (deploy::DCGM_DRA, "nvidia-dcgm-dra"),
    (deploy::MIG_MANAGER, "nvidia-mig-manager"),
    (deploy::SANDBOX_VALIDATOR, "nvidia-sandbox-validator"),
    (deploy::SANDBOX_DEVICE_PLUGIN, "nvidia-sandbox-device-plugin-daemonset"),
    (deploy::KATA_SANDBOX_DEVICE_PLUGIN, ""),
    (deploy::VGPU_DEVICE_MANAGER, "nvidia-vgpu-device-manager"),
    (deploy::CLIENT, ""),
    (deploy::NVSM, ""),
];
const DRA_PLUGIN: (&str, &str) = (deploy::DRA_DRIVER, "nvidia-dra-driver-kubelet-plugin");

/// Components that are switched on for a node and are stopped together.
#[derive(Debug)]
pub(crate) struct Operands<'a> {
    labels: Vec<(&'a str, &'static str)>,
    namespace: &'a str,
}

impl<'a> Operands<'a> {
    /// All but the DRA plugin, which must outlive them: some hold claims.
    pub(crate) fn ordinary(node: &Node, settings: &'a Settings) -> Self {
        let extra = settings.extra_label.as_deref().filter(|key| *key != deploy::DRA_DRIVER);
        Self::among(OPERANDS.into_iter().chain(extra.map(|key| (key, ""))), node, settings)
    }

    pub(crate) fn dra_plugin(node: &Node, settings: &'a Settings) -> Self {
        Self::among([DRA_PLUGIN], node, settings)
    }

    pub(crate) fn all(node: &Node, settings: &'a Settings) -> Self {
        let mut all = Self::ordinary(node, settings);
        all.labels.extend(Self::dra_plugin(node, settings).labels);
        all
    }

    fn among(
        labels: impl IntoIterator<Item = (&'a str, &'static str)>,
        node: &Node,
        settings: &'a Settings,
    ) -> Self {
        let is_on = |value: &str| pause_value(value).is_some() || restored(value).is_some();
        let labels = labels.into_iter().filter(|(key, _)| node.labels.get(key).is_some_and(is_on));
        Self { labels: labels.collect(), namespace: &settings.operator_namespace }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.labels.is_empty()
    }

    pub(crate) fn pause(&self, node: &Node, patch: &mut NodePatch) {
        for (key, _) in &self.labels {
            if let Some(value) = node.labels.get(key).and_then(pause_value) {
                patch.label(node, key, Some(&value));
            }
        }
    }

    /// Whether the pause makes this pod go.
    pub(crate) fn includes(&self, pod: &Pod) -> bool {
        let app = pod.labels.get(keys::APP).filter(|app| !app.is_empty() && pod.namespace == self.namespace);
        let selects_on = |key: &str| {
            pod.controller == Controller::DaemonSet && pod.selects_on.iter().any(|own| own == key)
        };
        pod.driver.is_none()
            && self.labels.iter().any(|(key, known_app)| selects_on(key) || app == Some(known_app))
    }
}

/// A value too long to take the marker is left alone: the API server would refuse the whole patch.
fn pause_value(value: &str) -> Option<String> {
    paused(value).filter(|value| syntax::is_label_value(value))
}

/// Whether GPUs are offered through DRA on this node.
pub(crate) fn is_dra_node(node: &Node) -> bool {
    node.labels.get(deploy::DRA_DRIVER).is_some_and(|value| !value.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::read;

    fn node(labels: &[(&str, &str)]) -> Node {
        let mut node = Node::default();
        node.labels = labels.iter().copied().collect();
        node
    }

    #[test]
    fn only_labels_that_are_on_are_paused() {
        let settings = read(&[("NODE_LABEL_FOR_GPU_POD_EVICTION", "example.com/agent")]).unwrap();
        let long = "x".repeat(60);
        let untouched = [
            (deploy::DCGM, "false"),
            (deploy::NVSM, ""),
            (deploy::CLIENT, &long),
            (deploy::DRA_DRIVER, "true"),
        ];
        let mut actual =
            node(&[&untouched[..], &[(deploy::DEVICE_PLUGIN, "true"), ("example.com/agent", "v2")]].concat());

        let mut patch = NodePatch::default();
        Operands::ordinary(&actual, &settings).pause(&actual, &mut patch);
        patch.apply(&mut actual);

        let paused =
            [(deploy::DEVICE_PLUGIN, deploy::PAUSED), ("example.com/agent", "v2_paused-for-driver-upgrade")];
        assert_eq!(actual, node(&[&untouched[..], &paused].concat()));
    }

    #[test]
    fn pods_are_known_by_app_in_the_operators_namespace_and_by_selector_anywhere() {
        let settings = read(&[]).unwrap();
        let operands = Operands::ordinary(&node(&[(deploy::DEVICE_PLUGIN, deploy::PAUSED)]), &settings);
        let includes = |namespace: &str, app: &str, controller, selects_on: &str| {
            let mut pod = Pod::default();
            pod.namespace = namespace.into();
            pod.labels = [(keys::APP, app)].into_iter().collect();
            pod.controller = controller;
            pod.selects_on = [selects_on.into()].into();
            operands.includes(&pod)
        };
        assert!(includes("gpu-operator", "nvidia-device-plugin-daemonset", Controller::DaemonSet, ""));
        assert!(includes("other", "mps", Controller::DaemonSet, deploy::DEVICE_PLUGIN));
        assert!(!includes("other", "nvidia-device-plugin-daemonset", Controller::DaemonSet, ""));
        assert!(!includes("other", "job", Controller::Workload, deploy::DEVICE_PLUGIN));
        assert!(!includes("gpu-operator", "nvidia-dcgm", Controller::DaemonSet, deploy::DCGM));
    }
}
