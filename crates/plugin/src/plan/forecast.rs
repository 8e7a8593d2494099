//! Playing the operator's decisions forward on a made-up clock, and noting what they do to each node.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::{Reason, RolloutPhase, UpgradeState, keys};
use gpu_driver_decide::{Decision, Feedback, Input, NodeReport, ResourceId, ResourceKind, Update, Write};
use gpu_driver_model::{Phase, Selector};
use gpu_driver_upgrade::Need;
use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use super::components;
use super::jobs::JobsOfPods;
use super::world::World;
use super::{Effect, Ending, NodePlan, Plan, PlanOptions, Wave};
use crate::output::count;
use crate::snapshot::version_after;
use crate::{Error, Snapshot, Wait};

/// Maintenance windows would wake the forecast for ever. It ends after this many wake-ups in which no node
/// moved.
const MOST_IDLE_WAKE_UPS: usize = 400;
/// Far more decisions than one node's upgrade takes.
const DECISIONS_PER_NODE: usize = 50;
const SPARE_DECISIONS: usize = 10_000;
/// The waits that hold back a whole wave: the nodes that are upgraded together.
const GATES: [Reason; 4] =
    [Reason::Paused, Reason::OutsideWindow, Reason::WaitingForCanary, Reason::AwaitingPromotion];

const SITE_GUESSED: &str = "the operator's Deployment could not be read, so components may wrongly seem to be \
    updated, and new ones to lack an image";

/// What has been done to one node.
#[derive(Default)]
struct Trace {
    wave: Option<usize>,
    emptied: bool,
    /// It only gets new contents of a ConfigMap or Secret, for which it is idle already and nothing is evicted.
    is_refreshed: bool,
    pre_pulled: bool,
    tests: Vec<String>,
    evicted: Vec<String>,
    awaited: Vec<String>,
}

struct Forecast {
    world: World,
    now: Timestamp,
    decisions_left: usize,
    idle_wake_ups: usize,
    traces: BTreeMap<String, Trace>,
    waves: Vec<Wave>,
    /// Whether a node that starts now joins the last wave.
    wave_is_open: bool,
    /// What each driver has waited for since its last node started.
    waited: BTreeMap<ResourceId, BTreeSet<Reason>>,
}

impl Snapshot {
    /// What would follow if `objects` were stored as they are. Those of other kinds are ignored.
    pub fn forecast(self, objects: &[Value], now: Timestamp, options: PlanOptions) -> Result<Plan, Error> {
        self.play(objects, now, options).map(|(plan, _)| plan)
    }

    /// The forecast, and the cluster at its end.
    pub(crate) fn play(
        mut self,
        objects: &[Value],
        now: Timestamp,
        options: PlanOptions,
    ) -> Result<(Plan, Self), Error> {
        let now = Timestamp::from_second(now.as_second()).unwrap_or(now);
        let before = self.cluster.explain(now);
        let mut notes = self.notes.clone();
        let named = objects.iter().map(|object| self.store(object, now)).collect::<Result<Vec<_>, _>>()?;
        let unseen = self.drivers().filter(|driver| self.hides("secrets") && !driver.secrets.is_empty());
        let unseen: Vec<_> = unseen.map(|driver| driver.id).collect();
        for id in &unseen {
            let problem = format!("{id} reads a Secret and you may not list Secrets in {}", self.namespace);
            if named.contains(&Some(id.clone())) {
                return Err(Error::NotApplicable(format!("{problem}, so a change to it cannot be planned")));
            }
            notes.push(format!("{problem}, so its nodes are left out"));
        }
        let is_seen = |report: &NodeReport| report.owner.as_ref().is_none_or(|owner| !unseen.contains(owner));
        match before.iter().filter(|report| report.wait.is_some() && is_seen(report)).count() {
            0 => {}
            unfinished => {
                notes.push(format!("the plan includes {} already unfinished", count(unfinished, "node")))
            }
        }

        let (at_first, site_guessed) = (self.clone(), self.site_guessed);
        let jobs = JobsOfPods::new(&mut self, now);
        let mut forecast = Forecast::new(self, &before, now);
        let installed = digests(&forecast.world.snapshot);
        forecast.run(&options)?;
        // A node that is in flight or has failed may have been emptied for its new modules already.
        for (node, digest) in digests(&forecast.world.snapshot) {
            forecast.trace(&node).emptied |= installed.get(&node).is_some_and(|old| *old != digest);
        }
        let after = forecast.world.snapshot.cluster.explain(forecast.now);
        let drivers = forecast.world.snapshot.drivers();
        let drivers: Vec<_> =
            drivers.filter(|driver| driver.runs_driver && !unseen.contains(&driver.id)).collect();
        let canaries: BTreeSet<_> =
            drivers.iter().filter_map(|driver| driver.rollout()?.canaries.as_ref()).flatten().collect();
        let has_driver = |report: &NodeReport| report.owner.is_some() || report.driver_pod.is_some();
        let nodes = before
            .into_iter()
            .zip(after)
            .filter(|(before, after)| (has_driver(before) || has_driver(after)) && is_seen(after))
            .map(|(before, after)| {
                let trace = forecast.traces.remove(&after.name).unwrap_or_default();
                node_plan(canaries.contains(&after.name), before, after, trace)
            });
        let ending = |driver: &crate::drivers::Driver| Ending {
            name: driver.id.to_string(),
            state: driver.status.as_ref().map(|status| status.state).unwrap_or_default(),
            problem: Wait::of_driver(driver),
        };
        let (nodes, drivers): (Vec<_>, _) = (nodes.collect(), drivers.iter().map(ending).collect());
        let components = components::compare(&at_first, &forecast.world.snapshot);
        if site_guessed && !components.is_empty() {
            notes.push(SITE_GUESSED.into());
        }
        let jobs = jobs.interrupted_by(&nodes);
        let plan =
            Plan { applied: Vec::new(), waves: forecast.waves, nodes, jobs, drivers, components, notes };
        Ok((plan, forecast.world.snapshot))
    }

