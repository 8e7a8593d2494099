//! The nodes that status names as holding a driver up.

use gpu_driver_api::{Blocker, Reason, Status};
use gpu_driver_model::syntax::one_line;
use gpu_driver_upgrade::{Standing, Wait};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::drivers::{Catalog, Outcome, PerDriver};

pub(super) const MOST_BLOCKERS: usize = 20;

/// The most pressing comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    Failed,
    NeedsAttention,
    OutOfService,
    HasOwnCause,
    Other,
}

/// `None` for a place in the queue, which holds nothing up.
fn urgency(standing: &Standing, wait: &Wait) -> Option<Urgency> {
    Some(match wait.reason {
        _ if standing.is_failed() => Urgency::Failed,
        Reason::DriverCrashLooping | Reason::RestartTimedOut => Urgency::Failed,
        Reason::ImagePullFailed | Reason::WriteFailed | Reason::WriteUndone | Reason::PodRefused => {
            Urgency::NeedsAttention
        }
        _ if standing.is_admitted() => Urgency::OutOfService,
        Reason::WaitingForSlot | Reason::WaitingForCanary => return None,
        _ if !wait.detail.is_empty() => Urgency::HasOwnCause,
        _ => Urgency::Other,
    })
}

#[derive(Clone, Copy)]
pub(super) struct WaitingNode<'a> {
    urgency: Urgency,
    name: &'a str,
    wait: &'a Wait,
}

impl<'a> WaitingNode<'a> {
    fn rank(&self) -> (Urgency, &'a str) {
        (self.urgency, self.name)
    }

    /// Adds it to a list that stays sorted and short, however many nodes wait.
    fn offer_to(self, list: &mut Vec<Self>) {
        if list.get(MOST_BLOCKERS - 1).is_none_or(|last| self.rank() < last.rank()) {
            list.insert(list.partition_point(|other| other.rank() < self.rank()), self);
            list.truncate(MOST_BLOCKERS);
        }
    }
}

/// For each driver, the most pressing of the nodes that wait for it, or wait to leave it.
pub(super) fn most_pressing<'a>(catalog: &Catalog, outcome: &'a Outcome) -> PerDriver<Vec<WaitingNode<'a>>> {
    let mut lists: PerDriver<_> = catalog.drivers.iter().map(|_| Vec::new()).collect();
    for (driver, upgrade) in outcome.upgrades.iter_enumerated() {
        for (assessed, wait) in upgrade.waiting_nodes() {
            let Some(urgency) = urgency(&assessed.assessment.standing, wait) else { continue };
            let node = WaitingNode { urgency, name: &assessed.node.name, wait };
            node.offer_to(&mut lists[driver]);
            // A ClusterPolicy's two drivers share one status, which must not name the node twice.
            if let Some(giver) = catalog.driver_of(assessed.assessment.source)
                && giver != driver
                && catalog.drivers[giver].id != catalog.drivers[driver].id
            {
                node.offer_to(&mut lists[giver]);
            }
        }
    }
    lists
}

/// A wait whose start is not recorded on its node dates from when status first reported it.
pub(super) fn for_status(mut nodes: Vec<WaitingNode>, before: Option<&Status>, now: &Time) -> Vec<Blocker> {
    nodes.sort_by_key(WaitingNode::rank);
    let reported = before.map_or(&[][..], |status| &status.blockers);
    let blocker = |&WaitingNode { name, wait, .. }: &WaitingNode| {
        let recorded = wait.since.and_then(|since| Timestamp::from_second(since.as_second()).ok());
        let earlier = reported
            .iter()
            .find(|old| old.node == name && old.component.is_none() && old.reason == wait.reason.as_str());
        let mut blocker = Blocker::default();
        blocker.node = name.into();
        blocker.reason = wait.reason.to_string();
        blocker.message =
            if wait.detail.is_empty() { wait.reason.meaning().into() } else { one_line(&wait.detail) };
        blocker.since = recorded.map(Time).or_else(|| earlier?.since.clone()).or(Some(now.clone()));
        blocker
    };
    nodes.iter().take(MOST_BLOCKERS).map(blocker).collect()
}

/// Adds those of components after the drivers', which keep at least half of the room.
pub(super) fn add_components(
    all: &mut Vec<Blocker>,
    mut more: Vec<Blocker>,
    before: Option<&Status>,
    now: &Time,
) {
    all.truncate(MOST_BLOCKERS.saturating_sub(more.len()).max(MOST_BLOCKERS / 2));
    more.truncate(MOST_BLOCKERS - all.len());
    let reported = before.map_or(&[][..], |status| &status.blockers);
    for mut new in more {
        let is_same = |old: &&Blocker| {
            (&old.node, &old.component, &old.reason) == (&new.node, &new.component, &new.reason)
        };
        new.since = reported.iter().find(is_same).and_then(|old| old.since.clone()).or(Some(now.clone()));
        all.push(new);
    }
}
