//! Whether a component's pod that works may be restarted on a node now.

use gpu_driver_api::Reason;
use gpu_driver_api::keys::deploy;
use gpu_driver_render::Kind;
use jiff::{SignedDuration, Timestamp};

use super::Stacks;
use super::node::{LinkState, NodeComponents, NodeLink};
use super::trouble::Trouble;
use crate::decision::DryRun;
use crate::drivers::{AssessedNode, Facts, Outcome, PerDriver};

const TIME_TO_START: SignedDuration = SignedDuration::from_mins(5);

/// The pauses and maintenance windows of the drivers' policies, which hold components too.
pub(crate) struct Gate {
    closed: PerDriver<Option<Reason>>,
    /// For nodes that have no driver of ours: by the ClusterPolicy's `driver.upgradePolicy`.
    closed_to_others: Option<Reason>,
}

impl Gate {
    pub(crate) fn new(facts: Facts, drivers: &Outcome) -> Self {
        let closed: PerDriver<_> = drivers.upgrades.iter().map(|upgrade| upgrade.closed).collect();
        let of_policy = facts.catalog.drivers.position(|driver| {
            driver.kind == Kind::PolicyDriver && Some(&*driver.id.name) == facts.config.policy_name()
        });
        Self { closed_to_others: of_policy.and_then(|driver| closed[driver]), closed }
    }

    /// A pod that does not work is held by nothing: that is how a revert reaches it. A node that has a slot finishes.
    pub(super) fn holds(&self, assessed: AssessedNode, link: &NodeLink) -> Option<Reason> {
        let assessment = assessed.assessment;
        let closed = assessment.upgraded_by.map_or(self.closed_to_others, |driver| self.closed[driver]);
        let closed = closed.filter(|_| link.state == LinkState::Ready && !assessment.standing.is_admitted());
        closed.or(link.waits_for_idle.then_some(Reason::WaitingForIdle))
    }
}

/// Until when the toolkit or the device plugin waits for the other of the two, which is restarting on the node.
///
/// One that has not come up in its time is not waited for: it may need just this restart.
pub(super) fn awaits_partner(
    facts: Facts,
    stacks: &Stacks,
    on_node: &NodeComponents,
    at: Trouble,
) -> Option<Timestamp> {
    let is_one_of_them = |link: &NodeLink| {
        let component = &stacks.components[link.component];
        component.name == "devicePlugin" || component.is(deploy::CONTAINER_TOOLKIT)
    };
    if at.link.state != LinkState::Ready || !is_one_of_them(&at.link) {
        return None;
    }
    let other = on_node.links.iter().find(|it| it.component != at.link.component && is_one_of_them(it))?;
    match (other.state, other.pod(facts.nodes[at.node].entry)) {
        (LinkState::NoPod, _) => {
            let daemon_set = &stacks.components[other.component].daemon_sets[other.daemon_set?];
            let template = DryRun::of(facts.store.daemon_set(&daemon_set.name)?).template;
            let is_coming = !other.is_tainted && !facts.feedback.refused_pods.contains_key(&template);
            is_coming.then_some(Timestamp::MAX)
        }
        (LinkState::NotReady, Some(pod)) if pod.terminating => Some(Timestamp::MAX),
        (LinkState::NotReady, Some(pod)) => {
            pod.created?.timestamp().checked_add(TIME_TO_START).ok().filter(|end| facts.now < *end)
        }
        _ => None,
    }
}
