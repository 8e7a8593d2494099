//! What starts a rollback, and what halts a rollout.

use super::canary::Canaries;
use crate::roster::Roster;

/// Why the fleet must go back to the last driver that worked, if it must.
///
/// That takes `onFailure: Rollback`, a driver to go back to, and a fault of the new driver itself: on one
/// canary, or on more nodes than `maxFailedNodes` (unset, on any). A node that cannot be emptied is no such fault.
pub(super) fn why_roll_back(roster: Roster, canaries: Option<&Canaries>) -> Option<String> {
    if !roster.policy.rolls_back || !roster.release.can_roll_back {
        return None;
    }
    let bad_canary = canaries.and_then(|canaries| canaries.with_bad_driver);
    let mut failures = roster.all().filter(|entry| entry.driver.is_to_blame);
    let are_too_many = failures.clone().count() > roster.policy.max_failed.unwrap_or(0);
    let entry = bad_canary.or_else(|| failures.find(|_| are_too_many))?;
    Some(format!("the new driver failed on {}: {}", entry.name, entry.driver.failure))
}

/// Why no more nodes may start: a canary has failed, or more nodes than `maxFailedNodes`, for any reason.
pub(super) fn why_halt(roster: Roster, canaries: Option<&Canaries>, failed_nodes: usize) -> Option<String> {
    if let Some(canary) = canaries.and_then(|canaries| canaries.with_bad_driver.or(canaries.failed)) {
        return Some(format!("canary {} has failed", canary.name));
    }
    let limit = roster.policy.max_failed?;
    (failed_nodes > limit).then(|| format!("{failed_nodes} nodes have failed, and maxFailedNodes is {limit}"))
}
