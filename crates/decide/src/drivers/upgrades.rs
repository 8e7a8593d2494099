//! Handing each driver's nodes to the state machine in `gpu-driver-upgrade`, and turning its steps into writes.

use std::collections::HashSet;
use std::sync::Arc;

use gpu_driver_api::{Reason, Rollout, UpgradeState, keys};
use gpu_driver_upgrade::{Action, Fleet, Hold, Member, Need, Pull, Step, Tally, Wait, plan};

use super::assessment::AssessedNode;
use super::driver::Driver;
use super::facts::Facts;
use super::index::DriverIndex;
use super::new_pods::NewPods;
use super::{pre_pull, test_pods, trial};
use crate::decision::{Decision, Origin, Target, Write};
use crate::store::plugin_of;

/// What the state machine made of one driver's nodes.
pub(crate) struct Upgrade<'a> {
    pub(crate) nodes: Vec<AssessedNode<'a>>,
    /// One for every node that is not done, also for causes that are not the state machine's.
    pub(crate) waits: Vec<Wait>,
    pub(crate) tally: Tally,
    pub(crate) rollout: Rollout,
    /// What a person has asked for that is not done.
    pub(crate) notes: Vec<String>,
    /// The pause or the windows, if they hold restarts on its nodes.
    pub(crate) closed: Option<Reason>,
    /// Why none of its nodes may start.
    pub(crate) hold: Option<Hold>,
    /// What admission says to the pod that some of its nodes need.
    pub(crate) refused_pod: Option<Hold>,
    /// Whether a failed node is about to go on, so that the tally is already out of date.
    pub(crate) is_recovering: bool,
}

impl<'a> Upgrade<'a> {
    /// The nodes that are not done, each with what it waits for.
    pub(crate) fn waiting_nodes(&self) -> impl Iterator<Item = (AssessedNode<'a>, &Wait)> {
        self.waits.iter().map(|wait| (self.nodes[wait.member], wait))
    }
}

/// Takes the next step on each of a driver's nodes. `cannot_create` says why a DaemonSet or a companion
/// that some of them need cannot be created.
pub(super) fn advance<'a>(
    facts: Facts<'a>,
    index: DriverIndex,
    nodes: Vec<AssessedNode<'a>>,
    cannot_create: Option<&Hold>,
    decision: &mut Decision,
) -> Upgrade<'a> {
    let driver = &facts.catalog.drivers[index];
    let hold = driver.fault.clone().or_else(|| refused_daemon_set(facts, index));
    let new_pods = NewPods::new(facts, index, &nodes);
    decision.dry_runs.extend(new_pods.dry_runs());
    let mut members = Vec::with_capacity(nodes.len());
    for &assessed in &nodes {
        let mut member = member(facts, assessed, decision);
        member.hold = member.hold.or_else(|| new_pods.hold(assessed));
        if member.settling && hold.is_some() && keeps_refused_daemon_set(facts, assessed) {
            member.settling = false;
        }
        if cannot_create.is_some() && assessed.assessment.destination.new_pool().is_some() {
            member.settling = false;
            member.hold = cannot_create;
        }
        if lacks_companion_for_new_pod(facts, assessed) {
            member.hold = member.hold.or(cannot_create);
        }
        // Without its pod selectors and checks, a node that has started cannot tell what to wait for, so it stands still.
        member.settling |= driver.has_unreadable_pod_selector && member.standing.is_admitted();
        members.push(member);
    }

    let plugins: Vec<_> =
        facts.store.component_outlines.iter().filter(|it| plugin_of(it).is_some()).collect();
    let mut fleet = Fleet::new(&members);
    fleet.claims = Some(&facts.store.claims);
    fleet.budgets = &facts.store.budgets;
    fleet.daemon_sets = &facts.store.outlines;
    fleet.plugins = &plugins;
    fleet.hold = hold.as_ref();
    fleet.release = driver.steered_release();
    // A ClusterPolicy without a driver keeps no record of when a pause began, so one for a time would never end.
    fleet.release.pause.take_if(|_| driver.kind.is_policy() && driver.is_retired() && nodes.is_empty());
    let plan = plan(&fleet, &driver.policy, facts.now);
    decision.wake(plan.wake_at);
    let is_recovering = plan.steps.iter().any(|step| {
        let has_failed = members[step.member].standing.is_failed()
            || plan.failed_installs.binary_search(&step.member).is_ok();
        has_failed && (step.takes_slot || matches!(step.action, Action::Replace(_) | Action::Discard(_)))
    });
    let uid: Arc<str> = driver.uid.as_str().into();
    for step in plan.steps {
        let assessed = nodes[step.member];
        let origin = Origin { driver: uid.clone(), new_pod: new_pods.template(assessed) };
        decision.origins.insert(assessed.node.name.clone(), origin);
        write_step(facts, driver, assessed, step, &mut decision.writes);
    }

    let mut waits = plan.waits;
    if let Some(fault) = hold.as_ref().filter(|_| driver.has_unreadable_pod_selector) {
        for wait in &mut waits {
            wait.reason = fault.reason;
            wait.detail.clone_from(&fault.detail);
        }
    }
    for (position, (assessed, member)) in nodes.iter().zip(&members).enumerate() {
        let is_in_upgrade = member.standing.is_admitted() || member.wants_upgrade() || member.admitting;
        if !is_in_upgrade
            && !assessed.assessment.is_ready()
            && plan.failed_installs.binary_search(&position).is_err()
        {
            let (reason, detail) = why_no_ready_driver(member);
            waits.push(Wait::new(position, reason, detail));
        }
    }
    report_unanswered_dry_runs(&new_pods, &nodes, &mut waits);
    report_failed_writes(facts, &nodes, &mut waits);
    report_stale_view(facts, &nodes, &mut waits);
    Upgrade {
        closed: plan.closed,
        tally: plan.tally,
        rollout: plan.rollout,
        notes: plan.notes,
        refused_pod: new_pods.refusal(),
        is_recovering,
        nodes,
        waits,
        hold,
    }
}

