//! Playing the operator's decisions forward on a made-up clock, and noting what they do to each node.
//!
//! The driver pods that are deleted between two runs of the kubelets make a wave.

use std::collections::{BTreeMap, BTreeSet};

use gpu_driver_api::{Reason, RolloutPhase, UpgradePolicy, UpgradeState, keys};
use gpu_driver_decide::{Decision, Feedback, Input, NodeReport, ResourceId, Update, Write};
use gpu_driver_model::{Labels, Phase, Selector};
use gpu_driver_render::components::PART_LABEL;
use gpu_driver_sim::Sim;
use gpu_driver_upgrade::{Need, Task};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::jobs::Interruptions;
use super::report::Wave;
use crate::error::Error;
use crate::output::some_of;
use crate::snapshot::Snapshot;

/// Maintenance windows would wake the forecast for ever. It ends after this many wake-ups in which no node
/// moved.
const MOST_IDLE_WAKE_UPS: usize = 400;
/// Far more decisions than one node's upgrade takes.
const DECISIONS_PER_NODE: usize = 50;
const SPARE_DECISIONS: usize = 10_000;
/// The waits that hold back a whole wave: the nodes that are upgraded together.
const GATES: [Reason; 4] =
    [Reason::Paused, Reason::OutsideWindow, Reason::WaitingForCanary, Reason::AwaitingPromotion];

/// What has been done to one node.
#[derive(Default)]
pub(super) struct Trace {
    /// The driver under whose policy it is upgraded.
    driver: Option<ResourceId>,
    pub(super) wave: Option<usize>,
    pub(super) emptied: bool,
    /// It only gets new contents of a ConfigMap or Secret, for which it is idle already and nothing is evicted.
    pub(super) is_refreshed: bool,
    pub(super) pre_pulled: bool,
    pub(super) tasks: Vec<Task>,
    pub(super) tests: Vec<String>,
    pub(super) evicted: Vec<String>,
    pub(super) awaited: Vec<String>,
}

pub(super) struct Playback {
    pub(super) snapshot: Snapshot,
    pub(super) now: Timestamp,
    decisions_left: usize,
    idle_wake_ups: usize,
    pub(super) traces: BTreeMap<String, Trace>,
    pub(super) waves: Vec<Wave>,
    pub(super) jobs: Interruptions,
    policies: BTreeMap<ResourceId, UpgradePolicy>,
    /// Whether the traces say what each node needs of the present DaemonSets.
    is_surveyed: bool,
    /// The nodes that wait for jobs, and some that have.
    awaiting_jobs: BTreeSet<String>,
    /// Whether a node that starts now joins the last wave.
    wave_is_open: bool,
    /// What each driver has waited for since its last node started.
    waited: BTreeMap<ResourceId, BTreeSet<Reason>>,
}

fn empties(state: UpgradeState) -> bool {
    use UpgradeState::*;
    matches!(state, CordonRequired | WaitForJobsRequired | PodDeletionRequired | DrainRequired)
}

/// Sets the cluster going from where the snapshot found it.
fn resume(cluster: &mut Sim) {
    // The new driver is assumed to pass validation. With no labels known of the pods of other DaemonSets, no
    // validator pod is waited for. Other people's plugins are still told by name and image.
    let mut outlines = cluster.objects().outlines.clone();
    outlines.retain(|outline| !outline.pod_labels.contains("resource.nvidia.com/computeDomain"));
    outlines.iter_mut().for_each(|outline| outline.pod_labels = Labels::default());
    cluster.apply(Input::Outlines(Update::Listed(outlines)));
    cluster.resume_kubelets();
    let sets = cluster.objects().sets.values();
    let ours = sets.filter(|set| set.runs_driver() || set.0.labels().contains_key(PART_LABEL));
    for set in ours.cloned().collect::<Vec<_>>() {
        cluster.write(Write::PutDaemonSet(set.0));
    }
}

