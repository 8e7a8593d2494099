//! What starts a rollback, and what halts a rollout.

use gpu_driver_api::Rollout;

use super::canary::Canaries;
use crate::entry::{Entry, Place};
use crate::roster::Roster;

/// Unless the policy asks for it, a driver is not rolled back while it works on this many nodes for each on which it
/// has failed. Every job would be interrupted again for what is probably one bad machine.
const WELL_FOR_EACH_FAILURE: usize = 10;

fn blamed<'a>(roster: Roster<'a>) -> impl Iterator<Item = &'a Entry> + Clone {
    roster.failed().filter(|entry| entry.driver.is_to_blame)
}

/// A node that has broken since its release, and waits for a slot to be failed.
pub(super) fn broken<'a>(roster: Roster<'a>) -> Option<&'a Entry> {
    roster.all().find(|entry| entry.place == Place::Broken)
}

fn is_outweighed(roster: Roster, failures: usize, pool: Option<&str>) -> bool {
    let well = roster.all().filter(|it| it.driver.is_well && pool.is_none_or(|pool| *it.pool == *pool));
    roster.policy.on_failure.is_none() && well.count() >= failures * WELL_FOR_EACH_FAILURE
}

fn lost(rollout: &Rollout) -> &[String] {
    rollout.lost.as_deref().unwrap_or_default()
}

/// On how many nodes the new driver itself has failed. A node that cannot be emptied is not one.
pub(super) fn count_against_driver(roster: Roster, rollout: &Rollout) -> usize {
    blamed(roster).count() + lost(rollout).len()
}

/// Why the fleet must go back to the last driver that worked, if it must: the new one has failed on a canary, or on
/// more nodes than `maxFailedNodes`.
pub(super) fn why_roll_back(
    roster: Roster,
    canaries: Option<&Canaries>,
    rollout: &Rollout,
) -> Option<String> {
    if !roster.policy.rolls_back() || !roster.release.can_roll_back {
        return None;
    }
    let describe =
        |entry: &Entry| format!("the new driver failed on {}: {}", entry.name, entry.driver.failure);
    if let Some(canary) = canaries.and_then(|canaries| canaries.with_bad_driver) {
        return Some(describe(canary));
    }
    let failures = count_against_driver(roster, rollout);
    let has_lost_canary = canaries.is_some() && !lost(rollout).is_empty();
    if failures <= roster.policy.max_failed.unwrap_or(0) && !has_lost_canary {
        return None;
    }
    let is_outweighed = |pool| !has_lost_canary && is_outweighed(roster, failures, pool);
    let failed = blamed(roster).find(|entry| !is_outweighed(Some(&entry.pool)));
    failed.map(describe).or_else(|| describe_loss(rollout).filter(|_| !is_outweighed(None)))
}

pub(crate) fn have_failed(nodes: usize) -> String {
    if nodes == 1 { "1 node has failed".into() } else { format!("{nodes} nodes have failed") }
}

fn describe_loss(rollout: &Rollout) -> Option<String> {
    lost(rollout).first().map(|node| format!("node {node} was lost while it had the new driver"))
}

/// Why no more nodes may start: a canary has failed, or more nodes than `maxFailedNodes`, for any reason. Without
/// that limit a failed node keeps its slot, and one that has none halts the rollout. A large fleet loses a node now and
/// then for other causes, and nothing is left of it for a person to look at.
pub(super) fn why_halt(roster: Roster, canaries: Option<&Canaries>, rollout: &Rollout) -> Option<String> {
    if let Some(canary) = canaries.and_then(|canaries| canaries.with_bad_driver.or(canaries.failed)) {
        return Some(format!("canary {} has failed", canary.name));
    }
    let has_no_limit = roster.policy.max_failed.is_none();
    let halts = |_: &String| {
        canaries.is_some() || (has_no_limit && !is_outweighed(roster, lost(rollout).len(), None))
    };
    if let Some(loss) = describe_loss(rollout).filter(halts) {
        return Some(loss);
    }
    if let Some(entry) = broken(roster).filter(|_| has_no_limit) {
        return Some(format!("node {} has broken since its release", entry.name));
    }
    let (limit, failed) = (roster.policy.max_failed?, roster.failed().count() + lost(rollout).len());
    (failed > limit).then(|| format!("{}, and maxFailedNodes is {limit}", have_failed(failed)))
}