/// Why the API server does not take the new template of one of a driver's DaemonSets.
fn refused_daemon_set(facts: Facts, driver: DriverIndex) -> Option<Hold> {
    let mut unwritten = facts.catalog.daemon_sets_of(driver).filter(|it| it.replacement.is_some());
    unwritten.find_map(|daemon_set| facts.feedback.refusal(&Target::DaemonSet(daemon_set.name.clone())))
}

/// A DaemonSet that cannot be written stays as it is, so its nodes finish their upgrades against that.
fn keeps_refused_daemon_set(facts: Facts, assessed: AssessedNode) -> bool {
    let assessment = assessed.assessment;
    let Some(index) = assessment.due_daemon_set().filter(|index| assessment.source == Some(*index)) else {
        return false;
    };
    facts.feedback.objects.contains_key(&Target::DaemonSet(facts.catalog.daemon_sets[index].name.clone()))
}

fn lacks_companion_for_new_pod(facts: Facts, assessed: AssessedNode) -> bool {
    let assessment = assessed.assessment;
    let destination = assessment.due_daemon_set().map(|index| &facts.catalog.daemon_sets[index]);
    assessment.need() != Need::None && destination.is_some_and(|daemon_set| daemon_set.lacks_companion)
}

/// A node as the state machine wants it described.
fn member<'a>(facts: Facts<'a>, assessed: AssessedNode<'a>, decision: &mut Decision) -> Member<'a> {
    let AssessedNode { node, entry, assessment } = assessed;
    let destination = assessment.due_daemon_set().map(|index| &facts.catalog.daemon_sets[index]);
    let mut member = Member::with_driver_pod(
        node,
        &assessment.standing,
        &entry.pods,
        assessed.driver_pod(),
        assessment.need(),
    );
    member.pool = destination.map_or("", |daemon_set| &daemon_set.name);
    member.pull = destination.map_or(Pull::Done, |it| pre_pull::state(assessed, it, facts.now, decision));
    member.version = &assessment.trail.version;
    member.on_trial = destination.is_some_and(|daemon_set| daemon_set.is_on_trial());
    member.has_other_work = assessment.changes_plugin;
    let runs = assessed.driver_pod().and_then(|pod| pod.driver.as_ref()).map(|pod| &pod.workload);
    member.keeps_its_driver = match member.need {
        Need::None => assessment.changes_plugin,
        Need::Restart => runs == destination.map(|it| &it.workload),
        _ => false,
    };
    member.gpus = assessment.gpus;
    member.test_pods = &entry.own_pods;
    member.hold = assessment.hold.as_deref();
    member.settling = assessment.is_settling(facts.catalog);
    member.passed_fence = &entry.passed_fence;
    member.admitting = facts.feedback.admitting.contains(&node.name);
    member.backing_off = facts.feedback.nodes.get(&node.name).is_some_and(|failure| failure.backing_off);
    member
}

