//! What a node does for its maintenance: it reboots, has its GPU reset, and reports that GPU and its MIG layout.

use gpu_driver_api::{Remedy, keys};
use gpu_driver_model::{Node, Phase, Pod};

use super::World;
use crate::{MIG_MANAGER, VALIDATOR};

impl World {
    /// Runs the pod if it is for a reboot or a reset, and says whether it is.
    pub(super) fn run_remedy(&mut self, pod: &Pod) -> bool {
        let Some(work @ ("reboot" | "reset")) = pod.labels.get(keys::TEST) else { return false };
        self.judge_remedy(&pod.node, work);
        self.edit_machine(&pod.node, |machine| machine.is_sick = false);
        self.edit_pod(&pod.name, |pod| pod.phase = Phase::Finished);
        if work == "reboot" {
            self.reboot(&pod.node);
            for driver in self.truth.clone().drivers_on(&pod.node) {
                self.edit_pod(&driver.name, |pod| pod.driver.iter_mut().for_each(|it| it.all_restarts += 1));
            }
        }
        true
    }

    pub(super) fn sicken(&mut self, node: &str) {
        self.edit_machine(node, |machine| machine.is_sick = true);
        for pod in self.truth.clone().pods_on(node).filter(|pod| pod.ready) {
            self.report_from(pod);
        }
    }

    /// What a component says once it runs.
    pub(super) fn report_from(&mut self, pod: &Pod) {
        if pod.name.starts_with(VALIDATOR) && self.machines.get(&pod.node).is_some_and(|it| it.is_sick) {
            let fault = Box::new((Remedy::Reset, "XID 48".to_owned()));
            self.edit_pod(&pod.name, |pod| {
                pod.component.iter_mut().for_each(|it| it.gpu_fault = Some(fault.clone()))
            });
        } else if self.has_layout_to_apply(pod) {
            self.edit_node(&pod.node, |node| {
                node.labels = node.labels.with(keys::MIG_CONFIG_STATE, Some("success"))
            });
        }
    }

    pub(super) fn has_layout_to_apply(&self, pod: &Pod) -> bool {
        let is_due = |node: &Node| {
            node.annotations.get(keys::MIG_GRANTED).is_some_and(|layout| !layout.is_empty())
                && !node.labels.contains(keys::MIG_CONFIG_STATE)
        };
        pod.name.starts_with(MIG_MANAGER) && self.truth.nodes.get(&pod.node).is_some_and(|node| is_due(node))
    }
}