    /// Stores an object, and names it if it is a driver's resource.
    fn store(&mut self, object: &Value, now: Timestamp) -> Result<Option<ResourceId>, Error> {
        let (kind, name) = (object["kind"].as_str().unwrap_or_default(), object["metadata"]["name"].as_str());
        let Some(name) = name else { return Ok(None) };
        let resource = ResourceKind::ALL.iter().find(|known| {
            let api = known.api();
            api.kind == kind && object["apiVersion"] == api.api_version
        });
        let id = resource.map(|kind| ResourceId { kind: *kind, name: name.into() });
        let (known, status) = id.as_ref().and_then(|id| self.resource(id)).unwrap_or_default();
        let mut object = object.clone();
        // Only the spec comes from the manifest. Status and identity come from the snapshot, so that they
        // agree with its nodes.
        object["status"] = json!(status);
        let meta = &mut object["metadata"];
        if id.is_some() {
            meta["uid"] = json!(
                known
                    .uid
                    .or(meta["uid"].as_str().map(Into::into))
                    .unwrap_or(format!("planned-{kind}-{name}"))
            );
            meta["resourceVersion"] = json!(version_after(&known.resource_version.unwrap_or_default()));
            meta["generation"] = json!(known.generation.unwrap_or(0).saturating_add(1));
            meta["creationTimestamp"] = json!(known.creation_timestamp.map_or(now, |time| time.0));
        }
        let input = match (resource, kind) {
            (Some(ResourceKind::NvidiaDriver), _) => {
                from_value(object).map(Update::Applied).map(Input::Drivers)
            }
            (Some(ResourceKind::ClusterPolicy), _) => {
                from_value(object).map(Update::Applied).map(Input::Policies)
            }
            (Some(_), _) => from_value(object).map(Update::Applied).map(Input::GpuClusters),
            (None, "ConfigMap") => from_value(object).map(Update::Applied).map(Input::ConfigMaps),
            (None, "Secret") => from_value(object).map(Update::Applied).map(Input::Secrets),
            _ => return Ok(None),
        };
        self.apply(input.map_err(|error| Error::Manifest {
            name: format!("{kind}/{name}"),
            problem: error.to_string(),
        })?);
        Ok(id)
    }
}

/// What the driver pod of each node installs.
fn digests(snapshot: &Snapshot) -> BTreeMap<String, String> {
    let pods = snapshot.pods.iter().filter(|pod| pod.is_driver());
    pods.filter_map(|pod| Some((pod.node.clone(), pod.driver.as_ref()?.digest.clone()))).collect()
}

fn empties(state: UpgradeState) -> bool {
    use UpgradeState::*;
    matches!(state, CordonRequired | WaitForJobsRequired | PodDeletionRequired | DrainRequired)
}

