//! The writes that await an answer, and how many there may be.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::uptime::Uptime;
use crate::decision::{Decision, Target, Write};

pub(super) const MOST_IN_FLIGHT: usize = 32;
/// The rest is kept for others, in case this lane's requests hang in a webhook.
pub(super) const MOST_IN_ONE_LANE: usize = 24;

/// Writes that tend to be slow, or to be refused, together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Lane {
    /// The driver whose upgrade they belong to.
    driver: Option<Arc<str>>,
    /// For evictions, the namespace of the pods.
    namespace: Option<String>,
}

impl Lane {
    pub(super) fn of(write: &Write, decision: &Decision) -> Self {
        Self {
            driver: decision.origin(write).map(|origin| origin.driver.clone()),
            namespace: if let Write::Evict(pod) = write { Some(pod.namespace.clone()) } else { None },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Flight {
    pub(super) lane: Lane,
    pub(super) takes_slot: bool,
    pub(super) sent_at: Uptime,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct InFlight(BTreeMap<Target, Flight>);

impl InFlight {
    pub(super) fn contains(&self, target: &Target) -> bool {
        self.0.contains_key(target)
    }

    /// Every lane may have one write in flight, however full the others are. Status always has room,
    /// because it is what tells of a backlog.
    pub(super) fn has_room(&self, target: &Target, lane: &Lane) -> bool {
        let in_lane = || self.0.values().filter(|flight| flight.lane == *lane);
        matches!(target, Target::Resource(_))
            || in_lane().next().is_none()
            || (self.0.len() < MOST_IN_FLIGHT && in_lane().count() < MOST_IN_ONE_LANE)
    }

    pub(super) fn add(&mut self, target: Target, flight: Flight) {
        self.0.insert(target, flight);
    }

    pub(super) fn remove(&mut self, target: &Target) -> Option<Flight> {
        self.0.remove(target)
    }

    /// The nodes with a patch in flight that takes a slot.
    pub(super) fn admitting(&self) -> impl Iterator<Item = &String> {
        self.0.iter().filter_map(|(target, flight)| match target {
            Target::Node(name) if flight.takes_slot => Some(name),
            _ => None,
        })
    }

    /// Whether a write is in flight whose answer goes into the view of the cluster.
    pub(super) fn awaits_read_back(&self) -> bool {
        self.0.keys().any(|target| matches!(target, Target::Node(_) | Target::DaemonSet(_)))
    }
}
