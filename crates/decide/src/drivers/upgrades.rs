//! Handing a driver's nodes to the state machine in `gpu-driver-upgrade`, and turning its steps into writes.

use std::sync::Arc;

use gpu_driver_api::{LastReady, UpgradeState, keys};
use gpu_driver_upgrade::{Action, Fleet, Planner, Report, Step, Task, Wait};

use super::assessment::{AssessedNode, add_version_label};
use super::builders::Builders;
use super::counts::OfDriver;
use super::driver::Driver;
use super::facts::Facts;
use super::index::DriverIndex;
use super::members::Members;
use super::new_pods::NewPods;
use super::waits::Waits;
use super::{pre_pull, reasons, rollback, sharing, test_pods, trial, upkeep};
use crate::decision::{Decision, DryRun, Origin, Target, Write};
use crate::store::NodeName;

/// One driver's state machine, and what it last made of the driver's nodes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Upgrade {
    pub(crate) planner: Planner,
    /// The queued nodes whose turn it is.
    pub(super) starting: Vec<String>,
    pub(super) dry_runs: Vec<DryRun>,
    /// Why none of its nodes may start.
    pub(crate) hold: Option<Wait>,
    /// Why a DaemonSet or a companion that some of them need cannot be created.
    cannot_create: Option<Wait>,
    pub(crate) builders: Builders,
    /// What is wrong with the driver or with one of its objects.
    pub(crate) fault: Option<Wait>,
    /// The driver to roll back to, if status has yet to name it.
    pub(crate) new_target: Option<LastReady>,
}

impl Upgrade {
    pub(crate) fn report(&self) -> &Report {
        self.planner.report()
    }

    /// Returns whether that is news.
    pub(super) fn set_builders(&mut self, builders: Builders) -> bool {
        let is_news = self.builders != builders;
        if is_news {
            self.planner.mark_all();
            self.builders = builders;
        }
        is_news
    }

    /// Takes the next step on each of a driver's nodes. Returns those that it has looked at.
    pub(super) fn advance(
        &mut self,
        facts: Facts,
        index: DriverIndex,
        cannot_create: Option<Wait>,
        waits: &mut Waits,
        decision: &mut Decision,
    ) -> Vec<NodeName> {
        let driver = &facts.catalog.drivers[index];
        let hold = driver.fault.clone().or_else(|| refused_daemon_set(facts, index));
        if (&hold, &cannot_create) != (&self.hold, &self.cannot_create) {
            self.planner.mark_all();
            (self.hold, self.cannot_create) = (hold, cannot_create);
        }
        let (new_pods, hold) = (&NewPods::new(facts, index), self.hold.as_ref());
        let (cannot_create, builders) = (self.cannot_create.as_ref(), &self.builders);
        let members =
            Members { facts, driver: index, new_pods, builders, is_held: hold.is_some(), cannot_create };

        let plugins: Vec<_> = facts.store.outlines.plugins.iter().collect();
        let mut fleet = Fleet::default();
        fleet.claims = Some(&facts.store.claims);
        fleet.jobs = facts.store.jobs.as_ref();
        fleet.budgets = &facts.store.budgets;
        fleet.daemon_sets = &facts.store.outlines.all;
        fleet.plugins = &plugins;
        fleet.hold = hold;
        fleet.release = driver.release();
        let on_trial = fleet.release.stored.into_iter().flat_map(|rollout| rollout.on_trial.iter().flatten());
        let surviving: Vec<_> =
            on_trial.filter_map(|it| Some(&*facts.node(it.name.as_ref()?)?.node.name)).collect();
        fleet.release.surviving = &surviving;
        // A ClusterPolicy without a driver keeps no record of when a pause began, so one for a time would never end.
        let has_nodes = facts.counts.drivers.has(index, OfDriver::Governed);
        fleet.release.pause.take_if(|_| driver.kind.is_policy() && driver.is_retired() && !has_nodes);
        let changes = self.planner.plan(&fleet, &driver.policy, facts.now, |name| members.get(name));

        let mut looked_at = Vec::with_capacity(changes.waits.len());
        for (name, planned) in changes.waits {
            let Some(assessed) = facts.node(&name) else { continue };
            waits.set(assessed, wait_of(members, assessed, planned, hold), facts.catalog);
            looked_at.push(name);
        }
        let has_work = hold.is_none() && waits.count(index) > 0;
        self.new_target = has_work.then(|| rollback::new_target(facts, index)).flatten().cloned();
        // Under `onFailure: Rollback`, no node starts until status has the target.
        let lacks_target = self.new_target.is_some() && driver.policy.rolls_back();
        let may_start = !lacks_target && !upkeep::is_releasing_node(facts);

        let uid: Arc<str> = driver.uid.as_str().into();
        self.starting.clear();
        for step in changes.steps.into_iter().filter(|step| may_start || !step.takes_slot) {
            let Some(assessed) = facts.node(step.member) else { continue };
            if leaves_queue(&step, assessed) {
                self.starting.push(step.member.into());
                let reboots = self.planner.tasks_of(step.member).any(Task::reboots);
                if let Some(wait) = sharing::wait(facts, &driver.policy, step.member, reboots) {
                    waits.set(assessed, Some(wait), facts.catalog);
                    continue;
                }
            }
            let origin = Origin { driver: uid.clone(), new_pods: new_pods.templates(assessed) };
            decision.origins.insert(assessed.node.name.clone(), origin);
            write_step(facts, driver, assessed, step, &mut decision.writes);
        }
        let of_a_pool =
            || facts.catalog.daemon_sets_of(index).find_map(|daemon_set| daemon_set.fault.clone());
        self.fault =
            hold.cloned().or_else(of_a_pool).or_else(|| new_pods.refusal()).or(cannot_create.cloned());
        self.dry_runs = new_pods.dry_runs().collect();
        looked_at
    }
}

