//! What others say of a node: health monitors by `validation.unhealthyConditions`, and the MIG manager by its label.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::{Node, Second};

use super::state::NodeUpgrade;
use crate::checks::describe;
use crate::context::Context;
use crate::next::Next;

/// On a node that has no MIG manager, the label is left over from one.
pub(super) fn unapplied_mig_layout(cx: Context, node: &Node) -> Option<String> {
    let has_manager = node.labels.get(keys::deploy::MIG_MANAGER).is_some_and(|value| value != "false");
    let state = node.labels.get(keys::MIG_CONFIG_STATE).filter(|state| !["", "success"].contains(state))?;
    (has_manager && cx.profile().is_nvidia()).then(|| format!("its MIG layout is {state}"))
}

impl<'a> NodeUpgrade<'_, 'a> {
    /// The next step of a node with a condition that was not there on the driver that it began with.
    pub(super) fn unmet_health(&mut self) -> Option<Next<'a>> {
        let (checks, node) = (&self.cx.policy.checks, self.member.node);
        let first_touched = self.progress.replaced.or(self.progress.started).and_then(Second::of);
        let condition = checks.raised_since(node, first_touched)?;
        let driver_ready = self.member.live_pod().and_then(|pod| pod.ready_since);
        Some(match checks.raised_since(node, first_touched.max(driver_ready)) {
            Some(condition) => self.fail(Reason::NodeUnhealthy, describe(condition)),
            // A monitor may only have missed the driver while that was away, and needs time to see it back.
            None => {
                let next = Next::wait_with(Reason::Validating, describe(condition));
                self.await_validation(Reason::NodeUnhealthy, next)
            }
        })
    }
}