impl Forecast {
    fn new(snapshot: Snapshot, before: &[NodeReport], now: Timestamp) -> Self {
        let mut forecast = Self {
            world: World::new(snapshot),
            now,
            decisions_left: SPARE_DECISIONS + DECISIONS_PER_NODE * before.len(),
            idle_wake_ups: 0,
            traces: BTreeMap::new(),
            waves: Vec::new(),
            wave_is_open: false,
            waited: BTreeMap::new(),
        };
        for report in before {
            if let Some(state) =
                report.state.filter(|state| state.in_progress() && *state != UpgradeState::Failed)
            {
                forecast.join_wave(&report.name, None);
                forecast.trace(&report.name).emptied = empties(state);
            }
        }
        forecast
    }

    fn run(&mut self, options: &PlanOptions) -> Result<(), Error> {
        loop {
            let decision = self.settle(true)?;
            self.note_waits(&decision, &GATES);
            if self.world.run_kubelets() {
                // The nodes finish before the clock moves, so that a short timeout does not fail them.
                self.settle(false)?;
                self.wave_is_open = false;
                self.now = self.now.saturating_add(options.wave_time).unwrap_or(self.now);
                continue;
            }
            let waits = |reason| {
                decision.overview.drivers.values().any(|driver| driver.reasons.contains_key(&reason))
            };
            if self.promote() || (waits(Reason::WaitingForJobs) && self.finish_jobs()) {
                continue;
            }
            self.idle_wake_ups += 1;
            // Go on for longer while the window is closed. Ending inside a window shows what else holds the
            // nodes up.
            let most = if waits(Reason::OutsideWindow) { 2 * MOST_IDLE_WAKE_UPS } else { MOST_IDLE_WAKE_UPS };
            let unfinished = decision.overview.drivers.values().any(|driver| !driver.reasons.is_empty());
            match decision.wake_at {
                Some(later) if unfinished && self.idle_wake_ups < most => self.now = self.now.max(later),
                _ => return Ok(()),
            }
            self.note_waits(&decision, &[Reason::WaitingForIdle]);
            self.wave_is_open = false;
        }
    }

    /// Decides and writes until there is nothing to write. Unless `start_nodes`, no new node starts its
    /// upgrade.
    fn settle(&mut self, start_nodes: bool) -> Result<Decision, Error> {
        loop {
            self.decisions_left = self.decisions_left.checked_sub(1).ok_or_else(|| {
                Error::NotApplicable(
                    "the forecast does not come to an end; please report this as a bug".into(),
                )
            })?;
            let mut decision = self.world.snapshot.cluster.decide(self.now, &Feedback::default());
            let mut changed = false;
            decision.writes.retain(|write| !self.world.refuses(write));
            if start_nodes
                && decision.writes.iter().any(|it| matches!(it, Write::PatchNode { takes_slot: true, .. }))
            {
                self.note_refreshes();
            }
            for write in decision.writes.drain(..) {
                if start_nodes
                    || !matches!(write, Write::PatchNode { takes_slot: true, .. } | Write::SetStatus { .. })
                {
                    self.note(&write);
                    changed |= self.world.write(write);
                }
            }
            if !(self.world.run_daemon_sets() || changed) {
                return Ok(decision);
            }
        }
    }

    fn trace(&mut self, node: &str) -> &mut Trace {
        self.traces.entry(node.into()).or_default()
    }

    fn note_refreshes(&mut self) {
        for report in self.world.snapshot.cluster.explain(self.now) {
            if report.need != Need::None {
                self.trace(&report.name).is_refreshed = report.need == Need::Refresh;
            }
        }
    }

    fn note(&mut self, write: &Write) {
        match write {
            Write::PatchNode { name, patch, takes_slot, transition, .. } => {
                self.idle_wake_ups = 0;
                if *takes_slot {
                    self.join_wave(name, transition.as_ref().map(|(driver, _)| driver));
                }
                let state = patch.new_label(keys::UPGRADE_STATE).and_then(UpgradeState::parse);
                self.trace(name).emptied |= state.is_some_and(empties);
            }
            Write::Evict(pod) => {
                let trace = self.trace(&pod.node);
                trace.emptied = true;
                trace.evicted.push(format!("{}/{}", pod.namespace, pod.name));
            }
            Write::CreatePod(node, pod) => {
                let label = |key| pod.metadata.labels.as_ref().and_then(|labels| labels.get(key));
                let trace = self.trace(node);
                trace.pre_pulled |= label(keys::PRE_PULL).is_some();
                trace.tests.extend(label(keys::TEST).cloned());
            }
            _ => {}
        }
    }

