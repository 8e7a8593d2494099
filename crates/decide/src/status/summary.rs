//! The drivers and components of one resource, added up.

use gpu_driver_api::{Blocker, NodeCounts, PoolStatus, Reason, Rollout, RolloutPhase, Status, UpgradeState};
use gpu_driver_placement::{Census, Readiness};
use gpu_driver_render::Kind;
use gpu_driver_upgrade::{Hold, Need};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::components::StackSummary;
use super::{blockers, history};
use crate::drivers::{Driver, DriverIndex, Facts, Outcome, Upgrade, spec_as_target};
use crate::report::DriverReport;

const MOST_POOLS: usize = 50;

#[derive(Default)]
pub(super) struct Summary<'a> {
    /// The new status, but for its state and conditions.
    pub(super) status: Status,
    pub(super) report: DriverReport,
    pub(super) runs_driver: bool,
    /// Whether it has DaemonSets or nodes.
    pub(super) needs_finalizer: bool,
    pub(super) fault: Option<Hold>,
    /// A node that it and other drivers select, with all of those.
    pub(super) contested: Option<(&'a str, &'a [DriverIndex])>,
    /// What keeps it from being ready.
    pub(super) unfinished: Option<String>,
    /// What NVIDIA's operator calls the part of a ClusterPolicy that is unfinished.
    pub(super) unfinished_state: &'static str,
    /// All that is unfinished is a change that the DaemonSet controller has yet to acknowledge.
    pub(super) only_awaits_acknowledgement: bool,
    /// A new spec, or a retry, has yet to reach the failed nodes.
    pub(super) is_recovering: bool,
    /// Its components, if it is of a kind that has any.
    pub(super) stack: Option<StackSummary<'a>>,
    /// The driver whose rollout status has.
    rolls_out: Option<DriverIndex>,
    /// The DaemonSet with such a change.
    unacknowledged: Option<&'a str>,
}

impl<'a> Summary<'a> {
    pub(super) fn new(facts: Facts<'a>, outcome: &Outcome<'a>, drivers: &[DriverIndex]) -> Self {
        let mut summary = Self::default();
        for &index in drivers {
            summary.add_driver(facts, outcome, index);
        }
        if let (None, Some(name)) = (&summary.unfinished, summary.unacknowledged) {
            summary.unfinished = Some(format!("DaemonSet {name}: {}", Readiness::NotObserved));
            summary.only_awaits_acknowledgement = summary.fault.is_none() && summary.contested.is_none();
        }
        summary.status.pools.truncate(MOST_POOLS);
        summary.report.halted =
            matches!(summary.phase(), Some(RolloutPhase::Halted | RolloutPhase::RolledBack));
        summary
    }

    pub(super) fn phase(&self) -> Option<RolloutPhase> {
        self.status.rollout.as_ref()?.phase
    }

    fn add_driver(&mut self, facts: Facts<'a>, outcome: &Outcome<'a>, index: DriverIndex) {
        let driver = &facts.catalog.drivers[index];
        let (counts, upgrade) = (&outcome.counts.drivers[index], &outcome.upgrades[index]);
        let has_nodes_or_daemon_sets =
            counts.has_nodes || !facts.catalog.daemon_sets_by_driver[index].is_empty();
        if driver.is_retired() && !has_nodes_or_daemon_sets {
            return;
        }
        let fault = outcome.faults.get(&index);
        self.runs_driver = true;
        self.needs_finalizer |= has_nodes_or_daemon_sets;
        self.fault = self.fault.take().or(fault.cloned());
        self.contested = self.contested.or(counts.contested);
        self.status.not_acted_on.extend(driver.not_acted_on.iter().cloned());
        if upgrade.hold.is_none() {
            self.status.not_acted_on.extend(upgrade.notes.iter().cloned());
        }
        let is_changing = facts.catalog.daemon_sets_of(index).any(|daemon_set| daemon_set.is_changing());
        self.is_recovering |= upgrade.is_recovering || (is_changing && upgrade.hold.is_none());
        self.add_to_report(driver, upgrade);
        self.add_node_counts(counts.nodes);

        let is_vgpu_manager = driver.kind == Kind::PolicyVgpuManager;
        if !is_vgpu_manager && !driver.is_retired() {
            self.status.rollout = rollout_to_store(driver, upgrade, fault.is_some());
            self.rolls_out = Some(index);
        }
        let unfinished = self.add_pools(facts, outcome, index);
        if self.unfinished.is_none() {
            self.unfinished = unfinished;
            self.unfinished_state = if is_vgpu_manager { "state-vgpu-manager" } else { "state-driver" };
        }
    }

