//! A node returns only when its GPUs work, and is marked for as long as it is away.

use gpu_driver_api::keys;
use gpu_driver_model::{Annotation, Node};

use super::{Promise, is_held};
use crate::store::version;
use crate::{GPUS, MARK, World};

impl World {
    pub(super) fn judge_return(&mut self, before: &Node, after: &Node) -> Option<()> {
        let is_released = is_held(before) && after.labels.get(keys::UPGRADE_STATE) == Some("upgrade-done");
        let policy = self.view.owner(after).filter(|_| is_released)?.policy().clone();
        let (name, validation, machine) =
            (&after.name, &policy["validation"], self.machines.get(&after.name)?.clone());
        let driver = self.view.drivers_on(name).find(|pod| pod.ready)?.clone();
        let has_passed = |test: &serde_json::Value| {
            machine.passed.contains(&(driver.uid.clone(), test["name"].as_str().unwrap_or_default().into()))
        };
        let flaw = if machine.has_plugin && after.allocatable_gpus < GPUS && validation["gpuCount"] != false {
            Some("lacks a GPU")
        } else if !validation["tests"].as_array().into_iter().flatten().all(has_passed) {
            Some("has not passed every test")
        } else if !validation["unhealthyConditions"].is_null() && !after.conditions.is_empty() {
            Some("is unhealthy")
        } else {
            None
        };
        self.check(Promise::GpusWork, flaw.is_none(), || {
            format!("{name} returns with {}, and {}", version(&driver), flaw.unwrap_or_default())
        });
        Some(())
    }

    /// A node's own value is its name.
    pub(super) fn judge_marks(&mut self, after: &Node) {
        let policy = self.view.owner(after).map(|driver| &driver.policy()["whileUpgrading"]);
        let mark = policy.and_then(|it| it["labels"][MARK].as_str()).filter(|_| is_held(after));
        let has_own = self.machines.get(&after.name).is_some_and(|machine| machine.has_own_mark);
        let wanted = mark.or(has_own.then_some(&after.name));
        let holds = after.labels.get(MARK) == wanted && after.annotation(MARK) == Annotation::Known(wanted);
        self.check(Promise::Marks, holds, || {
            format!("{} is marked {:?}", after.name, after.labels.get(MARK))
        });
    }
}
