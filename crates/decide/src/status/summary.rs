//! The units of one resource, added up.

use std::collections::BTreeMap;

use gpu_driver_api::{
    Blocker, LastReady, NodeCounts, PoolStatus, Reason, Rollout, RolloutPhase, Status, UpgradeState,
};
use gpu_driver_model::syntax::one_line;
use gpu_driver_placement::Readiness;
use gpu_driver_render::Kind;
use gpu_driver_upgrade::{Hold, Mode, Need, Wait};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::DriverReport;
use crate::census::Counts;
use crate::cluster::Objects;
use crate::fleets::Outcome;
use crate::setup::Setup;
use crate::units::Unit;
use crate::view::View;

const MOST_BLOCKERS: usize = 20;
const MOST_POOLS: usize = 50;

/// A node that holds a unit up. They sort by how pressing they are, then by name.
#[derive(Clone)]
pub(super) struct Candidate<'a> {
    rank: (u8, &'a str),
    wait: &'a Wait,
}

/// For each unit, the most pressing of the nodes that wait in it or to leave it.
pub(super) fn blockers<'a>(setup: &Setup, outcomes: &'a [Outcome]) -> Vec<Vec<Candidate<'a>>> {
    let mut all = vec![Vec::<Candidate>::new(); outcomes.len()];
    for (unit, outcome) in outcomes.iter().enumerate() {
        for wait in &outcome.waits {
            let seen = &outcome.nodes[wait.member];
            let urgency = match wait.reason {
                _ if seen.view.standing.is_failed() => 0,
                Reason::ImagePullFailed | Reason::WriteFailed => 1,
                _ if seen.view.standing.is_admitted() => 2,
                // A place in the queue holds nothing up.
                Reason::WaitingForSlot | Reason::WaitingForCanary => continue,
                _ if !wait.detail.is_empty() => 3,
                _ => 4,
            };
            let giver = seen
                .view
                .source
                .and_then(|set| setup.sets[set].unit)
                .filter(|giver| setup.units[*giver].id != setup.units[unit].id || *giver == unit);
            for index in [Some(unit), giver.filter(|giver| *giver != unit)].into_iter().flatten() {
                let (list, rank) = (&mut all[index], (urgency, seen.node.name.as_str()));
                if list.get(MOST_BLOCKERS - 1).is_none_or(|last| rank < last.rank) {
                    list.insert(list.partition_point(|other| other.rank < rank), Candidate { rank, wait });
                    list.truncate(MOST_BLOCKERS);
                }
            }
        }
    }
    all
}

#[derive(Default)]
pub(super) struct Summary<'a> {
    pub(super) status: Status,
    pub(super) report: DriverReport,
    pub(super) runs_driver: bool,
    /// Whether it has DaemonSets or nodes, and so needs its finalizer.
    pub(super) has_work: bool,
    pub(super) fault: Option<Hold>,
    pub(super) contested: Option<(&'a str, &'a [usize])>,
    /// What keeps it from being ready.
    pub(super) unfinished: Option<String>,
    /// Nothing does, but a change that the DaemonSet controller has yet to acknowledge.
    pub(super) only_unobserved: bool,
    /// What NVIDIA's operator calls the unfinished part of a ClusterPolicy.
    pub(super) state_name: &'static str,
}

impl<'a> Summary<'a> {
    pub(super) fn new(
        setup: &Setup,
        units: &[usize],
        counts: &Counts<'a>,
        outcomes: &[Outcome],
        faults: &BTreeMap<usize, Hold>,
        objects: &Objects,
    ) -> Self {
        let mut summary = Self::default();
        let (mut nodes, mut unobserved) = (NodeCounts::default(), None);
        for &index in units {
            let (unit, count, outcome, sets) =
                (&setup.units[index], &counts.units[index], &outcomes[index], &setup.sets_of[index]);
            let has_work = count.has_nodes || !sets.is_empty();
            if unit.is_retired() && !has_work {
                continue;
            }
            summary.runs_driver = true;
            summary.has_work |= has_work;
            summary.fault = summary.fault.or(faults.get(&index).cloned());
            summary.contested = summary.contested.or(count.contested);
            summary.status.not_acted_on.extend(unit.not_acted_on.iter().cloned());
            summary.add_to_report(unit, outcome);
            nodes.desired += count.nodes.desired;
            nodes.ready += count.nodes.ready;
            nodes.updated += count.nodes.updated;
            if unit.kind != Kind::PolicyVgpuManager && !unit.is_retired() {
                summary.status.rollout = rollout(unit, outcome, faults.contains_key(&index));
            }

            let mut unfinished = (!outcome.waits.is_empty() || counts.missing.contains_key(&index))
                .then(|| format!("nodes to go: {}", outcome.waits.len()));
            for (set, count) in sets.iter().map(|set| (&setup.sets[*set], &counts.sets[*set])) {
                let mut pool = PoolStatus::default();
                (pool.name, pool.image, pool.nodes) = (set.name.clone(), set.image.clone(), count.due);
                summary.status.pools.push(pool);
                let Some(live) = objects.sets.get(&set.name) else { continue };
                match count.census.judge(&live.0) {
                    Readiness::Ready if set.write.is_none() => {}
                    Readiness::Ready | Readiness::NotObserved if count.census == Default::default() => {
                        unobserved = Some(&set.name)
                    }
                    Readiness::NotObserved => {
                        unfinished = Some(format!("DaemonSet {}: {}", set.name, Readiness::NotObserved))
                    }
                    tainted @ Readiness::Tainted { .. } => unfinished = Some(tainted.to_string()),
                    other => {
                        unfinished = unfinished.or_else(|| Some(format!("DaemonSet {}: {other}", set.name)))
                    }
                }
            }
            if summary.unfinished.is_none() {
                summary.unfinished = unfinished;
                summary.state_name =
                    if unit.kind == Kind::PolicyVgpuManager { "state-vgpu-manager" } else { "state-driver" };
            }
        }
        if let Some(name) = unobserved.filter(|_| summary.unfinished.is_none()) {
            summary.unfinished = Some(format!("DaemonSet {name}: {}", Readiness::NotObserved));
            summary.only_unobserved = summary.fault.is_none() && summary.contested.is_none();
        }
        let tally = summary.report.tally;
        [nodes.upgrading, nodes.waiting, nodes.failed] =
            [tally.upgrading, tally.waiting, tally.failed].map(|count| count.try_into().unwrap_or(i32::MAX));
        summary.status.nodes = summary.runs_driver.then_some(nodes);
        summary.status.pools.truncate(MOST_POOLS);
        summary.report.halted =
            matches!(summary.phase(), Some(RolloutPhase::Halted | RolloutPhase::RolledBack));
        summary
    }

