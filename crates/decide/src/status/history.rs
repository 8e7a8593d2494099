//! `status.history`, and the time that a rollout has left.
//!
//! Each node keeps a record of what the latest rollout has cost there, so a cost is a sum over the nodes and
//! comes out the same after any restart.

use gpu_driver_api::{Rollout, RolloutCost, RolloutOutcome, RolloutPhase, RolloutRecord, Status};
use gpu_driver_upgrade::Tally;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::drivers::{Counts, DriverIndex, Facts, OfDriver};
use crate::store::id_of;

const MOST_ROLLOUTS: usize = 10;

/// Brings `status.history` up to date with `status.rollout`, which is this driver's, and estimates the time left.
pub(super) fn update(status: &mut Status, facts: Facts, index: DriverIndex, tally: Tally, now: &Time) {
    let (driver, counts) = (&facts.catalog.drivers[index], facts.counts);
    let (Some(rollout), Some(nodes)) = (&status.rollout, status.nodes) else { return };
    let history = &mut status.history;
    if history.first().map(|record| &record.id) != rollout.id.as_ref() {
        // Of a rollout that was complete before it had a record, nothing is known.
        let stored = driver.release().stored.filter(|stored| stored.id == rollout.id);
        let was_complete =
            stored.is_some() && rollout.last_ready.as_ref().is_some_and(|it| it.revision == rollout.revision);
        if (was_complete && rollout.reverts.is_none()) || nodes.desired == 0 || rollout.version.is_none() {
            return;
        }
        begin(history, rollout, counts.versions(index), now);
    }
    // A node's release may be seen only after the next rollout has begun.
    let [current, earlier @ ..] = &mut history[..] else { return };
    if current.outcome == RolloutOutcome::Complete {
        return;
    }
    add_up(current, counts, index, true);
    if let Some(last) = earlier.first_mut().filter(|last| last.outcome != RolloutOutcome::Complete) {
        add_up(last, counts, index, false);
    }
    current.outcome = outcome(rollout);
    let to_go = tally.waiting + tally.upgrading;
    let is_back =
        driver.release().is_rolled_back() && to_go + tally.failed == 0 && nodes.updated == nodes.desired;
    if current.outcome == RolloutOutcome::Complete || is_back {
        current.finished.get_or_insert_with(|| now.clone());
    }
    if to_go > 0 && rollout.phase != Some(RolloutPhase::Halted) {
        let left = time_for_a_node(history).map(|each| {
            driver.policy.time_left(rollout, to_go, counts.drivers.amount(index, OfDriver::Reported), each)
        });
        status.estimated_seconds_left = left.map(|left| left.as_secs());
    }
}

fn begin<'a>(
    history: &mut Vec<RolloutRecord>,
    rollout: &Rollout,
    versions: impl Iterator<Item = (&'a str, usize)>,
    now: &Time,
) {
    if let Some(last) = history.first_mut() {
        last.finished.get_or_insert_with(|| now.clone());
        if last.outcome == RolloutOutcome::UnderWay {
            last.outcome = RolloutOutcome::Superseded;
        }
    }
    let mut record = RolloutRecord::default();
    record.id = rollout.id.clone().unwrap_or_default();
    record.to = rollout.version.clone().unwrap_or_default();
    let replaced = versions.max_by_key(|&(version, count)| (version != record.to, count, version));
    record.from = replaced.map(|(version, _)| version.into());
    // An ID ends in the second at which its rollout began.
    let began = record.id.rsplit_once('-').and_then(|(_, it)| Timestamp::from_second(it.parse().ok()?).ok());
    record.started = Some(began.map_or_else(|| now.clone(), Time));
    history.insert(0, record);
    history.truncate(MOST_ROLLOUTS);
}

fn outcome(rollout: &Rollout) -> RolloutOutcome {
    match rollout.phase {
        Some(RolloutPhase::Complete) => RolloutOutcome::Complete,
        _ if rollout.aborted == Some(true) => RolloutOutcome::Aborted,
        Some(RolloutPhase::RolledBack) => RolloutOutcome::RolledBack,
        Some(RolloutPhase::Halted) => RolloutOutcome::Halted,
        _ => RolloutOutcome::UnderWay,
    }
}

/// A cost never falls. When the nodes' records add up to less than they did, the difference has left with a node.
fn add_up(record: &mut RolloutRecord, counts: &Counts, driver: DriverIndex, notes_departures: bool) {
    let (id, mut on_nodes) = (id_of(&*record.id), RolloutCost::default());
    let sum = |what| counts.drivers.amount(driver, what).try_into().unwrap_or(i64::MAX);
    on_nodes.nodes = sum(OfDriver::Upgraded(id));
    on_nodes.evictions = sum(OfDriver::Evictions(id));
    on_nodes.node_seconds_out_of_service = sum(OfDriver::SecondsOut(id));
    on_nodes.node_seconds_emptying = sum(OfDriver::SecondsEmptying(id));
    on_nodes.node_seconds_starting_driver = sum(OfDriver::SecondsStartingDriver(id));
    on_nodes.node_seconds_validating = sum(OfDriver::SecondsValidating(id));
    let known = combine(on_nodes, record.departed.unwrap_or_default(), i64::saturating_add);
    record.cost = combine(record.cost, known, i64::max);
    if notes_departures {
        let departed = combine(record.cost, on_nodes, i64::saturating_sub);
        record.departed = (departed != RolloutCost::default()).then_some(departed);
    }
}

fn combine(mut one: RolloutCost, other: RolloutCost, how: fn(i64, i64) -> i64) -> RolloutCost {
    one.nodes = how(one.nodes, other.nodes);
    one.evictions = how(one.evictions, other.evictions);
    one.node_seconds_out_of_service = how(one.node_seconds_out_of_service, other.node_seconds_out_of_service);
    one.node_seconds_emptying = how(one.node_seconds_emptying, other.node_seconds_emptying);
    one.node_seconds_starting_driver =
        how(one.node_seconds_starting_driver, other.node_seconds_starting_driver);
    one.node_seconds_validating = how(one.node_seconds_validating, other.node_seconds_validating);
    one
}

/// The mean of this rollout or, until a node has finished in it, of the last complete one that upgraded any.
fn time_for_a_node(history: &[RolloutRecord]) -> Option<SignedDuration> {
    let (current, earlier) = history.split_first()?;
    let complete = earlier.iter().filter(|record| record.outcome == RolloutOutcome::Complete);
    let cost = [current].into_iter().chain(complete).map(|record| record.cost).find(|cost| cost.nodes > 0)?;
    Some(SignedDuration::from_secs(cost.node_seconds_out_of_service / cost.nodes))
}
