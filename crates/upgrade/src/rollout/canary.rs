//! Canaries: the few nodes that get a new driver first, and must run it well before the others do.

use std::collections::BTreeSet;

use gpu_driver_api::{Reason, Rollout, RolloutPhase};
use gpu_driver_model::Phase;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::gate::OnlyCanaries;
use crate::context::Context;
use crate::fleet::{Member, MemberIndex, Need};
use crate::outcome::Plan;
use crate::policy::{Canary, Mode};
use crate::progress::deadline;
use crate::together;

/// How the canaries of a rollout are doing.
pub(super) struct Canaries<'a> {
    /// The phase of the rollout, unless a failure stops it.
    pub(super) phase: RolloutPhase,
    /// A canary on which the new driver failed to come up, or came up and then went down.
    pub(super) with_bad_driver: Option<&'a Member<'a>>,
    /// A canary whose upgrade has failed for any reason, such as a pod that cannot be evicted.
    pub(super) failed: Option<&'a Member<'a>>,
    /// There is no canary, for want of a node with the labels that the policy asks for.
    none_matches: bool,
}

/// Chooses the canaries, judges them, and records both in `plan.rollout`. Gives `None` if the policy has no
/// canaries or they passed in an earlier plan.
pub(super) fn update<'a>(
    cx: Context<'_, 'a>,
    queue: &[MemberIndex],
    plan: &mut Plan,
) -> Option<Canaries<'a>> {
    let settings = cx.policy.canary.as_ref()?;
    if cx.policy.mode != Mode::Automatic || plan.rollout.canaries_passed == Some(true) {
        return None;
    }
    let chosen = choose(cx, settings, queue, plan.rollout.canaries.as_deref().unwrap_or_default());
    let was_soaking = plan.rollout.soaking_since.is_some();
    let is_down = |member: &Member| went_down_after_upgrade(member, was_soaking);

    // While a canary is down the record is left alone: `soaking_since` is the only proof that it had been up.
    let phase = if chosen.iter().any(|member| is_down(member)) {
        RolloutPhase::Progressing
    } else {
        advance(cx, settings, &chosen, plan)
    };
    Some(Canaries {
        phase,
        none_matches: chosen.is_empty() && !settings.selector.is_empty() && !cx.fleet.is_settling(),
        with_bad_driver: chosen.iter().copied().find(|member| member.new_driver_failed() || is_down(member)),
        failed: chosen.iter().copied().find(|member| member.standing.is_failed()),
    })
}

/// Only canaries that the caller has stored may start. Otherwise a crash could forget which nodes they
/// were, and more would be chosen.
pub(super) fn admissible<'a>(
    cx: Context<'_, 'a>,
    canaries: &Canaries,
    rollout: &Rollout,
) -> OnlyCanaries<'a> {
    let stored = cx.fleet.release.stored.filter(|stored| stored.id == rollout.id);
    let names = stored.and_then(|stored| stored.canaries.as_deref()).unwrap_or_default();
    let others_wait_for = match canaries.phase {
        RolloutPhase::AwaitingPromotion => Reason::AwaitingPromotion,
        _ if canaries.none_matches => Reason::NoCanary,
        _ => Reason::WaitingForCanary,
    };
    OnlyCanaries { names: names.iter().map(String::as_str).collect(), others_wait_for }
}

/// The canaries: those chosen `before` that can still serve, and those that a person has named to go next.
/// Then, of the nodes that the selector matches, one for each pool that has none, and more from the front of the
/// queue up to the policy's number.
fn choose<'a>(
    cx: Context<'_, 'a>,
    settings: &Canary,
    queue: &[MemberIndex],
    before: &[String],
) -> Vec<&'a Member<'a>> {
    let fleet = cx.fleet;
    let still_known =
        before.iter().filter_map(|name| fleet.find(name)).filter(|it| !is_passed_over(cx, *it, queue));
    let qualifies = |member: &Member| settings.selector.matches(&member.node.labels) || cx.goes_next(member);
    let stays = |member: &Member| {
        let has_started = member.need == Need::None || member.admitting || member.standing.is_admitted();
        stays_canary(member) && (has_started || qualifies(member))
    };
    let mut chosen: BTreeSet<_> = still_known.filter(|index| stays(fleet.member(*index))).collect();

    let candidates = queue
        .iter()
        .copied()
        .filter(|index| can_become_canary(fleet.member(*index)) && qualifies(fleet.member(*index)));
    chosen.extend(candidates.clone().take_while(|index| cx.goes_next(fleet.member(*index))));
    let mut covered_pools: BTreeSet<_> = chosen.iter().map(|index| fleet.member(*index).pool).collect();
    chosen.extend(candidates.clone().filter(|index| covered_pools.insert(fleet.member(*index).pool)));

    // DaemonSets are updated one by one. Filling up now would use the places of pools that are still to come.
    if !fleet.is_settling() {
        let wanted = settings.nodes.of(fleet.members.len());
        for index in candidates {
            if chosen.len() >= wanted {
                break;
            }
            chosen.insert(index);
        }
    }
    together::add_mates(cx, queue, &mut chosen);
    chosen.into_iter().map(|index| fleet.member(index)).collect()
}