    fn phase(&self) -> Option<RolloutPhase> {
        self.status.rollout.as_ref()?.phase
    }

    fn add_to_report(&mut self, unit: &Unit, outcome: &Outcome) {
        let report = &mut self.report;
        report.automatic |= unit.policy.mode() == Mode::Automatic;
        report.tally.upgrading += outcome.tally.upgrading;
        report.tally.waiting += outcome.tally.waiting;
        report.tally.failed += outcome.tally.failed;
        report.tally.slots += outcome.tally.slots;
        // The label of a node that has joined the queue may not have been written yet.
        let state = |view: &View| match view.standing.state() {
            Some(UpgradeState::Done) if view.need != Need::None => Some(UpgradeState::Required),
            state => state,
        };
        for state in outcome.nodes.iter().filter_map(|seen| state(seen.view)) {
            *report.states.entry(state).or_default() += 1;
        }
        for wait in &outcome.waits {
            *report.reasons.entry(wait.reason).or_default() += 1;
        }
    }

    pub(super) fn set_blockers(
        &mut self,
        mut candidates: Vec<Candidate>,
        before: Option<&Status>,
        now: &Time,
    ) {
        candidates.sort_by_key(|candidate| candidate.rank);
        let blocker = |Candidate { rank: (_, node), wait }: &Candidate| {
            let known = before.and_then(|status| {
                status.blockers.iter().find(|old| old.node == *node && old.reason == wait.reason.as_str())
            });
            let recorded =
                wait.since.and_then(|since| Timestamp::from_second(since.as_second()).ok()).map(Time);
            let mut blocker = Blocker::default();
            blocker.node = (*node).into();
            blocker.reason = wait.reason.to_string();
            blocker.message =
                if wait.detail.is_empty() { wait.reason.meaning().into() } else { one_line(&wait.detail) };
            blocker.since = recorded.or_else(|| known?.since.clone()).or(Some(now.clone()));
            blocker
        };
        self.status.blockers = candidates.iter().take(MOST_BLOCKERS).map(blocker).collect();
        if let Some((unfinished, first)) = self
            .unfinished
            .as_mut()
            .zip(self.status.blockers.first())
            .filter(|(_, first)| first.reason != Reason::UntoleratedTaint.as_str())
        {
            *unfinished = format!("{unfinished}; node {} ({}): {}", first.node, first.reason, first.message);
        }
    }

    /// Whether it gets on without a person, with the reason and a message. `None` if it has no driver.
    pub(super) fn progress(&self) -> Option<(bool, Reason, String)> {
        use Reason::*;
        let (nodes, reasons) = (self.status.nodes?, &self.report.reasons);
        let message = self.status.rollout.as_ref().and_then(|rollout| rollout.message.clone());
        let message =
            message.unwrap_or_else(|| format!("{} of {} nodes are updated", nodes.updated, nodes.desired));
        let moving =
            [Evicting, Restarting, Validating, WaitingForJobs, PrePulling, WaitingForCanary, DriverNotReady];
        let first = self.status.blockers.first().and_then(|blocker| Reason::parse(&blocker.reason));
        let (moves, reason) = match self.phase() {
            Some(RolloutPhase::RolledBack) => (nodes.upgrading > 0, RolledBack),
            Some(RolloutPhase::Halted) => (false, Halted),
            Some(RolloutPhase::Soaking) => (true, WaitingForCanary),
            _ if nodes.upgrading == 0 && (self.unfinished.is_none() || self.fault.is_some()) => {
                (false, self.fault.as_ref().map_or(Reconciled, |fault| fault.reason))
            }
            _ if nodes.upgrading > 0 && moving.iter().any(|reason| reasons.contains_key(reason)) => {
                (true, Upgrading)
            }
            _ => first.map_or((true, Upgrading), |reason| (moving.contains(&reason), reason)),
        };
        Some((moves, reason, message))
    }
}

/// The rollout to store. While the driver is not in order, what is known of it stays as it is.
fn rollout(unit: &Unit, outcome: &Outcome, faulty: bool) -> Option<Rollout> {
    let Some(recipe) = unit.recipe.as_ref().filter(|_| outcome.hold.is_none()) else {
        return unit.release().stored.cloned();
    };
    let mut rollout = outcome.rollout.clone();
    let is_news = rollout.last_ready.as_ref().is_none_or(|last| last.revision != rollout.revision);
    if rollout.phase == Some(RolloutPhase::Complete) && is_news && !faulty {
        let mut last = LastReady::default();
        last.revision.clone_from(&rollout.revision);
        last.image = Some(recipe.image().into());
        last.pod = serde_json::to_string(recipe).ok();
        rollout.last_ready = Some(last);
    }
    Some(rollout)
}
