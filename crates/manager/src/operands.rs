//! Operands are the components that use the driver, such as the device plugin. This finds the node labels
//! that stop them, and their pods.

use gpu_driver_api::components::{self, Pause};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_model::operands::{paused, restored};
use gpu_driver_model::{Controller, Node, NodePatch, Pod, syntax};

use crate::Settings;

/// A node label that stops a component.
#[derive(Debug)]
struct Switch<'a> {
    label: &'a str,
    /// The `app` label of the component's pods, if it is known.
    app: Option<&'static str>,
}

fn switches<'a>(pause: Pause) -> impl Iterator<Item = Switch<'a>> {
    let components = components::ALL.iter().filter(move |component| component.pause == pause);
    components.map(|component| Switch { label: component.deploy_label, app: component.app })
}

/// Components that are switched on for a node and are stopped together.
#[derive(Debug)]
pub(crate) struct Operands<'a> {
    switches: Vec<Switch<'a>>,
    namespace: &'a str,
    awaits_claim_holders: bool,
}

impl<'a> Operands<'a> {
    /// All but the DRA plugin, which is stopped later: a pod that holds a claim cannot end without it.
    pub(crate) fn ordinary(node: &Node, settings: &'a Settings) -> Self {
        let extra_label = settings.extra_label.as_deref().filter(|label| *label != deploy::DRA_DRIVER);
        let extra = extra_label.map(|label| Switch { label, app: None });
        Self::switched_on(switches(Pause::First).chain(extra), node, settings)
    }

    pub(crate) fn dra_plugin(node: &Node, settings: &'a Settings) -> Self {
        Self::switched_on(switches(Pause::Last), node, settings)
    }

    pub(crate) fn all(node: &Node, settings: &'a Settings) -> Self {
        let mut all = Self::ordinary(node, settings);
        all.switches.extend(Self::dra_plugin(node, settings).switches);
        all
    }

    /// Those of `switches` that are on for the node, or that an earlier run has paused.
    fn switched_on(switches: impl Iterator<Item = Switch<'a>>, node: &Node, settings: &'a Settings) -> Self {
        let is_on = |value: &str| pause_value(value).is_some() || restored(value).is_some();
        let switches = switches.filter(|switch| node.labels.get(switch.label).is_some_and(is_on));
        Self {
            switches: switches.collect(),
            namespace: &settings.operator_namespace,
            awaits_claim_holders: true,
        }
    }

    /// For when no driver is loaded: a pod with a claim may then be unable to end until one is.
    pub(crate) fn without_awaiting_claim_holders(self) -> Self {
        Self { awaits_claim_holders: false, ..self }
    }

    /// Whether this pod has yet to stop before these components count as stopped.
    pub(crate) fn is_awaited(&self, pod: &Pod) -> bool {
        let is_ending_with_claim = pod.terminating && !pod.claims.is_empty();
        self.includes(pod) && (self.awaits_claim_holders || !is_ending_with_claim)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.switches.is_empty()
    }

    pub(crate) fn pause(&self, node: &Node, patch: &mut NodePatch) {
        for switch in &self.switches {
            if let Some(value) = node.labels.get(switch.label).and_then(pause_value) {
                patch.label(node, switch.label, Some(&value));
            }
        }
    }

    /// Whether pausing these components stops this pod.
    pub(crate) fn includes(&self, pod: &Pod) -> bool {
        let app = pod.labels.get(keys::APP).filter(|_| pod.namespace == self.namespace);
        let selects_on = |key: &str| {
            pod.controller == Controller::DaemonSet && pod.selects_on.iter().any(|own| own == key)
        };
        let stops_pod = |switch: &Switch| selects_on(switch.label) || (app.is_some() && app == switch.app);
        pod.driver.is_none() && self.switches.iter().any(stops_pod)
    }
}

/// The paused form of a label's value. `None` also if that would be too long for a label, since the API
/// server would then refuse the whole patch.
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
