//! The drivers and components of one resource, added up.

use gpu_driver_api::{
    Blocker, MOST_BLOCKERS, PoolStatus, Reason, Rollout, RolloutPhase, Status, UpgradeState,
};
use gpu_driver_placement::{Census, Readiness};
use gpu_driver_render::Kind;
use gpu_driver_upgrade::Wait;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::components::StackSummary;
use super::{blockers, history};
use crate::drivers::{
    DaemonSetIndex, Driver, DriverIndex, Drivers, Facts, InPool, OfDriver, Upgrade, sharing,
};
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
    pub(super) fault: Option<Wait>,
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
    pub(super) fn new(facts: Facts<'a>, drivers: &Drivers, its_own: &[DriverIndex]) -> Self {
        let mut summary = Self::default();
        for &index in its_own {
            summary.add_driver(facts, drivers, index);
        }
        if let (None, Some(name)) = (&summary.unfinished, summary.unacknowledged) {
            summary.unfinished = Some(format!("DaemonSet {name}: {}", Readiness::NotObserved));
            summary.only_awaits_acknowledgement = summary.fault.is_none() && summary.contested.is_none();
        }
        if summary.report.tally.upgrading > 0 {
            summary.status.not_acted_on.extend(sharing::notes(facts));
        }
        summary.status.pools.truncate(MOST_POOLS);
        summary.report.halted =
            matches!(summary.phase(), Some(RolloutPhase::Halted | RolloutPhase::RolledBack));
        summary
    }

    pub(super) fn phase(&self) -> Option<RolloutPhase> {
        self.status.rollout.as_ref()?.phase
    }

    fn add_driver(&mut self, facts: Facts<'a>, drivers: &Drivers, index: DriverIndex) {
        let driver = &facts.catalog.drivers[index];
        let (counts, upgrade) = (&facts.counts.drivers, &drivers.upgrades[index]);
        let has_nodes_or_daemon_sets =
            counts.has(index, OfDriver::Governed) || !facts.catalog.daemon_sets_by_driver[index].is_empty();
        let has_waits = drivers.waits.reasons(index).next().is_some();
        if driver.is_retired()
            && !has_nodes_or_daemon_sets
            && !has_waits
            && !counts.has(index, OfDriver::Unhealthy)
        {
            return self.status.not_acted_on.extend(driver.asked_in_vain());
        }
        let fault = upgrade.fault.as_ref();
        self.runs_driver = true;
        self.needs_finalizer |= has_nodes_or_daemon_sets;
        self.fault = self.fault.take().or(fault.cloned());
        let contested = counts.nodes(index, OfDriver::Contested).next().and_then(|name| facts.node(name));
        self.contested =
            self.contested.or(contested.map(|it| (&*it.node.name, &*it.assessment.contested_by)));
        self.status.not_acted_on.extend(driver.not_acted_on.iter().chain(&upgrade.builders.notes).cloned());
        if upgrade.hold.is_none() {
            self.status.not_acted_on.extend(upgrade.report().notes.iter().cloned());
        }
        let is_changing = facts.catalog.daemon_sets_of(index).any(|daemon_set| daemon_set.is_changing());
        self.is_recovering |= upgrade.report().is_recovering || (is_changing && upgrade.hold.is_none());
        self.add_to_report(facts, drivers, index);
        self.add_node_counts(facts, index);
        self.add_unhealthy(facts, index);

        let is_vgpu_manager = driver.kind == Kind::PolicyVgpuManager;
        if !is_vgpu_manager && !driver.is_retired() {
            self.status.rollout = rollout_to_store(driver, upgrade, fault.is_some());
            self.rolls_out = Some(index);
        } else if !is_vgpu_manager && upgrade.report().rollout.removal.is_some() {
            let (mut rollout, planned) =
                (driver.release().stored.cloned().unwrap_or_default(), &upgrade.report().rollout);
            (rollout.phase, rollout.removal) = (planned.phase, planned.removal.clone());
            self.status.rollout = Some(rollout);
        }
        let unfinished = self.add_pools(facts, drivers, index).or_else(|| failed_checks(drivers, index));
        if self.unfinished.is_none() {
            self.unfinished = unfinished;
            self.unfinished_state = if is_vgpu_manager { "state-vgpu-manager" } else { "state-driver" };
        }
    }

    fn add_to_report(&mut self, facts: Facts, drivers: &Drivers, index: DriverIndex) {
        let (report, tally) = (&mut self.report, drivers.upgrades[index].report().tally);
        report.automatic |= facts.catalog.drivers[index].upgrades_automatically();
        report.tally.upgrading += tally.upgrading;
        report.tally.waiting += tally.waiting;
        report.tally.failed += tally.failed;
        report.tally.failed_installs += tally.failed_installs;
        if tally.failed_installs > 0 {
            *report.states.entry(UpgradeState::Failed).or_default() += tally.failed_installs;
        }
        report.tally.slots += tally.slots;
        for (what, sum) in facts.counts.drivers.of(index) {
            match what {
                OfDriver::State(state) => *report.states.entry(*state).or_default() += sum.amount,
                OfDriver::Version(version) => {
                    *report.versions.entry(version.to_string()).or_default() += sum.amount
                }
                OfDriver::GpusInService => report.gpus_in_service += sum.amount,
                OfDriver::GpusOutOfService => report.gpus_out_of_service += sum.amount,
                _ => {}
            }
        }
        for (reason, nodes) in drivers.waits.reasons(index) {
            *report.reasons.entry(reason).or_default() += nodes;
        }
    }

    /// They keep no resource from being ready: a fleet always has one, and a pipeline could do nothing about it.
    fn add_unhealthy(&mut self, facts: Facts, driver: DriverIndex) {
        self.report.unhealthy_nodes += facts.counts.drivers.amount(driver, OfDriver::Unhealthy);
        let nodes =
            facts.counts.drivers.nodes(driver, OfDriver::Unhealthy).filter_map(|name| facts.node(name));
        let lines = nodes.filter_map(|assessed| {
            let (sickness, mut line) = (assessed.node.sickness.as_ref()?, Blocker::default());
            (line.node, line.reason) = (assessed.node.name.clone(), sickness.reason.clone());
            (line.message, line.since) =
                (sickness.message.clone(), sickness.since.map(|it| Time(it.timestamp())));
            Some(line)
        });
        self.status.unhealthy_nodes.extend(lines.take(MOST_BLOCKERS - self.status.unhealthy_nodes.len()));
    }

    fn add_node_counts(&mut self, facts: Facts, driver: DriverIndex) {
        let count = |what| capped(facts.counts.drivers.amount(driver, what));
        let nodes = self.status.nodes.get_or_insert_default();
        nodes.desired += count(OfDriver::Desired);
        nodes.ready += count(OfDriver::Ready);
        nodes.updated += count(OfDriver::Updated);
        nodes.upgrading = capped(self.report.tally.upgrading);
        nodes.waiting = capped(self.report.tally.waiting);
        nodes.failed = capped(self.report.tally.failed);
    }

    /// Lists a driver's DaemonSets in status. Returns what keeps the driver from being ready.
    fn add_pools(&mut self, facts: Facts<'a>, drivers: &Drivers, driver: DriverIndex) -> Option<String> {
        let waiting = drivers.waits.count(driver);
        let has_new_pool = facts.counts.new_pools(driver).next().is_some();
        let mut unfinished = (waiting > 0 || has_new_pool).then(|| format!("nodes to go: {waiting}"));
        for &index in &facts.catalog.daemon_sets_by_driver[driver] {
            let (daemon_set, flaws) = (&facts.catalog.daemon_sets[index], census(facts, index));
            let name = &daemon_set.name;
            let mut pool = PoolStatus::default();
            pool.name.clone_from(name);
            pool.image.clone_from(&daemon_set.image);
            pool.nodes = capped(facts.counts.daemon_sets.amount(index, InPool::Due));
            self.status.pools.push(pool);

            let Some(live) = facts.store.daemon_set(name) else { continue };
            match flaws.judge(live) {
                Readiness::Ready if daemon_set.replacement.is_none() => {}
                Readiness::Ready | Readiness::NotObserved if flaws == Census::default() => {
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
        drivers: &Drivers,
        before: Option<&Status>,
        now: &Time,
    ) {
        self.status.history = before.map(|status| status.history.clone()).unwrap_or_default();
        if let Some(index) = self.rolls_out {
            history::update(&mut self.status, facts, index, drivers.upgrades[index].report().tally, now);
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

fn capped(count: usize) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

/// A DaemonSet's missing, misplaced, outdated and unready pods.
fn census(facts: Facts, index: DaemonSetIndex) -> Census {
    let (counts, mut census) = (&facts.counts.daemon_sets, Census::default());
    census.missing = counts.amount(index, InPool::Missing);
    census.misplaced = counts.amount(index, InPool::Misplaced);
    census.outdated = counts.amount(index, InPool::Outdated);
    census.unready = counts.amount(index, InPool::Unready);
    if let Some(kept_off) = counts.nodes(index, InPool::KeptOff).next().and_then(|name| facts.node(name)) {
        census.lacks_pod(kept_off.node, &facts.catalog.daemon_sets[index].scheduling);
    }
    census
}

/// A node that has joined can have its driver, and yet take no jobs.
fn failed_checks(drivers: &Drivers, index: DriverIndex) -> Option<String> {
    use gpu_driver_api::Reason::{GpusMissing, MigFailed, NodeUnhealthy, TestFailed, ValidationFailed};
    let checks = [GpusMissing, MigFailed, NodeUnhealthy, TestFailed, ValidationFailed];
    let (reason, nodes) = drivers.waits.reasons(index).find(|(reason, _)| checks.contains(reason))?;
    Some(format!("nodes that do not pass validation ({reason}): {nodes}"))
}

/// The rollout to store. Once it is complete, its driver becomes the one that a later rollout can roll
/// back to. While the driver is not in order, what is stored stays as it is.
fn rollout_to_store(driver: &Driver, upgrade: &Upgrade, is_faulty: bool) -> Option<Rollout> {
    if driver.spec_recipe.is_none() || upgrade.hold.is_some() {
        return driver.release().stored.cloned();
    }
    let mut rollout = upgrade.report().rollout.clone();
    rollout.last_ready = upgrade.new_target.clone().or(rollout.last_ready);
    rollout.driver = Some(driver.identity.driver.clone());
    rollout.install = Some(driver.identity.install.clone());
    rollout.platform = Some(driver.platform.clone()).filter(|platform| !platform.is_empty());
    let is_stored = rollout.last_ready.as_ref().is_some_and(|last| {
        last.revision == rollout.revision && last.parameters == driver.identity.parameters
    });
    if rollout.phase == Some(RolloutPhase::Complete) && !is_stored && !is_faulty {
        rollout.last_ready = driver.as_target();
    }
    Some(rollout)
}