    fn add_to_report(&mut self, driver: &Driver, upgrade: &Upgrade) {
        let report = &mut self.report;
        report.automatic |= driver.upgrades_automatically();
        report.tally.upgrading += upgrade.tally.upgrading;
        report.tally.waiting += upgrade.tally.waiting;
        report.tally.failed += upgrade.tally.failed;
        report.tally.failed_installs += upgrade.tally.failed_installs;
        if upgrade.tally.failed_installs > 0 {
            *report.states.entry(UpgradeState::Failed).or_default() += upgrade.tally.failed_installs;
        }
        report.tally.slots += upgrade.tally.slots;
        for assessment in upgrade.nodes.iter().map(|assessed| assessed.assessment) {
            let state = match assessment.standing.state() {
                None => continue,
                // The label of a node that has joined the queue may not have been written yet.
                Some(UpgradeState::Done) if assessment.need() != Need::None => UpgradeState::Required,
                Some(state) => state,
            };
            *report.states.entry(state).or_default() += 1;
        }
        for (version, count) in history::count_versions(&upgrade.nodes) {
            *report.versions.entry(version.into()).or_default() += count;
        }
        for wait in &upgrade.waits {
            *report.reasons.entry(wait.reason).or_default() += 1;
        }
    }

    fn add_node_counts(&mut self, more: NodeCounts) {
        let capped = |count: usize| count.try_into().unwrap_or(i32::MAX);
        let nodes = self.status.nodes.get_or_insert_default();
        nodes.desired += more.desired;
        nodes.ready += more.ready;
        nodes.updated += more.updated;
        nodes.upgrading = capped(self.report.tally.upgrading);
        nodes.waiting = capped(self.report.tally.waiting);
        nodes.failed = capped(self.report.tally.failed);
    }

    /// Lists a driver's DaemonSets in status. Returns what keeps the driver from being ready.
    fn add_pools(&mut self, facts: Facts<'a>, outcome: &Outcome, driver: DriverIndex) -> Option<String> {
        let waiting = outcome.upgrades[driver].waits.len();
        let has_new_pool = outcome.counts.new_pools.contains_key(&driver);
        let mut unfinished = (waiting > 0 || has_new_pool).then(|| format!("nodes to go: {waiting}"));
        for &index in &facts.catalog.daemon_sets_by_driver[driver] {
            let (daemon_set, counts) =
                (&facts.catalog.daemon_sets[index], &outcome.counts.daemon_sets[index]);
            let name = &daemon_set.name;
            let mut pool = PoolStatus::default();
            pool.name.clone_from(name);
            pool.image.clone_from(&daemon_set.image);
            pool.nodes = counts.due;
            self.status.pools.push(pool);

            let Some(live) = facts.store.daemon_set(name) else { continue };
            match counts.flaws.judge(live) {
                Readiness::Ready if daemon_set.replacement.is_none() => {}
                Readiness::Ready | Readiness::NotObserved if counts.flaws == Census::default() => {
                    self.unacknowledged = Some(name);
                }
                Readiness::NotObserved => {
                    unfinished = Some(format!("DaemonSet {name}: {}", Readiness::NotObserved))
                }
                tainted @ Readiness::Tainted { .. } => unfinished = Some(tainted.to_string()),
                other => _ = unfinished.get_or_insert_with(|| format!("DaemonSet {name}: {other}")),
            }
        }
        unfinished
    }

    pub(super) fn set_history(
        &mut self,
        facts: Facts,
        outcome: &Outcome,
        before: Option<&Status>,
        now: &Time,
    ) {
        self.status.history = before.map(|status| status.history.clone()).unwrap_or_default();
        if let Some(index) = self.rolls_out {
            history::update(&mut self.status, &facts.catalog.drivers[index], &outcome.upgrades[index], now);
        }
    }

    /// Call it after [`Self::set_blockers`].
    pub(super) fn set_stack(&mut self, mut stack: StackSummary<'a>, before: Option<&Status>, now: &Time) {
        blockers::add_components(&mut self.status.blockers, std::mem::take(&mut stack.blockers), before, now);
        self.status.components = std::mem::take(&mut stack.lines);
        self.status.not_acted_on.append(&mut stack.notes);
        self.needs_finalizer |= stack.resource.needs_finalizer;
        self.only_awaits_acknowledgement &= stack.unfinished.is_none();
        self.stack = Some(stack);
    }

    /// Also names the first of them in what is unfinished, unless that names its taint already.
    pub(super) fn set_blockers(&mut self, blockers: Vec<Blocker>) {
        if let (Some(unfinished), Some(first)) = (&mut self.unfinished, blockers.first())
            && first.reason != Reason::UntoleratedTaint.as_str()
        {
            *unfinished = format!("{unfinished}; node {} ({}): {}", first.node, first.reason, first.message);
        }
        self.status.blockers = blockers;
    }
}

/// The rollout to store. Once it is complete, its driver becomes the one that a later rollout can roll
/// back to. While the driver is not in order, what is stored stays as it is.
fn rollout_to_store(driver: &Driver, upgrade: &Upgrade, is_faulty: bool) -> Option<Rollout> {
    if driver.spec_recipe.is_none() || upgrade.hold.is_some() {
        return driver.release().stored.cloned();
    }
    let mut rollout = upgrade.rollout.clone();
    rollout.platform = Some(driver.platform.clone()).filter(|platform| !platform.is_empty());
    let is_stored = rollout.last_ready.as_ref().is_some_and(|last| last.revision == rollout.revision);
    if rollout.phase == Some(RolloutPhase::Complete) && !is_stored && !is_faulty {
        rollout.last_ready = spec_as_target(driver);
    }
    Some(rollout)
}