    fn join_wave(&mut self, node: &str, driver: Option<&ResourceId>) {
        if self.trace(node).wave.is_some() {
            return;
        }
        if !std::mem::replace(&mut self.wave_is_open, true) {
            self.waves.push(Wave { starts: self.now, after: BTreeSet::new(), nodes: Vec::new() });
        }
        self.trace(node).wave = Some(self.waves.len());
        if let Some(wave) = self.waves.last_mut() {
            wave.nodes.insert(wave.nodes.partition_point(|other| other.as_str() < node), node.into());
            wave.after.extend(driver.and_then(|driver| self.waited.remove(driver)).unwrap_or_default());
        }
    }

    fn note_waits(&mut self, decision: &Decision, reasons: &[Reason]) {
        for (id, driver) in &decision.overview.drivers {
            // Count a wait only while no node is upgrading: nodes report that they wait for the canaries even
            // when the next wave is just more canaries.
            let counts =
                |reason: &&Reason| driver.reasons.contains_key(reason) && driver.tally.upgrading == 0;
            self.waited.entry(id.clone()).or_default().extend(reasons.iter().filter(counts));
        }
    }

    /// Promotes every rollout that waits for a promotion. Returns whether there was one.
    fn promote(&mut self) -> bool {
        let waiting = self.world.snapshot.drivers().filter_map(|driver| {
            let rollout =
                driver.rollout().filter(|rollout| rollout.phase == Some(RolloutPhase::AwaitingPromotion))?;
            let given = driver.meta.annotations.as_ref().and_then(|all| all.get(keys::PROMOTE));
            Some((driver.id.clone(), rollout.id.clone().filter(|id| Some(id) != given)?))
        });
        let waiting: Vec<_> = waiting.collect();
        for (driver, rollout) in &waiting {
            self.world.snapshot.edit(driver, |meta, _| {
                meta.annotations.get_or_insert_default().insert(keys::PROMOTE.into(), rollout.clone());
            });
        }
        !waiting.is_empty()
    }

    /// Ends the jobs that nodes would wait for without a deadline. Returns whether there were any.
    fn finish_jobs(&mut self) -> bool {
        let mut jobs = Vec::new();
        for report in self.world.snapshot.cluster.explain(self.now) {
            let snapshot = &self.world.snapshot;
            let selector = || {
                report.wait.as_ref().filter(|(reason, _)| *reason == Reason::WaitingForJobs)?;
                let wait = snapshot.driver(report.upgraded_by.as_ref()?)?.policy.wait_for_completion?;
                wait.pod_selector.filter(|_| wait.timeout_seconds.unwrap_or(0) == 0)?.parse::<Selector>().ok()
            };
            if let Some(selector) = selector() {
                let running = snapshot.pods_on(&report.name).filter(|pod| pod.phase != Phase::Finished);
                jobs.extend(
                    running.filter(|pod| pod.driver.is_none() && selector.matches(&pod.labels)).cloned(),
                );
            }
        }
        let any = !jobs.is_empty();
        for job in jobs {
            self.trace(&job.node).awaited.push(job.path());
            self.world.remove(job);
        }
        any
    }
}

fn node_plan(canary: bool, before: NodeReport, after: NodeReport, trace: Trace) -> NodePlan {
    let blocked_by = after.wait.map(|(reason, detail)| Wait::new(reason, &detail));
    let effect = match (&before.driver_pod, &after.driver_pod) {
        (old, new) if old == new && blocked_by.is_some() => Effect::Blocked,
        (old, new) if old == new && trace.wave.is_none() => Effect::None,
        (None, _) if trace.wave.is_none() => Effect::Install,
        (_, None) => Effect::Remove,
        _ if before.daemon_set != after.daemon_set => Effect::Move,
        _ if trace.emptied && !(trace.is_refreshed && trace.evicted.is_empty()) => Effect::Drain,
        _ => Effect::Restart,
    };
    NodePlan {
        name: after.name,
        driver: after.owner.map(|owner| owner.to_string()),
        effect,
        wave: trace.wave,
        canary: canary && trace.wave.is_some(),
        pre_pull: trace.pre_pulled,
        tests: trace.tests,
        image_before: before.driver_pod.map(|(_, image)| image),
        image_after: after.driver_pod.map(|(_, image)| image),
        evicts: trace.evicted,
        waits_for: trace.awaited,
        blocked_by,
    }
}
