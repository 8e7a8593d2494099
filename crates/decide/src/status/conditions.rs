//! A resource's conditions, and the write of its whole status.

use gpu_driver_api::{Reason, RolloutPhase, State, Status};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::resource::StoredResource;
use super::stall::{self, RECONCILING, STALLED};
use super::summary::Summary;
use super::verdict::Verdict;
use crate::decision::Write;
use crate::drivers::Facts;
use crate::store::{FIELDS_CONDITION, MANAGED_CONDITION, Store, remove_field};

/// Any other is another writer's, and stays.
const OWN_CONDITIONS: [&str; 7] =
    ["Ready", "Error", "Progressing", MANAGED_CONDITION, FIELDS_CONDITION, RECONCILING, STALLED];

/// Waits that end without a person's help.
const PASSING: [Reason; 15] = [
    Reason::Rebooting,
    Reason::Repairing,
    Reason::Partitioning,
    Reason::Switching,
    Reason::WaitingForOtherTool,
    Reason::Evicting,
    Reason::Restarting,
    Reason::Validating,
    Reason::Testing,
    Reason::WaitingForJobs,
    Reason::PrePulling,
    Reason::WaitingForGroup,
    Reason::WaitingForCanary,
    Reason::DriverNotReady,
    Reason::AlreadyUnhealthy,
];

/// `None` if the stored status is right.
pub(super) fn status_write(
    facts: Facts,
    resource: StoredResource,
    summary: Summary,
    verdict: Verdict,
    now: &Time,
) -> Option<Write> {
    let (store, notices) = (facts.store, summary.notices(facts, resource.status));
    let missing_fields = store.fields_missing_from_crd(resource.id.kind);
    let progress = progress(&summary);
    let unfinished =
        (verdict.state != State::Ready).then(|| unfinished(store, &resource, &summary, &verdict, &progress));
    let management = summary.stack.as_ref().map(|stack| stack.management());
    let mut status = summary.status;
    status.state = verdict.state;
    status.namespace = Some(store.site.namespace.clone());
    status.observed_generation = resource.meta.generation;
    status.not_acted_on.extend(outdated_crd_note(missing_fields));

    // The notes are in a condition too, because every version of the CRDs keeps conditions.
    let mut message = verdict.message;
    message.extend(status.not_acted_on.iter().map(|note| format!(". Note: {note}")));
    let condition =
        |kind, holds, reason: &str, message| condition(&resource, kind, holds, reason, message, now);
    let reason = verdict.reason.as_str();
    status.conditions = if verdict.state == State::Ready {
        vec![condition("Ready", true, reason, message), condition("Error", false, "Ready", String::new())]
    } else {
        vec![condition("Ready", false, "Error", String::new()), condition("Error", true, reason, message)]
    };
    if let Some((is_moving, reason, message)) = progress {
        status.conditions.push(condition("Progressing", is_moving, reason.as_str(), message));
    }
    if let Some((is_managed, reason, message)) = management {
        status.conditions.push(condition(MANAGED_CONDITION, is_managed, reason.as_str(), message));
    }
    if let Some((are_kept, reason, message)) = resource.fields.condition() {
        status.conditions.push(condition(FIELDS_CONDITION, are_kept, reason.as_str(), message));
    }
    if let Some((kind, reason, message)) = unfinished {
        status.conditions.push(condition(kind, true, reason.as_str(), message));
    }
    let stored = resource.status.iter().flat_map(|status| &status.conditions);
    status.conditions.extend(stored.filter(|it| !OWN_CONDITIONS.contains(&&*it.type_)).cloned());

    let status = as_the_crd_keeps_it(status, missing_fields)?;
    (resource.status != Some(&status)).then(|| Write::SetStatus {
        urgent: !notices.is_empty() || resource.status.is_none_or(|stored| has_news(stored, &status)),
        // Under a CRD without blockers, each would be new at every write.
        notices: if status.blockers.is_empty() && status.rollout.is_none() { Vec::new() } else { notices },
        resource_version: resource.version(),
        resource: resource.id,
        status: Box::new(status),
    })
}

