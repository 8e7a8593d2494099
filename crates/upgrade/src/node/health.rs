//! `validation.unhealthyConditions`: what health monitors say of a node on its new driver.

use gpu_driver_api::Reason;
use gpu_driver_model::{NodePatch, RaisedCondition, Second};

use super::state::NodeUpgrade;
use crate::context::Context;
use crate::cordon;
use crate::fleet::Member;
use crate::next::Next;
use crate::outcome::Action;
use crate::progress::Progress;

fn describe(condition: &RaisedCondition) -> String {
    format!("its condition {} has turned True", condition.name)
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

/// Cordons and fails a canary that is back in service, and has turned unhealthy before the canaries have
/// passed. Its jobs stay. The step needs a slot.
pub(super) fn fail_unhealthy_canary<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Next<'a>> {
    let condition = cx.raised_in_service(member)?;
    let rollout = cx.fleet.release.current().filter(|rollout| rollout.canaries_passed != Some(true))?;
    let is_canary = cx.policy.canary.is_some() && rollout.canaries.as_ref()?.contains(&member.node.name);
    if !is_canary || cx.fleet.release.is_rolled_back() {
        return None;
    }
    let mut upgrade = NodeUpgrade::new(cx, member);
    let driver_started = member.live_pod()?.started;
    upgrade.progress = Progress {
        started: Some(cx.now),
        replaced: driver_started.or(condition.since).map(Second::timestamp),
        keeps_jobs: true,
        ..Progress::default()
    };
    upgrade.count_gpus();
    upgrade.note_group();
    let mut patch = NodePatch::default();
    cordon::hold(cx.profile(), member.node, &mut upgrade.progress, &mut patch);
    cx.policy.marks.put(cx.keys(), member.node, &mut patch);
    let mut next = upgrade.fail(Reason::NodeUnhealthy, describe(condition));
    if let Some(Action::Patch { patch: of_failure, .. }) = &mut next.action {
        of_failure.merge(patch);
    }
    Some(next)
}
