//! Which policy's gate a component's restart passes, and whose restart it waits for.

use gpu_driver_api::Reason;
use gpu_driver_api::keys::deploy;
use jiff::{SignedDuration, Timestamp};

use super::node::LinkState;
use super::on_node::OnNode;
use crate::decision::DryRun;
use crate::drivers::{AssessedNode, Drivers, Facts, PerDriver};

const TIME_TO_START: SignedDuration = SignedDuration::from_mins(5);

/// The pauses and maintenance windows of the drivers' policies, which hold components too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Gate {
    closed: PerDriver<Option<Reason>>,
    /// For nodes that have no driver of ours: by the ClusterPolicy's `driver.upgradePolicy`.
    closed_to_others: Option<Reason>,
}

impl Gate {
    pub(super) fn new(facts: Facts, drivers: &Drivers) -> Self {
        let all = facts.catalog.drivers.iter().zip(drivers.upgrades.iter());
        let closed: PerDriver<_> = all
            .map(|(driver, upgrade)| {
                // What cannot be read may be a pause or a window.
                upgrade.report().closed.or(driver.has_unreadable_policy.then_some(Reason::ReconcileFailed))
            })
            .collect();
        Self { closed_to_others: facts.catalog.policy_driver.and_then(|driver| closed[driver]), closed }
    }

    pub(super) fn closed_to(&self, node: AssessedNode) -> Option<Reason> {
        node.assessment.upgraded_by.map_or(self.closed_to_others, |driver| self.closed[driver])
    }

    pub(super) fn holds(&self, at: OnNode) -> Option<Reason> {
        at.restart()?.held_by(self.closed_to(at.assessed), &at.assessed.assessment.standing)
    }
}

/// Until when the toolkit or the device plugin waits for the other of the two, which is restarting on the node.
///
/// One that has not come up in its time is not waited for: it may need just this restart.
pub(super) fn awaits_partner(facts: Facts, at: OnNode) -> Option<Timestamp> {
    let is_one_of_them =
        |it: &OnNode| it.component.name == "devicePlugin" || it.component.is(deploy::CONTAINER_TOOLKIT);
    if !at.is_ready() || !is_one_of_them(&at) {
        return None;
    }
    let other = at.others().find(is_one_of_them)?;
    match (other.link.state, other.pod()) {
        _ if other.is_being_deleted(facts) => Some(Timestamp::MAX),
        (LinkState::NoPod, _) => {
            let daemon_set = &other.component.daemon_sets[other.link.daemon_set?];
            let template = DryRun::of(facts.store.daemon_set(&daemon_set.name)?).template;
            let is_coming = !other.link.is_tainted && !facts.feedback.refused_pods.contains_key(&template);
            is_coming.then_some(Timestamp::MAX)
        }
        (LinkState::NotReady, Some(pod)) if pod.terminating => Some(Timestamp::MAX),
        (LinkState::NotReady, Some(pod)) => {
            pod.created?.timestamp().checked_add(TIME_TO_START).ok().filter(|end| facts.now < *end)
        }
        _ => None,
    }
}