/// Whether a canary has dropped out of the queue before it started, as when a pod that cannot be evicted has come.
fn is_passed_over(cx: Context, index: MemberIndex, queue: &[MemberIndex]) -> bool {
    let member = cx.fleet.member(index);
    let is_due = member.awaits_new_driver() && !member.has_slot() && !member.spares_jobs();
    is_due && cx.fleet.hold.is_none() && !queue.contains(&index) && !cx.fleet.is_settling()
}

fn can_become_canary(member: &Member) -> bool {
    member.awaits_new_driver() && !member.settling
}

/// A canary that already has the new driver stays one even if it goes down: that driver may be the cause.
fn stays_canary(member: &Member) -> bool {
    !member.pool.is_empty()
        && !member.standing.being_removed
        && (member.need == Need::None || member.takes_part_in_rollout())
}

/// Whether a canary finished its upgrade, and its driver pod has stopped being ready since. A pod that is
/// merely starting has not restarted, and cannot have been seen ready by a soak.
fn went_down_after_upgrade(member: &Member, was_soaking: bool) -> bool {
    let has_finished = member.need == Need::None && !member.settling && !member.standing.is_admitted();
    let Some(pod) = member.live_pod() else { return false };
    let has_restarted = pod.driver.as_ref().is_some_and(|driver| driver.restarts > 0);
    has_finished && pod.phase == Phase::Running && !pod.ready && (was_soaking || has_restarted)
}

/// Takes the canaries through their stages: upgrade, soak, and promotion by a person if the policy wants it.
fn advance(cx: Context, settings: &Canary, chosen: &[&Member], plan: &mut Plan) -> RolloutPhase {
    let names: Vec<_> = chosen.iter().map(|member| member.node.name.clone()).collect();
    plan.rollout.canaries = (!names.is_empty()).then_some(names);
    // Time spent halted does not count as soaking.
    if plan.rollout.phase == Some(RolloutPhase::Halted) {
        plan.rollout.soaking_since = None;
    }
    let all_upgraded = chosen.iter().all(|member| {
        member.is_upgraded() && !member.node.not_ready && cx.raised_in_service(member).is_none()
    });
    if chosen.is_empty() || !all_upgraded {
        plan.rollout.soaking_since = None;
        return RolloutPhase::Canary;
    }
    if soak(cx, settings, plan) {
        return RolloutPhase::Soaking;
    }
    let is_promoted = cx.fleet.release.promote == plan.rollout.id.as_deref();
    let is_left_to_upgrade = |member: &Member| member.awaits_new_driver() || member.awaits_proven_driver();
    if settings.manual && !is_promoted && cx.fleet.members.iter().any(is_left_to_upgrade) {
        return RolloutPhase::AwaitingPromotion;
    }
    plan.rollout.canaries_passed = Some(true);
    RolloutPhase::Progressing
}

/// Starts the soak if it has not begun, and says whether it is still running.
fn soak(cx: Context, settings: &Canary, plan: &mut Plan) -> bool {
    // Status keeps whole seconds; rounding up never shortens the soak.
    let next_second = Timestamp::from_second(cx.now.as_second() + 1).unwrap_or(cx.now);
    let since = plan.rollout.soaking_since.get_or_insert(Time(next_second)).0;
    let end = deadline(since, settings.soak);
    let is_running = settings.soak.is_some() && end.is_none_or(|end| cx.now < end);
    if is_running {
        plan.wake(end);
    }
    is_running
}
