//! The status and finalizer of each resource that a decision may have changed.

use std::collections::BTreeSet;

use gpu_driver_api::{State, keys};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::components::StackSummary;
use super::resource::StoredResource;
use super::summary::Summary;
use super::{blockers, conditions, overview, verdict};
use crate::components::StackOutcome;
use crate::decision::{Decision, Target, Write};
use crate::drivers::{DriverIndex, Drivers, Facts, anchors};
use crate::report::Overview;

/// What is kept of status between decisions.
#[derive(Clone, Debug, Default)]
pub(crate) struct Statuses {
    overview: Overview,
    /// The NVIDIADrivers for which the last decision had a write.
    unwritten: BTreeSet<DriverIndex>,
}

impl Statuses {
    /// Adds the writes for status and finalizers to `decision`, and fills in its overview.
    pub(crate) fn write(
        &mut self,
        facts: Facts,
        drivers: &Drivers,
        stacks: &StackOutcome,
        decision: &mut Decision,
    ) {
        let mut due = std::mem::take(&mut self.unwritten);
        due.extend(&drivers.changed);
        let signs = |overview: &Overview| (overview.gpu_nodes == 0, overview.has_discovery_labels);
        let before = signs(&self.overview);
        overview::update(&mut self.overview, facts, stacks);
        if signs(&self.overview) != before {
            due.extend(facts.catalog.drivers.keys());
        }

        for driver in due {
            let name = facts.catalog.drivers[driver].owner_label();
            let Some(resource) = name.and_then(|it| StoredResource::nvidia_driver(it, facts.store)) else {
                continue;
            };
            let writes = self.writes(facts, drivers, stacks, resource);
            self.unwritten.extend((!writes.is_empty()).then_some(driver));
            decision.writes.extend(writes);
        }
        for resource in StoredResource::of_cluster(facts.store) {
            decision.writes.extend(self.writes(facts, drivers, stacks, resource));
        }
        decision.overview = self.overview.clone();
    }

    fn writes(
        &mut self,
        facts: Facts,
        drivers: &Drivers,
        stacks: &StackOutcome,
        resource: StoredResource,
    ) -> Vec<Write> {
        // Status keeps whole seconds, and must compare equal once it has been stored.
        let now = Time(Timestamp::from_second(facts.now.as_second()).unwrap_or(facts.now));
        let its_own: Vec<_> =
            facts.catalog.drivers.keys().filter(|it| facts.catalog.drivers[*it].id == resource.id).collect();
        let mut summary = Summary::new(facts, drivers, &its_own);
        summary.set_history(facts, drivers, resource.status, &now);
        summary.set_blockers(blockers::of_drivers(drivers, &its_own, resource.status, &now));
        if let Some(stack) = StackSummary::new(facts, stacks, &resource.id) {
            summary.set_stack(stack, resource.status, &now);
        }
        let refused_finalizer = facts.feedback.refusal(&Target::Finalizers(resource.id.clone()));
        let finalizer_is_refused = refused_finalizer.is_some();
        let uid = resource.meta.uid.as_deref().unwrap_or_default();
        let loss = resource.fields.clone().loss().map(|loss| loss.hold());
        summary.fault = loss.or(summary.fault).or(refused_finalizer).or_else(|| anchors::refusal(facts, uid));
        summary.needs_finalizer |= resource.is_deleting() && anchors::delays_deletion(facts.store, uid);

        summary.report.need_attention = summary.need_attention();
        let waits_for_person =
            summary.report.reasons.keys().any(|it| summary.report.need_attention.contains_key(it));
        summary
            .status
            .estimated_seconds_left
            .take_if(|_| waits_for_person || summary.report.tally.failed > 0);

        let verdict = verdict::judge(facts, drivers, &resource, &summary);
        self.overview.drivers.remove(&resource.id);
        if summary.runs_driver {
            summary.report.ready =
                (verdict.state != State::Disabled).then_some(verdict.state == State::Ready);
            self.overview.drivers.insert(resource.id.clone(), summary.report.clone());
        }

        let finalizer_write = finalizer_write(&resource, summary.needs_finalizer);
        // The two writes would conflict, so status waits, unless it must report that the other is refused.
        let status_is_due =
            finalizer_is_refused || (finalizer_write.is_none() && is_worth_writing(&resource, &summary));
        let status_write =
            status_is_due.then(|| conditions::status_write(facts, resource, summary, verdict, &now));
        finalizer_write.into_iter().chain(status_write.flatten()).collect()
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