fn condition(
    resource: &StoredResource,
    kind: &str,
    holds: bool,
    reason: &str,
    message: String,
    now: &Time,
) -> Condition {
    let value = if holds { "True" } else { "False" };
    let mut before = resource.status.iter().flat_map(|status| &status.conditions);
    let unchanged = before.find(|old| old.type_ == kind && old.status == value);
    Condition {
        type_: kind.into(),
        status: value.into(),
        reason: reason.into(),
        message,
        observed_generation: resource.meta.generation,
        last_transition_time: unchanged.map_or(now, |old| &old.last_transition_time).clone(),
    }
}

/// Whether the resource gets on without a person, with the reason and a message. `None` if it has no driver.
fn progress(summary: &Summary) -> Option<(bool, Reason, String)> {
    let nodes = summary.status.nodes?;
    let of_rollout = summary.status.rollout.as_ref().and_then(|rollout| rollout.message.clone());
    let message =
        of_rollout.unwrap_or_else(|| format!("{} of {} nodes are updated", nodes.updated, nodes.desired));
    let some_node_moves = PASSING.iter().any(|reason| summary.report.reasons.contains_key(reason));
    let first_blocker = summary.status.blockers.first().filter(|blocker| blocker.component.is_none());
    let first_blocker = first_blocker.and_then(|blocker| Reason::parse(&blocker.reason));

    let (is_moving, reason) = match (summary.phase(), &summary.fault) {
        (Some(RolloutPhase::RolledBack), _) => (nodes.upgrading > 0, Reason::RolledBack),
        (Some(RolloutPhase::Halted), _) => (false, Reason::Halted),
        (Some(RolloutPhase::Soaking), _) => (true, Reason::WaitingForCanary),
        (_, Some(fault)) if nodes.upgrading == 0 => (false, fault.reason),
        _ if nodes.upgrading == 0 && summary.unfinished.is_none() => (false, Reason::Reconciled),
        _ if nodes.upgrading > 0 && some_node_moves => (true, Reason::Upgrading),
        _ => first_blocker.map_or((true, Reason::Upgrading), |reason| (PASSING.contains(&reason), reason)),
    };
    Some((is_moving, reason, message))
}

/// The condition that tells Helm and Flux whether to wait for a resource that is not ready, with its reason and message.
fn unfinished(
    store: &Store,
    resource: &StoredResource,
    summary: &Summary,
    verdict: &Verdict,
    progress: &Option<(bool, Reason, String)>,
) -> (&'static str, Reason, String) {
    let of_driver = progress.as_ref().map(|(_, reason, _)| *reason).filter(|it| *it != Reason::Reconciled);
    // A spec that mends a halt must not be reported as stalled in the moment before it takes effect.
    let cause = stall::cause(summary, verdict, of_driver)
        .filter(|_| stall::was_stalled(resource) || !summary.is_recovering);
    let may_await_driver = verdict.reason == Reason::OperandNotReady && summary.unfinished.is_none();
    let inherited = || may_await_driver.then(|| stall::of_awaited_driver(store)).flatten();
    match cause.map(|reason| (reason, verdict.message.clone())).or_else(inherited) {
        Some((reason, message)) => (STALLED, reason, message),
        None => (RECONCILING, of_driver.unwrap_or(verdict.reason), verdict.message.clone()),
    }
}

/// Whether more than counts and details have changed.
fn has_news(stored: &Status, new: &Status) -> bool {
    let generation = |status: &Status| status.conditions.first().map(|ready| ready.observed_generation);
    let is_stalled = |status: &Status| status.conditions.iter().any(|it| it.type_ == STALLED);
    stored.state != new.state
        || is_stalled(stored) != is_stalled(new)
        || stored.rollout != new.rollout
        || generation(stored) != generation(new)
}

fn outdated_crd_note(missing_fields: &[String]) -> Option<String> {
    (!missing_fields.is_empty()).then(|| {
        format!(
            "the installed CRD lacks these fields, until `gpu-driver-operator apply-crds` is run: {}",
            missing_fields.join(", ")
        )
    })
}

/// Drops the fields that the API server would, or the stored status would never equal the wanted one.
fn as_the_crd_keeps_it(status: Status, missing_fields: &[String]) -> Option<Status> {
    let mut dropped = missing_fields.iter().filter_map(|path| path.strip_prefix("status.")).peekable();
    if dropped.peek().is_none() {
        return Some(status);
    }
    let mut json = serde_json::to_value(status).ok()?;
    for path in dropped {
        remove_field(&mut json, &path.split('.').collect::<Vec<_>>());
    }
    serde::Deserialize::deserialize(&json).ok()
}
