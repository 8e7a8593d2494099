//! Maintenance takes no GPU from a job, and is done once.

use gpu_driver_api::keys;
use gpu_driver_model::Node;

use super::Promise;
use crate::World;

impl World {
    pub(crate) fn judge_remedy(&mut self, node: &str, work: &str) {
        self.judge_emptiness(node, work);
        if work == "reboot" {
            let was_asked_for = self.edit_machine(node, |machine| std::mem::take(&mut machine.owes_reboot));
            self.check(Promise::OneReboot, was_asked_for, || format!("{node} reboots unasked"));
        }
    }

    pub(super) fn judge_grant(&mut self, before: &Node, after: &Node) {
        let layout = after.annotations.get(keys::MIG_GRANTED).filter(|layout| !layout.is_empty());
        if layout.is_some() && layout != before.annotations.get(keys::MIG_GRANTED) {
            self.judge_emptiness(&after.name, "layout");
        }
    }

    fn judge_emptiness(&mut self, node: &str, work: &str) {
        let job = self.truth.jobs_on(node).next().map(|job| job.name.clone());
        self.check(Promise::Maintenance, job.is_none(), || format!("{node} has its {work} under {job:?}"));
    }

    pub(super) fn lacks_maintenance(&self, node: &Node) -> bool {
        let layout = node.labels.get(keys::MIG_CONFIG);
        self.machines.get(&node.name).is_some_and(|machine| machine.owes_reboot || machine.is_sick)
            || (layout.is_some() && layout != node.annotations.get(keys::MIG_GRANTED))
            || node.labels.iter().any(|(_, value)| value.starts_with(keys::deploy::ANY_PAUSE))
    }
}