impl Playback {
    pub(super) fn new(mut snapshot: Snapshot, before: &[NodeReport], now: Timestamp) -> Self {
        resume(&mut snapshot.cluster);
        let mut playback = Self {
            policies: snapshot.drivers().map(|driver| (driver.id, driver.policy)).collect(),
            snapshot,
            now,
            decisions_left: SPARE_DECISIONS + DECISIONS_PER_NODE * before.len(),
            idle_wake_ups: 0,
            traces: BTreeMap::new(),
            waves: Vec::new(),
            jobs: Interruptions::default(),
            is_surveyed: false,
            awaiting_jobs: BTreeSet::new(),
            wave_is_open: false,
            waited: BTreeMap::new(),
        };
        for report in before {
            if let Some(state) =
                report.state.filter(|state| state.in_progress() && *state != UpgradeState::Failed)
            {
                playback.join_wave(&report.name, None);
                playback.note_state(&report.name, state);
            }
        }
        playback
    }

    pub(super) fn run(&mut self, wave_time: SignedDuration) -> Result<(), Error> {
        loop {
            let decision = self.settle(true)?;
            self.note_waits(&decision, &GATES);
            if self.snapshot.cluster.run_kubelets() {
                // The nodes finish before the clock moves, so that a short timeout does not fail them.
                self.settle(false)?;
                self.wave_is_open = false;
                self.now = self.now.saturating_add(wave_time).unwrap_or(self.now);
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
                _ => break,
            }
            self.note_waits(&decision, &[Reason::WaitingForIdle]);
            self.wave_is_open = false;
        }
        self.waves.iter_mut().for_each(|wave| wave.nodes.sort());
        Ok(())
    }

    /// Decides and writes until there is nothing to write. Unless `start_nodes`, no new node starts its
    /// upgrade.
    fn settle(&mut self, start_nodes: bool) -> Result<Decision, Error> {
        loop {
            let mut decision = self.snapshot.cluster.decide(self.now, &Feedback::default());
            self.decisions_left = self.decisions_left.checked_sub(1).ok_or_else(|| {
                let writes = some_of(&decision.writes.iter().map(ToString::to_string).collect::<Vec<_>>());
                Error::NotApplicable(format!(
                    "the forecast does not come to an end (it goes on to: {writes}); please report this as a bug"
                ))
            })?;
            let mut changed = false;
            decision.writes.retain(|write| !self.snapshot.cluster.refuses(write));
            if decision
                .writes
                .iter()
                .any(|it| matches!(it, Write::PatchNode { takes_slot: true, .. } | Write::Evict(_)))
            {
                self.survey();
            }
            for write in decision.writes.drain(..) {
                if start_nodes
                    || !matches!(write, Write::PatchNode { takes_slot: true, .. } | Write::SetStatus { .. })
                {
                    self.note(&write);
                    changed |= self.snapshot.cluster.write(write);
                }
            }
            if !(self.snapshot.cluster.run_daemon_sets() || changed) {
                return Ok(decision);
            }
        }
    }

    fn trace(&mut self, node: &str) -> &mut Trace {
        self.traces.entry(node.into()).or_default()
    }

    /// This walks the whole fleet, so it is done again only once a DaemonSet has changed.
    fn survey(&mut self) {
        if std::mem::replace(&mut self.is_surveyed, true) {
            return;
        }
        for report in self.snapshot.cluster.explain(self.now) {
            let trace = self.traces.entry(report.name).or_default();
            trace.driver = report.maintained_by;
            if report.need != Need::None {
                trace.is_refreshed = report.need == Need::Refresh;
            }
        }
    }

