//! What each unfinished node waits for, and which of those waits are the most pressing.

use std::collections::HashMap;

use gpu_driver_api::Reason;
use gpu_driver_upgrade::{Standing, Wait};

use super::assessment::AssessedNode;
use super::catalog::Catalog;
use super::index::DriverIndex;
use crate::store::NodeName;
use crate::totals::{Share, Totals};

#[derive(Clone, Debug, Default)]
pub(crate) struct Waits {
    by_node: HashMap<NodeName, Wait>,
    totals: Totals<DriverIndex, Waiting>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Waiting {
    For(Reason),
    /// It holds the driver up, or waits to leave it.
    Blocks(Urgency),
}

/// The most pressing comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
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
        Reason::ImagePullFailed
        | Reason::BuildFailed
        | Reason::WriteFailed
        | Reason::WriteUndone
        | Reason::PodRefused => Urgency::NeedsAttention,
        _ if standing.is_admitted() => Urgency::OutOfService,
        Reason::WaitingForSlot | Reason::WaitingForCanary => return None,
        _ if !wait.detail.is_empty() => Urgency::HasOwnCause,
        _ => Urgency::Other,
    })
}

impl Waits {
    pub(super) fn set(&mut self, assessed: AssessedNode, wait: Option<Wait>, catalog: &Catalog) {
        let (name, assessment) = (&assessed.entry.name, assessed.assessment);
        let Some((wait, driver)) = wait.zip(assessment.reported_by()) else { return self.remove(name) };
        let mut share = Share::default();
        share.count(driver, Waiting::For(wait.reason), true);
        if let Some(urgency) = urgency(&assessment.standing, &wait) {
            share.list(driver, Waiting::Blocks(urgency), true);
            // A ClusterPolicy's two drivers share one status, which must not name the node twice.
            if let Some(giver) = catalog.driver_of(assessment.source) {
                let is_other = catalog.drivers[giver].id != catalog.drivers[driver].id;
                share.list(giver, Waiting::Blocks(urgency), is_other);
            }
        }
        self.totals.set(name, share);
        self.by_node.insert(name.clone(), wait);
    }

    pub(super) fn remove(&mut self, node: &NodeName) {
        self.totals.set(node, Share::default());
        self.by_node.remove(node);
    }

    pub(crate) fn of(&self, node: &str) -> Option<&Wait> {
        self.by_node.get(node)
    }

    /// How many of a driver's nodes wait for each reason.
    pub(crate) fn reasons(&self, driver: DriverIndex) -> impl Iterator<Item = (Reason, usize)> {
        let all = self.totals.of(driver);
        all.filter_map(
            |(what, sum)| if let Waiting::For(reason) = what { Some((*reason, sum.amount)) } else { None },
        )
    }

    pub(crate) fn count(&self, driver: DriverIndex) -> usize {
        self.reasons(driver).map(|(_, nodes)| nodes).sum()
    }

    /// The nodes that hold a driver up, the most pressing first.
    pub(crate) fn blockers(&self, driver: DriverIndex) -> impl Iterator<Item = (Urgency, &NodeName)> {
        let lists = self.totals.of(driver).filter_map(|(what, sum)| {
            if let Waiting::Blocks(urgency) = what { Some((*urgency, &sum.nodes)) } else { None }
        });
        lists.flat_map(|(urgency, nodes)| nodes.iter().map(move |node| (urgency, node)))
    }
}
