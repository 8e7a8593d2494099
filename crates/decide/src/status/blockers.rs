//! The nodes that status names as holding a driver up.

use gpu_driver_api::{Blocker, MOST_BLOCKERS, Status};
use gpu_driver_model::syntax::one_line;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::drivers::{DriverIndex, Drivers};
use crate::store::NodeName;

/// The most pressing of the nodes that wait for these drivers, or wait to leave them. A wait whose start is not recorded
/// on its node dates from when status first reported it.
pub(super) fn of_drivers(
    all: &Drivers,
    drivers: &[DriverIndex],
    before: Option<&Status>,
    now: &Time,
) -> Vec<Blocker> {
    let mut nodes: Vec<_> =
        drivers.iter().flat_map(|it| all.waits.blockers(*it).take(MOST_BLOCKERS)).collect();
    nodes.sort();
    let reported = before.map_or(&[][..], |status| &status.blockers);
    let blocker = |(_, name): (_, &NodeName)| {
        let wait = all.waits.of(name)?;
        let recorded = wait.since.and_then(|since| Timestamp::from_second(since.as_second()).ok());
        let earlier = || {
            let mut own = reported.iter().filter(|old| old.node == **name && old.component.is_none());
            own.find(|old| old.reason == wait.reason.as_str())?.since.clone()
        };
        let mut blocker = Blocker::default();
        blocker.node = name.to_string();
        blocker.reason = wait.reason.to_string();
        blocker.message =
            if wait.detail.is_empty() { wait.reason.meaning().into() } else { one_line(&wait.detail) };
        blocker.since = recorded.map(Time).or_else(earlier).or(Some(now.clone()));
        Some(blocker)
    };
    nodes.into_iter().take(MOST_BLOCKERS).filter_map(blocker).collect()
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