fn write_step(facts: Facts, driver: &Driver, assessed: AssessedNode, step: Step, writes: &mut Vec<Write>) {
    let node = assessed.node;
    match step.action {
        Action::Patch { patch: of_upgrade, detach, transition } => {
            let mut patch = assessed.assessment.patch.as_deref().cloned().unwrap_or_default();
            patch.merge(of_upgrade);
            assessed.assessment.trail.add_label(node, &mut patch);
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

/// Why a node that is in no upgrade has no ready driver.
fn why_no_ready_driver(member: &Member) -> (Reason, String) {
    if let Some(hold) = member.hold {
        return (hold.reason, hold.detail.clone());
    }
    if member.node.not_ready {
        return (Reason::NodeNotReady, String::new());
    }
    match member.driver_pod.and_then(|pod| Some((pod, pod.driver.as_deref()?))) {
        Some((pod, details)) if details.is_crash_looping() => {
            (Reason::DriverCrashLooping, pod.why_not_ready())
        }
        Some((pod, details)) if details.pull_failed => (Reason::ImagePullFailed, pod.why_not_ready()),
        Some((pod, details)) if pod.terminating || !details.trouble.is_empty() => {
            (Reason::DriverNotReady, pod.why_not_ready())
        }
        _ => (Reason::DriverNotReady, String::new()),
    }
}

/// A node whose writes keep failing waits for that, whatever the state machine says, and even if it needs no
/// upgrade. One that has failed its upgrade keeps its reason.
fn report_failed_writes(facts: Facts, nodes: &[AssessedNode], waits: &mut Vec<Wait>) {
    if facts.feedback.nodes.is_empty() {
        return;
    }
    let failure = |position: usize| facts.feedback.nodes.get(&nodes[position].node.name);
    let waiting: HashSet<_> = waits.iter().map(|wait| wait.member).collect();
    let others =
        (0..nodes.len()).filter(|position| !waiting.contains(position) && failure(*position).is_some());
    waits.extend(others.map(|position| Wait::new(position, Reason::WriteFailed, String::new())));
    for wait in waits {
        let Some(failure) = failure(wait.member) else { continue };
        wait.detail.clone_from(&failure.message);
        if nodes[wait.member].assessment.standing.state() != Some(UpgradeState::Failed) {
            wait.reason = failure.reason;
        }
    }
}

/// Only for the waits that the state machine takes to be under way, but whose writes the ledger holds back.
fn report_unanswered_dry_runs(new_pods: &NewPods, nodes: &[AssessedNode], waits: &mut [Wait]) {
    let under_way = [Reason::Evicting, Reason::Restarting, Reason::DriverNotReady];
    for wait in waits.iter_mut().filter(|wait| under_way.contains(&wait.reason)) {
        if let Some(unanswered) = new_pods.unanswered(nodes[wait.member]) {
            wait.reason = unanswered.reason;
            wait.detail.clone_from(&unanswered.detail);
        }
    }
}

/// Any other reason would rest on the very view that is in doubt.
fn report_stale_view(facts: Facts, nodes: &[AssessedNode], waits: &mut [Wait]) {
    let Some(cause) = &facts.feedback.stale_view else { return };
    for wait in waits.iter_mut().filter(|wait| !nodes[wait.member].assessment.standing.is_failed()) {
        wait.reason = Reason::StaleView;
        wait.detail.clone_from(cause);
    }
}