/// A node that has broken in service takes a slot too, and waits for nobody's consent to be failed.
fn leaves_queue(step: &Step<&str>, assessed: AssessedNode) -> bool {
    let starts = matches!(&step.action, Action::Patch { transition: Some(to), .. } if to.state != UpgradeState::Failed);
    starts && step.takes_slot && !assessed.assessment.standing.is_admitted()
}

/// What a node waits for, if the state machine has `planned` this and the driver has this `hold`.
fn wait_of(
    members: Members,
    assessed: AssessedNode,
    planned: Option<Wait>,
    hold: Option<&Wait>,
) -> Option<Wait> {
    let is_unreadable = members.facts.catalog.drivers[members.driver].has_unreadable_pod_selector;
    let wait = match (planned, hold.filter(|_| is_unreadable)) {
        (Some(wait), Some(fault)) => Some(reasons::instead(wait, fault)),
        (Some(wait), _) if let Some(unknown) = assessed.assessment.unknown_gpus() => {
            Some(reasons::instead(wait, &unknown))
        }
        (None, _) if !assessed.assessment.is_ready() && assessed.assessment.caretaker.is_none() => {
            members.get(&assessed.node.name).as_ref().map(reasons::why_no_ready_driver)
        }
        (planned, _) => planned,
    };
    reasons::with_feedback(members.facts, assessed, wait, members.new_pods.unanswered(assessed))
        .or_else(|| reasons::outside_upgrades(assessed))
}

/// Why the API server does not take the new template of one of a driver's DaemonSets.
fn refused_daemon_set(facts: Facts, driver: DriverIndex) -> Option<Wait> {
    let mut unwritten = facts.catalog.daemon_sets_of(driver).filter(|it| it.replacement.is_some());
    unwritten.find_map(|daemon_set| facts.feedback.refusal(&Target::DaemonSet(daemon_set.name.clone())))
}

fn write_step(
    facts: Facts,
    driver: &Driver,
    assessed: AssessedNode,
    step: Step<&str>,
    writes: &mut Vec<Write>,
) {
    let node = assessed.node;
    match step.action {
        Action::Patch { patch, .. } if patch.sickness().is_some() => {
            writes.push(Write::patch_node(node, patch))
        }
        Action::Patch { patch: of_upgrade, detach, transition } => {
            let mut patch = assessed.assessment.patch.as_deref().cloned().unwrap_or_default();
            patch.merge(of_upgrade);
            add_version_label(assessed, &mut patch);
            if detach {
                patch.label(node, keys::POOL, Some(keys::NO_POOL));
            }
            writes.push(Write::PatchNode {
                name: node.name.clone(),
                resource_version: node.resource_version.clone(),
                patch,
                takes_slot: step.takes_slot,
                transition: transition.map(|transition| (driver.id.clone(), transition)),
            });
        }
        Action::Fence(pod, token) => writes.push(Write::Fence(pod.into(), token)),
        Action::Evict(pods) => writes.extend(pods.into_iter().map(|pod| Write::Evict(pod.into()))),
        Action::Replace(pod) => writes.push(Write::DeletePod {
            pod: pod.into(),
            resource_version: None,
            successor: trial::successor(facts, assessed),
        }),
        Action::Discard(pod) => writes.push(Write::discard_pod(pod)),
        Action::PrePull => writes.extend(pre_pull::create(facts, assessed)),
        Action::Test(pod) => _ = test_pods::create(facts, assessed, &pod, writes),
    }
}
