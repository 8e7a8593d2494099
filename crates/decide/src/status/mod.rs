//! From what a decision found to each resource's status and finalizer, the metrics, and `explain`.

mod blockers;
mod components;
mod conditions;
mod explain;
mod history;
mod overview;
mod resource;
mod stall;
mod summary;
mod verdict;

use gpu_driver_api::{State, keys};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use self::components::StackSummary;
pub(crate) use self::explain::explain;
use self::resource::StoredResource;
use self::summary::Summary;
use crate::components::StackOutcome;
use crate::decision::{Decision, Target, Write};
use crate::drivers::{Facts, Outcome, anchors};

/// Adds the writes for status and finalizers to `decision`, and fills in its overview.
pub(crate) fn write(facts: Facts, outcome: &Outcome, stacks: &StackOutcome, decision: &mut Decision) {
    // Status keeps whole seconds, and must compare equal once it has been stored.
    let now = Time(Timestamp::from_second(facts.now.as_second()).unwrap_or(facts.now));
    decision.overview = overview::of_cluster(facts, &outcome.counts, stacks);
    let mut waiting = blockers::most_pressing(facts.catalog, outcome);

    for resource in StoredResource::all(facts.store) {
        let all = facts.catalog.drivers.iter_enumerated();
        let drivers: Vec<_> =
            all.filter(|(_, driver)| driver.id == resource.id).map(|(index, _)| index).collect();
        let mut summary = Summary::new(facts, outcome, &drivers);
        summary.set_history(facts, outcome, resource.status, &now);
        let its_nodes = drivers.iter().flat_map(|driver| std::mem::take(&mut waiting[*driver])).collect();
        summary.set_blockers(blockers::for_status(its_nodes, resource.status, &now));
        if let Some(stack) = StackSummary::new(facts, &outcome.counts, stacks, &resource.id) {
            summary.set_stack(stack, resource.status, &now);
        }
        let refused_finalizer = facts.feedback.refusal(&Target::Finalizers(resource.id.clone()));
        let finalizer_is_refused = refused_finalizer.is_some();
        let uid = resource.meta.uid.as_deref().unwrap_or_default();
        let loss = resource.fields.clone().loss().map(|loss| loss.hold());
        summary.fault = loss.or(summary.fault).or(refused_finalizer).or_else(|| anchors::refusal(facts, uid));
        summary.needs_finalizer |= resource.is_deleting() && anchors::delays_deletion(facts.store, uid);

        let verdict = verdict::judge(facts, outcome, &resource, &summary);
        if summary.runs_driver {
            summary.report.ready =
                (verdict.state != State::Disabled).then_some(verdict.state == State::Ready);
            decision.overview.drivers.insert(resource.id.clone(), summary.report.clone());
        }

        let finalizer_write = finalizer_write(&resource, summary.needs_finalizer);
        // The two writes would conflict, so status waits, unless it must report that the other is refused.
        let status_is_due =
            finalizer_is_refused || (finalizer_write.is_none() && is_worth_writing(&resource, &summary));
        decision.writes.extend(finalizer_write);
        if status_is_due {
            decision.writes.extend(conditions::status_write(facts.store, resource, summary, verdict, &now));
        }
    }
}

/// Adds or removes our finalizer. The API server lets none be added once a deletion has begun, so that of
/// NVIDIA's operator then serves in its place. Otherwise ours replaces it.
fn finalizer_write(resource: &StoredResource, is_needed: bool) -> Option<Write> {
    let present = resource.meta.finalizers.as_deref().unwrap_or_default();
    if is_needed && resource.is_deleting() {
        return None;
    }
    let stays = |name: &&String| match name.as_str() {
        keys::FINALIZER => is_needed,
        keys::REFERENCE_FINALIZER => !is_needed && !resource.is_deleting(),
        _ => true,
    };
    let mut finalizers: Vec<_> = present.iter().filter(stays).cloned().collect();
    if is_needed && !finalizers.iter().any(|name| name == keys::FINALIZER) {
        finalizers.push(keys::FINALIZER.into());
    }
    (finalizers != present).then(|| Write::SetFinalizers {
        resource: resource.id.clone(),
        resource_version: resource.version(),
        finalizers,
    })
}

/// Not for a resource that is about to vanish, and not for the moment of `notReady` in which the DaemonSet
/// controller has yet to acknowledge a change that touches no pod.
fn is_worth_writing(resource: &StoredResource, summary: &Summary) -> bool {
    let is_vanishing = resource.is_deleting() && !summary.needs_finalizer;
    let was_ready = resource.status.is_some_and(|status| status.state == State::Ready);
    !(is_vanishing || (was_ready && summary.only_awaits_acknowledgement))
}
