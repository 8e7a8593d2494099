//! A node's [`Entry`]. What the policy has no use for is left out, so that a change of it costs nothing.

use std::sync::Arc;

use gpu_driver_api::{Order, Reason, UpgradeState};
use gpu_driver_model::{Phase, Pod};

use super::place::{Alone, alone, why_left_out};
use super::{ailments, first_install, idle, in_service, together};
use crate::context::Context;
use crate::entry::{Canary, Driver, Entry, Harm, Load, Place, Slot, Waiting};
use crate::fleet::Member;
use crate::maintenance::{self, health};
use crate::next::Next;
use crate::outcome::Action;
use crate::progress::Progress;
use crate::trail;
use crate::work::{Need, Pull, Work};

pub(crate) fn describe<'a>(cx: Context<'_, 'a>, name: &Arc<str>, member: &Member<'a>) -> Entry {
    let alone = alone(cx, member);
    let next = if let Alone::Started(next) = &alone { Some(next) } else { None };
    let load = load(cx, member, matches!(alone, Alone::Waiting(None)));
    let mate = together::mate(cx, member, next).map(Box::new);
    let place = match &alone {
        Alone::Unknown(_) => Place::Unknown,
        Alone::Done => Place::Done,
        Alone::Broken(_) => Place::Broken,
        Alone::Waiting(obstacle) => Place::Waiting(waiting(cx, member, obstacle.as_ref())),
        Alone::Starting => Place::Starting,
        Alone::Started(next) => Place::Started {
            resumes: next.resumes,
            evicts: matches!(next.action, Some(Action::Evict(_)))
                && (mate.is_some() || !load.jobs.is_empty()),
            harm: harm(cx, member),
        },
    };
    let goes_next = cx.goes_next(member);
    let driver = driver(cx, member, place == Place::Broken);
    let mut slot = slot(cx, member, next);
    slot.is_unavailable |= driver.is_down || place == Place::Broken;
    Entry {
        name: name.clone(),
        uid: member.node.uid.as_str().into(),
        has_group: together::known_group(cx, member).is_some(),
        place,
        pool: member.pool.into(),
        settling: member.settling,
        backing_off: member.backing_off,
        goes_next,
        misnamed: member.standing.next.clone().filter(|_| !goes_next),
        slot,
        driver,
        load,
        mate,
        taken: member.standing.tasks().map(|it| it.task.clone()).collect(),
        due: member.due.tasks().collect(),
    }
}

fn harm(cx: Context, member: &Member) -> Harm {
    use UpgradeState::{CordonRequired, DrainRequired, Failed, PodDeletionRequired, WaitForJobsRequired};
    let is_emptying = matches!(
        member.standing.state,
        Some(CordonRequired | WaitForJobsRequired | PodDeletionRequired | DrainRequired | Failed)
    );
    let has_its_driver =
        member.standing.progress.as_ref().is_some_and(|it| it.is_untouched() && !it.driver_failed());
    if !is_emptying || !has_its_driver || !member.has_work() || cx.is_named(member) {
        Harm::Committed
    } else if trail::evicted(member).is_empty() {
        Harm::Nothing
    } else {
        Harm::Pods
    }
}

fn waiting<'a>(cx: Context<'_, 'a>, member: &Member<'a>, obstacle: Option<&Next>) -> Waiting {
    let prepares = cx.policy.pre_pull && cx.work(member).any(Work::can_be_prepared);
    let preparation = match member.pull {
        Pull::NotStarted => Pull::NotStarted,
        Pull::Pulling => Pull::Pulling,
        Pull::Failed(_) => Pull::Failed(""),
        Pull::AwaitsBuilder(_) => Pull::AwaitsBuilder(""),
        Pull::BuildFailed(..) => Pull::BuildFailed("", ""),
        Pull::Done => Pull::Done,
    };
    Waiting {
        obstacle: obstacle.map(|next| next.wait.reason),
        stand_in: first_install::stand_in(cx, member).filter(|_| why_left_out(cx, member).is_none()),
        preparation: prepares.then_some(preparation),
        can_discard: first_install::pod_to_discard(cx, member).is_some(),
        is_faulty: ailments::sends_last(cx, member),
        patience: idle::patience(cx, member),
        is_gathering: maintenance::gathers_until(cx, member).is_some(),
    }
}

fn slot<'a>(cx: Context<'_, 'a>, member: &Member<'a>, next: Option<&Next>) -> Slot {
    let (node, standing) = (member.node, member.standing);
    let stays_cordoned = node.unschedulable && node.annotations.get(&cx.keys().cordon) != Some("false");
    Slot {
        is_counted: (!standing.unknown_state || standing.is_admitted()) && !member.is_given_up(),
        is_admitted: standing.is_admitted(),
        admitting: member.admitting,
        is_failed: standing.is_failed(),
        is_unavailable: member.is_unavailable(),
        is_sick: health::is_sick(cx, member),
        is_driverless: member.is_driverless(),
        is_for_maintenance: standing.is_admitted() && member.is_beside_rollout(),
        returns: !stays_cordoned && !node.not_ready,
        is_unserved: cx.policy.is_paced() && is_unserved(member, next),
        domain: cx.policy.topology.as_ref().and_then(|(key, _)| node.labels.get(key)).map(Into::into),
    }
}