    fn note(&mut self, write: &Write) {
        match write {
            Write::PatchNode { name, patch, takes_slot, transition, .. } => {
                self.idle_wake_ups = 0;
                if let Some((_, transition)) = transition {
                    self.trace(name).tasks.clone_from(&transition.tasks);
                }
                if *takes_slot {
                    self.join_wave(name, transition.as_ref().map(|(driver, _)| driver));
                }
                if let Some(state) = patch.new_label(keys::UPGRADE_STATE).and_then(UpgradeState::parse) {
                    self.note_state(name, state);
                }
            }
            Write::Evict(pod) => {
                let trace = self.traces.entry(pod.node.clone()).or_default();
                let known = self.snapshot.objects().pod(pod);
                if known.is_some_and(|it| it.component.is_some()) && !trace.tasks.is_empty() {
                    return;
                }
                trace.emptied = true;
                trace.evicted.push(format!("{}/{}", pod.namespace, pod.name));
                let policy = trace.driver.as_ref().and_then(|driver| self.policies.get(driver));
                let labels = policy.and_then(|policy| policy.jobs.as_ref()?.labels.as_deref());
                if let Some(pod) = known {
                    self.jobs.add(pod, labels.unwrap_or_default(), trace.wave);
                }
            }
            Write::PutDaemonSet(_) => self.is_surveyed = false,
            Write::CreatePod(node, pod) => {
                let label = |key| pod.metadata.labels.as_ref().and_then(|labels| labels.get(key));
                let trace = self.trace(node);
                trace.pre_pulled |= label(keys::PRE_PULL).is_some();
                let does_task = pod.spec.as_ref().is_some_and(|spec| spec.host_pid == Some(true));
                trace.tests.extend(label(keys::TEST).filter(|_| !does_task).cloned());
            }
            _ => {}
        }
    }

    fn note_state(&mut self, node: &str, state: UpgradeState) {
        self.trace(node).emptied |= empties(state);
        // Work that replaces no driver ends without the kubelets.
        if state == UpgradeState::Done && Some(self.waves.len()) == self.trace(node).wave {
            self.wave_is_open = false;
        }
        if state == UpgradeState::WaitForJobsRequired {
            self.awaiting_jobs.insert(node.into());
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
            wave.nodes.push(node.into());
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
        let waiting = self.snapshot.drivers().filter_map(|driver| {
            let rollout =
                driver.rollout().filter(|rollout| rollout.phase == Some(RolloutPhase::AwaitingPromotion))?;
            let given = driver.meta.annotations.as_ref().and_then(|all| all.get(keys::PROMOTE));
            Some((driver.id.clone(), rollout.id.clone().filter(|id| Some(id) != given)?))
        });
        let waiting: Vec<_> = waiting.collect();
        for (driver, rollout) in &waiting {
            self.snapshot.cluster.edit_resource(driver, |meta, _| {
                meta.annotations.get_or_insert_default().insert(keys::PROMOTE.into(), rollout.clone());
            });
        }
        !waiting.is_empty()
    }

    /// Ends the jobs that nodes would wait for without a deadline. Returns whether there were any.
    fn finish_jobs(&mut self) -> bool {
        self.survey();
        let cluster = self.snapshot.objects();
        self.awaiting_jobs.retain(|name| {
            let state = cluster.nodes.get(name).and_then(|node| node.labels.get(keys::UPGRADE_STATE));
            state == Some(UpgradeState::WaitForJobsRequired.as_str())
        });
        let mut jobs = Vec::new();
        for node in &self.awaiting_jobs {
            let selector = || {
                let policy = self.policies.get(self.traces.get(node)?.driver.as_ref()?)?;
                let wait =
                    policy.wait_for_completion.as_ref().filter(|it| it.timeout_seconds.unwrap_or(0) == 0)?;
                wait.pod_selector.as_ref()?.parse::<Selector>().ok()
            };
            if let Some(selector) = selector() {
                let running = cluster.pods_on(node).filter(|pod| pod.phase != Phase::Finished);
                jobs.extend(
                    running.filter(|pod| pod.driver.is_none() && selector.matches(&pod.labels)).cloned(),
                );
            }
        }
        let any = !jobs.is_empty();
        for job in jobs {
            self.trace(&job.node).awaited.push(job.path());
            self.snapshot.cluster.remove_pod(job);
        }
        any
    }
}
