//! The status and the finalizer of each resource.

mod summary;

use std::collections::BTreeMap;

use gpu_driver_api::{Reason, RolloutPhase, State, Status, keys};
use gpu_driver_placement::Gate;
use gpu_driver_upgrade::Hold;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta, Time};

use self::summary::Summary;
use crate::census::Counts;
use crate::fleets::Outcome;
use crate::pass::Pass;
use crate::resource::remove;
use crate::{Decision, ResourceId, ResourceKind, Schema, Write, notes};

/// The state of a resource, and why.
struct Verdict {
    state: State,
    reason: Reason,
    message: String,
}

impl Verdict {
    fn ready(reason: Reason, message: impl Into<String>) -> Self {
        Self { state: State::Ready, reason, message: message.into() }
    }

    fn not_ready(reason: Reason, message: impl Into<String>) -> Self {
        Self { state: State::NotReady, reason, message: message.into() }
    }
}

/// One resource as it is stored.
struct Stored<'a> {
    id: ResourceId,
    meta: &'a ObjectMeta,
    status: Option<&'a Status>,
    note: Option<String>,
}

impl<'a> Pass<'a> {
    fn resources(&self) -> impl Iterator<Item = Stored<'a>> {
        let stored = |kind, name: &String, meta, status: &'a Option<Status>, note| Stored {
            id: ResourceId { kind, name: name.clone() },
            meta,
            status: status.as_ref(),
            note,
        };
        let drivers = self
            .objects
            .drivers
            .iter()
            .map(move |(name, it)| stored(ResourceKind::NvidiaDriver, name, it.meta(), &it.status, None));
        let policies = self.objects.policies.iter().map(move |(name, it)| {
            stored(ResourceKind::ClusterPolicy, name, it.meta(), &it.status, notes::of_policy(&it.object))
        });
        let clusters = self.objects.gpu_clusters.iter().map(move |(name, it)| {
            stored(ResourceKind::GpuCluster, name, it.meta(), &it.status, notes::of_gpu_cluster(&it.object))
        });
        drivers.chain(policies).chain(clusters)
    }

    pub(crate) fn write_status(
        &self,
        counts: &Counts,
        outcomes: &[Outcome],
        faults: &BTreeMap<usize, Hold>,
        now: Timestamp,
        decision: &mut Decision,
    ) {
        // Status keeps whole seconds, and must compare equal once it has been stored.
        let now = Time(Timestamp::from_second(now.as_second()).unwrap_or(now));
        self.survey(counts, decision);
        let mut blockers = summary::blockers(self.setup, outcomes);
        for stored in self.resources() {
            let units: Vec<_> =
                (0..self.setup.units.len()).filter(|unit| self.setup.units[*unit].id == stored.id).collect();
            let mut summary = Summary::new(self.setup, &units, counts, outcomes, faults, self.objects);
            summary.set_blockers(
                units.iter().flat_map(|unit| std::mem::take(&mut blockers[*unit])).collect(),
                stored.status,
                &now,
            );
            let refusal = self.refusal(crate::Target::Finalizers(stored.id.clone()));
            summary.fault = summary.fault.or(refusal.clone());
            let verdict = self.verdict(&stored, &summary, counts, outcomes);
            if summary.runs_driver {
                summary.report.ready =
                    (verdict.state != State::Disabled).then_some(verdict.state == State::Ready);
                decision.overview.drivers.insert(stored.id.clone(), summary.report.clone());
            }

            let finalizers = stored.meta.finalizers.as_deref().unwrap_or_default();
            let (has_finalizer, deleting) = (
                finalizers.iter().any(|name| name == keys::FINALIZER),
                stored.meta.deletion_timestamp.is_some(),
            );
            let (resource, resource_version) =
                (stored.id.clone(), stored.meta.resource_version.clone().unwrap_or_default());
            if has_finalizer != summary.has_work && (has_finalizer || !deleting) {
                let others = finalizers.iter().filter(|name| *name != keys::FINALIZER).cloned();
                let finalizers = others.chain(summary.has_work.then(|| keys::FINALIZER.into())).collect();
                decision.writes.push(Write::SetFinalizers { resource, resource_version, finalizers });
                // The two writes would conflict, so status waits, unless it has that failure to tell of.
                if refusal.is_none() {
                    continue;
                }
            }
            // A change that touches no pod is not worth a moment of `notReady`.
            let passing =
                summary.only_unobserved && stored.status.is_some_and(|status| status.state == State::Ready);
            if refusal.is_some() || (!passing && (summary.has_work || !deleting)) {
                decision.writes.extend(self.status_write(stored, summary, verdict, &now));
            }
        }
    }

    fn survey(&self, counts: &Counts, decision: &mut Decision) {
        let (overview, site) = (&mut decision.overview, &self.objects.site);
        overview.gpu_nodes = counts.gpu_nodes;
        overview.has_discovery_labels = counts.discovered;
        overview.configured = self.setup.gate != Gate::Unconfigured;
        overview.has_image_stream = self.objects.image_stream.is_some();
        let Some(openshift) = &site.openshift else { return };
        for (unit, sets) in self.setup.units.iter().zip(&self.setup.sets_of) {
            let Some(driver) = unit.driver.as_ref().filter(|driver| driver.recipe.wants_toolkit(site)) else {
                continue;
            };
            overview.toolkit = Some(driver.recipe.uses_toolkit(site));
            for build in sets
                .iter()
                .map(|set| &self.setup.sets[*set].record.pool.rhcos)
                .filter(|_| driver.recipe.uses_toolkit(site))
            {
                overview.rhcos_label_missing |= build.is_none();
                overview.rhcos_image_missing |=
                    build.as_ref().is_some_and(|build| !openshift.toolkit_images.contains_key(build));
            }
        }
    }

    fn verdict(&self, stored: &Stored, summary: &Summary, counts: &Counts, outcomes: &[Outcome]) -> Verdict {
        let is_policy = stored.id.kind == ResourceKind::ClusterPolicy;
        let in_force = self.setup.policy.as_ref().and_then(|policy| policy.metadata.name.as_deref());
        let deleting = stored.meta.deletion_timestamp.is_some();
        if is_policy && !deleting && in_force != Some(&stored.id.name) {
            let message = format!(
                "ClusterPolicy {} is older and in force; delete one of the two",
                in_force.unwrap_or_default()
            );
            return Verdict { state: State::Ignored, reason: Reason::ReconcileFailed, message };
        }
        if let Some(fault) = &summary.fault {
            let disabled = fault.reason == Reason::NoConfiguration && self.setup.gate == Gate::Disabled;
            let context = if deleting { "its deletion waits for this: " } else { "" };
            let verdict = Verdict::not_ready(fault.reason, format!("{context}{}", fault.detail));
            return if disabled {
                Verdict { state: State::Disabled, reason: Reason::Reconciled, ..verdict }
            } else {
                verdict
            };
        }
        if let Some((node, rivals)) = summary.contested {
            let message = format!(
                "multiple NVIDIADrivers match the same node {node}: [{}]; change a selector",
                self.names(rivals)
            );
            return Verdict::not_ready(Reason::ConflictingNodeSelector, message);
        }
        if let Some(rollout) =
            summary.status.rollout.as_ref().filter(|rollout| rollout.phase == Some(RolloutPhase::RolledBack))
        {
            let image =
                rollout.last_ready.as_ref().and_then(|last| last.image.as_deref()).unwrap_or_default();
            return Verdict::not_ready(
                Reason::RolledBack,
                format!("rolled back to {image}, because {}", rollout.message.as_deref().unwrap_or_default()),
            );
        }
        let delegated = || {
            let mut drivers = self.setup.units.iter().zip(outcomes).filter(|(unit, _)| {
                !unit.kind.is_policy() && unit.policy.mode() == gpu_driver_upgrade::Mode::Automatic
            });
            drivers.any(|(_, outcome)| {
                let unskipped = outcome.waits.iter().filter(|wait| wait.reason == Reason::Skipped).count()
                    < outcome.tally.waiting;
                unskipped || outcome.tally.upgrading + outcome.tally.failed > 0
            })
        };
        let delegates = is_policy && self.setup.policy.as_ref().is_some_and(gpu_driver_placement::delegates);
        match &summary.unfinished {
            Some(detail) if deleting => Verdict::not_ready(
                Reason::DriverNotReady,
                format!("being deleted once its nodes have left it: {detail}"),
            ),
            Some(detail) if is_policy => Verdict::not_ready(
                Reason::OperandNotReady,
                format!("ClusterPolicy is not ready; states not ready: [{}]; {detail}", summary.state_name),
            ),
            Some(detail) => Verdict::not_ready(
                Reason::DriverNotReady,
                format!("Waiting for driver pod to be ready: {detail}"),
            ),
            None if delegates && delegated() => Verdict::not_ready(
                Reason::OperandNotReady,
                "ClusterPolicy is not ready; NVIDIADriver upgrade has not completed",
            ),
            None if counts.gpu_nodes == 0 && !counts.discovered => {
                Verdict::ready(Reason::NfdLabelsMissing, "No NFD labels found")
            }
            None if counts.gpu_nodes == 0 => Verdict::ready(
                Reason::NoGpuNodes,
                "No GPU node found, watching for new nodes to join the cluster.",
            ),
            None if is_policy => Verdict::ready(
                Reason::Reconciled,
                "ClusterPolicy is ready as all resources have been successfully reconciled",
            ),
            None if summary.runs_driver && summary.status.nodes.is_some_and(|nodes| nodes.desired == 0) => {
                Verdict::ready(Reason::NoGpuNodes, "No GPU node is due this driver")
            }
            None => Verdict::ready(Reason::Reconciled, "All resources have been successfully reconciled"),
        }
    }

    fn status_write(&self, stored: Stored, summary: Summary, verdict: Verdict, now: &Time) -> Option<Write> {
        let lacks = Schema::of(&self.objects.schemas, stored.id.kind);
        let progress = summary.progress();
        let mut status = summary.status;
        status.state = verdict.state;
        status.namespace = Some(self.objects.site.namespace.clone());
        status.observed_generation = stored.meta.generation;
        status.not_acted_on.extend(stored.note.into_iter().chain(notes::of_schema(lacks)));

        // Also in a condition, which every version of the CRDs keeps.
        let message = [verdict.message]
            .into_iter()
            .chain(status.not_acted_on.iter().map(|note| format!("Note: {note}")))
            .collect::<Vec<_>>()
            .join(". ");
        let outcome = (verdict.reason.as_str(), message);
        let mut conditions = match verdict.state {
            State::Ready => vec![("Ready", true, outcome), ("Error", false, ("Ready", String::new()))],
            _ => vec![("Ready", false, ("Error", String::new())), ("Error", true, outcome)],
        };
        conditions.extend(
            progress.map(|(moving, reason, message)| ("Progressing", moving, (reason.as_str(), message))),
        );
        let before = stored.status.map_or(&[][..], |status| &status.conditions);
        let condition = |(kind, holds, (reason, message)): (&str, bool, (&str, String))| {
            let value = if holds { "True" } else { "False" };
            let unchanged = before.iter().find(|old| old.type_ == kind && old.status == value);
            Condition {
                type_: kind.into(),
                status: value.into(),
                reason: reason.into(),
                message,
                observed_generation: stored.meta.generation,
                last_transition_time: unchanged.map_or(now, |old| &old.last_transition_time).clone(),
            }
        };
        status.conditions = conditions.into_iter().map(condition).collect();
        let status = without(status, lacks)?;
        let headline = |status: &Status| {
            (
                status.state,
                status.rollout.clone(),
                status.conditions.first().map(|ready| ready.observed_generation),
            )
        };
        let urgent = stored.status.map(headline) != Some(headline(&status));
        let resource_version = stored.meta.resource_version.clone().unwrap_or_default();
        (Some(&status) != stored.status).then(|| Write::SetStatus {
            resource: stored.id,
            resource_version,
            status: Box::new(status),
            urgent,
        })
    }
}

/// What a CRD that lacks these fields would keep of a status.
fn without(status: Status, lacks: &[String]) -> Option<Status> {
    let mut pruned = lacks.iter().filter_map(|path| path.strip_prefix("status.")).peekable();
    if pruned.peek().is_none() {
        return Some(status);
    }
    let mut json = serde_json::to_value(status).ok()?;
    for path in pruned {
        remove(&mut json, &path.split('.').collect::<Vec<_>>());
    }
    serde::Deserialize::deserialize(&json).ok()
}
