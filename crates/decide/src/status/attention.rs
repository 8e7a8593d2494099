//! The waits that need a person. Each has an Event and an alert, and takes the estimate away.

use std::collections::BTreeMap;

use gpu_driver_api::{Attention, Blocker, Reason, RolloutPhase, Status};

use super::summary::Summary;
use crate::decision::Notice;
use crate::drivers::Facts;

/// The waits in which a node is getting on.
const UNDER_WAY: [Reason; 4] =
    [Reason::WaitingForOtherTool, Reason::Evicting, Reason::Restarting, Reason::PrePulling];
/// Those after which a rollout goes on without any repair.
const DEFERRED: [Reason; 4] =
    [Reason::OutsideWindow, Reason::Paused, Reason::AwaitingPromotion, Reason::WaitingForIdle];

impl Summary<'_> {
    fn some_node_waits_for(&self, reasons: &[Reason]) -> bool {
        reasons.iter().any(|reason| self.report.reasons.contains_key(reason))
    }

    fn is_moving(&self) -> bool {
        // Canaries are being chosen, or soak, unless the budget keeps them from starting.
        let awaits_canaries = self.some_node_waits_for(&[Reason::WaitingForCanary])
            && !self.report.reasons.keys().any(|reason| is_of_budget(*reason));
        let is_soaking = self.phase() == Some(RolloutPhase::Soaking);
        awaits_canaries
            || is_soaking
            || self.report.tally.upgrading > 0
            || self.is_recovering
            || self.some_node_waits_for(&UNDER_WAY)
    }

    fn attention(&self, reason: Reason) -> Attention {
        match reason {
            // The rollout's own nodes use the budget up, and will return it.
            _ if is_of_budget(reason) && self.is_moving() => Attention::None,
            // Nodes reboot and join all the time. That matters here only while one is due an upgrade.
            Reason::NodeNotReady if self.report.tally.waiting == 0 => Attention::None,
            _ => reason.attention(),
        }
    }

    /// How many nodes wait for a person, by reason. Of components, those count that status names.
    pub(super) fn need_attention(&self) -> BTreeMap<Reason, usize> {
        let mut all = self.report.reasons.clone();
        for blocker in self.status.blockers.iter().filter(|blocker| blocker.component.is_some()) {
            Reason::parse(&blocker.reason)
                .into_iter()
                .for_each(|reason| *all.entry(reason).or_default() += 1);
        }
        all.retain(|reason, _| self.attention(*reason) != Attention::None);
        all
    }

    /// What must be repaired, if nodes are left to upgrade and none can start until then.
    pub(super) fn dead_end(&self) -> Option<Reason> {
        let is_stuck =
            self.report.tally.waiting > 0 && !self.is_moving() && !self.some_node_waits_for(&DEFERRED);
        self.report
            .reasons
            .keys()
            .copied()
            .find(|reason| is_stuck && self.attention(*reason) == Attention::Repair)
    }

    /// What status is about to say for the first time: each reason for the resource, and each obstacle for its node.
    /// A node that fails has an Event of its own, and so has a halt.
    pub(super) fn notices(&self, facts: Facts, before: Option<&Status>) -> Vec<Notice> {
        let known = before.map_or(&[][..], |status| &status.blockers);
        let mut notices = Vec::new();
        for (position, blocker) in self.status.blockers.iter().enumerate() {
            let Some(reason) = Reason::parse(&blocker.reason)
                .filter(|it| self.attention(*it) != Attention::None && *it != Reason::Halted)
            else {
                continue;
            };
            let is_alike =
                |other: &Blocker| (&other.reason, &other.component) == (&blocker.reason, &blocker.component);
            let is_warning = reason.attention() == Attention::Repair;
            let message = format!(
                "{reason}: node {}: {}. {}",
                blocker.node,
                blocker.message.trim_end_matches('.'),
                reason.advice()
            );
            // A wait for the budget begins to need a person when nothing moves any more.
            let was_moving = is_of_budget(reason) && was_upgrading(before);
            if !self.status.blockers[..position].iter().any(is_alike)
                && (was_moving || !known.iter().any(is_alike))
            {
                notices.push(Notice { node: None, is_warning, message: message.clone() });
            }
            let has_failed = facts.node(&blocker.node).is_some_and(|it| it.assessment.standing.is_failed());
            let is_own = is_warning && !has_failed && !is_of_fleet(reason);
            if is_own && !known.iter().any(|old| old.node == blocker.node && is_alike(old)) {
                notices.push(Notice { node: Some(blocker.node.clone()), is_warning, message });
            }
        }
        notices.extend(self.notice_of_stop(before));
        notices
    }

    fn notice_of_stop(&self, before: Option<&Status>) -> Option<Notice> {
        let rollout = self.status.rollout.as_ref()?;
        let phase =
            rollout.phase.filter(|it| matches!(it, RolloutPhase::Halted | RolloutPhase::RolledBack))?;
        let is_new = before.and_then(|status| status.rollout.as_ref()?.phase) != Some(phase);
        let message = format!("{phase}: {}", rollout.message.as_deref()?);
        is_new.then_some(Notice { node: None, is_warning: true, message })
    }
}

/// Whether a node that waits for this has no part in the cause.
fn is_of_fleet(reason: Reason) -> bool {
    is_of_budget(reason)
        || matches!(
            reason,
            Reason::SelectsNoNode
                | Reason::NoCanary
                | Reason::NoGroup
                | Reason::PodRefused
                | Reason::TooManyUnhealthy
                | Reason::MaintenanceHalted
        )
}

fn is_of_budget(reason: Reason) -> bool {
    matches!(reason, Reason::TooManyUnavailable | Reason::TopologyBudget)
}

fn was_upgrading(before: Option<&Status>) -> bool {
    before.and_then(|status| status.nodes).is_some_and(|nodes| nodes.upgrading > 0)
}
