//! Canaries: the few nodes that get a new driver first, and must run it well before the others do.

use std::collections::BTreeSet;

use gpu_driver_api::{Reason, Rollout, RolloutPhase};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::gate::OnlyCanaries;
use crate::entry::Entry;
use crate::group::Group;
use crate::outcome::Report;
use crate::policy::{Canary, Mode};
use crate::progress::deadline;
use crate::roster::Roster;

/// How the canaries of a rollout are doing.
pub(super) struct Canaries<'a> {
    /// The phase of the rollout, unless a failure stops it.
    pub(super) phase: RolloutPhase,
    /// A canary on which the new driver failed to come up, or came up and then went down.
    pub(super) with_bad_driver: Option<&'a Entry>,
    /// A canary whose upgrade has failed for any reason, such as a pod that cannot be evicted.
    pub(super) failed: Option<&'a Entry>,
    /// There is no canary, for want of a node with the labels that the policy asks for.
    none_matches: bool,
}

/// Chooses the canaries, judges them, and records both in `report.rollout`. Gives `None` if the policy has no
/// canaries or they passed in an earlier plan.
pub(super) fn update<'a>(
    roster: Roster<'a>,
    queue: &[usize],
    groups: &[Group],
    report: &mut Report,
) -> Option<Canaries<'a>> {
    let settings = roster.policy.canary.as_ref()?;
    if roster.policy.mode != Mode::Automatic || report.rollout.canaries_passed == Some(true) {
        return None;
    }
    let chosen =
        choose(roster, settings, queue, groups, report.rollout.canaries.as_deref().unwrap_or_default());
    let was_soaking = report.rollout.soaking_since.is_some();
    // A pod that is merely starting has not restarted, and cannot have been seen ready by a soak.
    let is_down =
        |entry: &Entry| entry.driver.canary.is_some_and(|it| it.is_down && (was_soaking || it.has_restarted));

    // While a canary is down the record is left alone: `soaking_since` is the only proof that it had been up.
    let phase = if chosen.iter().any(|entry| is_down(entry)) {
        RolloutPhase::Progressing
    } else {
        advance(roster, settings, &chosen, report)
    };
    Some(Canaries {
        phase,
        none_matches: chosen.is_empty() && !settings.selector.is_empty() && !roster.is_settling,
        with_bad_driver: chosen
            .iter()
            .copied()
            .find(|it| (it.driver.is_to_blame && !roster.is_excused(it)) || is_down(it)),
        failed: chosen.iter().copied().find(|it| it.slot.is_failed && !roster.is_excused(it)),
    })
}

/// Only canaries that the caller has stored may start. Otherwise a crash could forget which nodes they
/// were, and more would be chosen.
pub(super) fn admissible<'a>(roster: Roster<'a>, canaries: &Canaries, rollout: &Rollout) -> OnlyCanaries<'a> {
    let stored = roster.release.stored.filter(|stored| stored.id == rollout.id);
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
    roster: Roster<'a>,
    settings: &Canary,
    queue: &[usize],
    groups: &[Group],
    before: &[String],
) -> Vec<&'a Entry> {
    let entry = |node: usize| roster.entries[node];
    let qualifies =
        |entry: &Entry| entry.driver.canary.is_some_and(|it| it.matches_selector) || entry.goes_next;
    let stays = |node: &usize| {
        let entry = entry(*node);
        let has_started = entry.driver.is_current || entry.has_slot();
        entry.driver.canary.is_some_and(|it| it.can_stay)
            && (has_started || qualifies(entry))
            && !is_passed_over(roster, *node, queue)
    };
    let mut chosen: BTreeSet<_> = before.iter().filter_map(|name| roster.find(name)).filter(stays).collect();

    let can_become_one = |entry: &Entry| entry.driver.awaits_new && !entry.settling && qualifies(entry);
    let candidates = queue.iter().copied().filter(|node| can_become_one(entry(*node)));
    chosen.extend(candidates.clone().take_while(|node| entry(*node).goes_next));
    let mut covered_pools: BTreeSet<_> = chosen.iter().map(|node| &entry(*node).pool).collect();
    chosen.extend(candidates.clone().filter(|node| covered_pools.insert(&entry(*node).pool)));

    // DaemonSets are updated one by one. Filling up now would use the places of pools that are still to come.
    if !roster.is_settling {
        let wanted = settings.nodes.of(roster.entries.len());
        for node in candidates {
            if chosen.len() >= wanted {
                break;
            }
            chosen.insert(node);
        }
    }
    add_mates(roster, queue, groups, &mut chosen);
    chosen.into_iter().map(entry).collect()
}

/// A canary cannot finish without the rest of its group, so those are canaries too. So is a group that was
/// under way when the rollout began, since it would otherwise keep the slots that the canaries need.
fn add_mates(roster: Roster, queue: &[usize], groups: &[Group], canaries: &mut BTreeSet<usize>) {
    for group in groups {
        if group.has_begun(roster) || group.nodes.iter().any(|node| canaries.contains(node)) {
            canaries.extend(group.nodes.iter().filter(|node| queue.contains(node)));
        }
    }
}

/// Whether a canary has dropped out of the queue before it started, as when a pod that cannot be evicted has come.
fn is_passed_over(roster: Roster, node: usize, queue: &[usize]) -> bool {
    let entry = roster.entries[node];
    let spares_jobs = entry.driver.canary.is_some_and(|it| it.spares_jobs);
    let is_due = entry.driver.awaits_new && !entry.has_slot() && !spares_jobs;
    is_due && !roster.is_held && !roster.is_settling && !queue.contains(&node)
}

/// Takes the canaries through their stages: upgrade, soak, and promotion by a person if the policy wants it.
fn advance(roster: Roster, settings: &Canary, chosen: &[&Entry], report: &mut Report) -> RolloutPhase {
    let names: Vec<_> = chosen.iter().map(|entry| entry.name.to_string()).collect();
    report.rollout.canaries = (!names.is_empty()).then_some(names);
    // Time spent halted does not count as soaking.
    let stops_soak = report.rollout.phase == Some(RolloutPhase::Halted) && settings.soak.is_some();
    let all_upgraded = chosen.iter().all(|entry| entry.driver.is_well || roster.is_excused(entry));
    if chosen.is_empty() || !all_upgraded || stops_soak {
        report.rollout.soaking_since = None;
        return RolloutPhase::Canary;
    }
    if let Some(end) = soak(roster, settings, &mut report.rollout.soaking_since) {
        report.wake(end);
        return RolloutPhase::Soaking;
    }
    let is_promoted = roster.release.promote == report.rollout.id.as_deref();
    let is_left_to_upgrade = |entry: &Entry| entry.driver.awaits_new || entry.driver.awaits_proven;
    if settings.manual && !is_promoted && roster.all().any(is_left_to_upgrade) {
        return RolloutPhase::AwaitingPromotion;
    }
    report.rollout.canaries_passed = Some(true);
    RolloutPhase::Progressing
}

/// Starts a soak if it has not begun. While it runs, gives its end, if that is a time that can be told.
pub(super) fn soak(roster: Roster, settings: &Canary, since: &mut Option<Time>) -> Option<Option<Timestamp>> {
    // Status keeps whole seconds; rounding up never shortens the soak.
    let next_second = Timestamp::from_second(roster.now.as_second() + 1).unwrap_or(roster.now);
    let end = deadline(since.get_or_insert(Time(next_second)).0, settings.soak);
    (settings.soak.is_some() && end.is_none_or(|end| roster.now < end)).then_some(end)
}