/// Whether it is out of service, and waits for a write of ours or for a pod to reach its kubelet. A node whose own
/// writes are refused, or that is down, is not waiting for its turn at the control plane.
fn is_unserved(member: &Member, next: Option<&Next>) -> bool {
    let Some(next) = next else { return member.admitting };
    let lacks_pod =
        member.driver_pod.map_or(!member.is_driverless(), |pod| pod.unscheduled || pod.awaits_kubelet)
            || member.lacks_other_pods;
    let is_moving = matches!(next.wait.reason, Reason::Evicting | Reason::Restarting | Reason::Validating);
    let is_sick = member.backing_off || member.node.not_ready || member.standing.is_failed();
    is_moving && !is_sick && (next.action.is_some() || lacks_pod)
}

fn driver<'a>(cx: Context<'_, 'a>, member: &Member<'a>, is_broken: bool) -> Driver {
    let canary = canary(cx, member);
    let is_to_blame = member.new_driver_failed() || cx.stays_failed(member);
    let progress = member.standing.progress.as_deref().filter(|_| member.standing.is_admitted());
    let was_released = in_service::release_record(cx, member).is_some();
    let is_up = !in_service::is_down(member);
    let failure = match member.driver_pod {
        _ if !is_to_blame && !canary.is_some_and(|it| it.is_down) => String::new(),
        Some(pod) if !pod.ready && !member.has_failed_in_service() => pod.why_not_ready(),
        _ => member.standing.progress.as_deref().map(failed_check).unwrap_or_default(),
    };
    Driver {
        is_current: member.need == Need::None,
        awaits_new: member.awaits_new_driver(),
        awaits_proven: member.awaits_proven_driver(),
        is_upgraded: member.is_upgraded() && !is_broken,
        keeps_its_driver: member.keeps_its_driver,
        is_leaving: member.need == Need::Move && member.pool.is_empty() && !member.settling,
        was_given_new: was_released
            || (progress.is_some_and(|it| !it.has_first_driver() && !it.is_maintenance_only())
                && !member.pool.is_empty()),
        is_well: cx.has_new_driver(member)
            && !member.is_driverless()
            && is_up
            && !is_broken
            && !member.standing.is_admitted(),
        is_down: was_released && !is_up,
        is_set_aside: member.standing.being_removed || (member.node.unschedulable && !member.has_slot()),
        is_node_down: member.node.not_ready,
        was_faulty: progress.is_some_and(|it| !it.ailments.is_empty()),
        takes_part: member.takes_part_in_rollout(),
        is_skipped: member.standing.skip,
        can_stand_trial: member.takes_part_in_rollout() && !first_install::is_stuck(cx, member),
        install_failed: first_install::failure(cx, member).is_some(),
        is_to_blame,
        failure: failure.into(),
        canary,
    }
}

/// The rollback clears the node's own record, so the rollout's message is where this is kept.
fn failed_check(progress: &Progress) -> String {
    let of_test = progress.tests.as_ref().and_then(|tests| tests.latest.as_ref()?.failure.clone());
    match (progress.failure, of_test, progress.gpus) {
        (Some(Reason::TestFailed), Some(failure), _) => failure,
        (Some(Reason::GpusMissing), _, Some(before)) => format!("not all of its {before} GPUs came back"),
        (Some(Reason::FailedInService), ..) => progress.cause.clone(),
        (Some(Reason::NodeUnhealthy), ..) => "one of validation.unhealthyConditions showed a fault".into(),
        (Some(Reason::MigFailed), ..) => "its MIG layout was not applied".into(),
        _ => "validation did not pass".into(),
    }
}

fn canary<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Canary> {
    let (settings, standing, pod) = (cx.policy.canary.as_ref()?, member.standing, member.live_pod());
    let has_finished = member.need == Need::None && !member.settling && !standing.is_admitted();
    let is_down = has_finished && pod.is_some_and(|pod| pod.phase == Phase::Running && !pod.ready);
    (!member.is_driverless()).then(|| Canary {
        matches_selector: settings.selector.matches(&member.node.labels),
        // One that already has the new driver stays one even if it goes down: that driver may be the cause.
        can_stay: !member.pool.is_empty()
            && !standing.being_removed
            && !member.is_given_up()
            && (member.need == Need::None || member.takes_part_in_rollout()),
        spares_jobs: cx.spares_jobs(member),
        is_down,
        has_restarted: is_down && pod.and_then(|pod| pod.driver.as_ref()).is_some_and(|it| it.restarts > 0),
    })
}

fn load<'a>(cx: Context<'_, 'a>, member: &Member<'a>, can_queue: bool) -> Load {
    match cx.policy.order {
        Order::IdleFirst if can_queue => Load { gpu_pods: cx.device_pods(member).count(), ..Load::default() },
        Order::ByJob => {
            let is_emptied = (can_queue || member.has_slot()) && cx.must_be_emptied(member);
            let at_stake = || {
                cx.device_pods(member).filter(|pod| is_emptied && !pod.terminating && !pod.is_placeholder())
            };
            let jobs = at_stake().filter_map(|pod| pod.job(&cx.policy.job_labels));
            let down = cx.device_pods(member).filter(|pod| member.has_slot() || !pod.ready);
            Load {
                gpu_pods: 0,
                is_busy: at_stake().next().is_some(),
                jobs: jobs.map(|job| job.to_string().into()).collect(),
                replicas_at_stake: at_stake().filter_map(Pod::replica_of).collect(),
                replicas_down: down.filter_map(Pod::replica_of).collect(),
            }
        }
        _ => Load::default(),
    }
}
