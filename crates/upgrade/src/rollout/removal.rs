//! Taking the driver off nodes, by an edit of its selector or by retiring it. It is the same driver and the same
//! rollout, so this has canaries and promotions of its own.

use gpu_driver_api::{Reason, Removal, RolloutPhase};

use super::canary::soak;
use super::gate::OnlyCanaries;
use crate::outcome::Report;
use crate::policy::{Canary, Mode};
use crate::roster::Roster;

const NO_NODE_LEFT: &str = "the selector now matches none of its nodes, and no other driver takes them; correct it, \
    or run `kubectl gpu-driver promote` to take the driver off them all";

/// Which of the nodes that are to lose the driver may start, unless all may.
pub(super) fn update<'a>(
    roster: Roster<'a>,
    queue: &[usize],
    report: &mut Report,
) -> Option<OnlyCanaries<'a>> {
    let is_retired = roster.release.is_retired && roster.policy.canary.is_some();
    let (selector, rollout) =
        (if is_retired { "retired" } else { roster.release.selector }, &mut report.rollout);
    let stored = rollout.removal.take();
    let is_edited = is_retired
        || (!selector.is_empty() && rollout.selector.as_ref().is_some_and(|before| before != selector));
    if !is_edited || !roster.all().any(|entry| entry.driver.is_leaving) {
        let may_yet_lose_nodes = is_edited && roster.is_settling;
        if !selector.is_empty() && !may_yet_lose_nodes {
            rollout.selector = Some(selector.into());
        }
        return None;
    }
    let mut removal =
        stored.filter(|it| it.id.as_ref().is_some_and(|id| id.starts_with(selector))).unwrap_or_default();
    let id = removal.id.get_or_insert_with(|| format!("{selector}-{}", roster.now.as_second())).clone();
    removal.awaits = None;
    let leaves_no_node = !is_retired && roster.all().all(|entry| entry.pool.is_empty() && !entry.settling);
    let phase =
        if leaves_no_node && removal.confirmed.is_none() && !is_promoted(roster, id.clone(), &mut removal) {
            report.rollout.message.get_or_insert_with(|| NO_NODE_LEFT.into());
            Some(RolloutPhase::AwaitingPromotion)
        } else {
            removal.confirmed = leaves_no_node.then_some(true);
            let settings = roster.policy.canary.as_ref().filter(|_| roster.policy.mode == Mode::Automatic);
            settings.and_then(|settings| advance(roster, settings, queue, &id, &mut removal, report))
        };
    let is_unconfirmed = leaves_no_node && removal.confirmed.is_none();
    let has_no_canary = removal.canaries.is_none();
    report.rollout.removal = Some(removal);

    let phase = phase?;
    let has_stopped = matches!(report.rollout.phase, Some(RolloutPhase::Halted | RolloutPhase::RolledBack));
    if report.rollout.phase == Some(RolloutPhase::Progressing)
        || is_retired
        || (is_unconfirmed && !has_stopped)
    {
        report.rollout.phase = Some(phase);
    }
    let mut gate = OnlyCanaries::none(match phase {
        _ if is_unconfirmed => Reason::SelectsNoNode,
        RolloutPhase::AwaitingPromotion => Reason::AwaitingPromotion,
        _ if has_no_canary => Reason::NoCanary,
        _ => Reason::WaitingForCanary,
    });
    // As in a rollout, a canary starts only once it is stored.
    let stored = roster.release.stored.and_then(|it| it.removal.as_ref()).filter(|it| it.id == Some(id));
    gate.names.extend(stored.into_iter().flat_map(|it| it.canaries.iter().flatten()).map(String::as_str));
    Some(gate)
}

fn is_promoted(roster: Roster, value: String, removal: &mut Removal) -> bool {
    removal.awaits = Some(value).filter(|value| roster.release.promote != Some(value));
    removal.awaits.is_none()
}

/// The phase of the canaries, until they have passed. One that has lost its driver is no longer in the fleet.
fn advance(
    roster: Roster,
    settings: &Canary,
    queue: &[usize],
    id: &str,
    removal: &mut Removal,
    report: &mut Report,
) -> Option<RolloutPhase> {
    if removal.canaries_passed == Some(true) {
        return None;
    }
    let mut canaries = removal.canaries.take().unwrap_or_default();
    canaries.retain(|name| {
        roster.find(name).is_none_or(|it| queue.contains(&it) || roster.entries[it].has_slot())
    });
    let gone = canaries.iter().filter(|name| roster.find(name).is_none()).count();
    let wanted = settings.nodes.of(roster.entries.len() + gone).max(1);
    for entry in roster.of(queue).filter(|entry| entry.driver.is_leaving) {
        let qualifies = entry.driver.canary.is_some_and(|it| it.matches_selector) && canaries.len() < wanted;
        let has_mate = || {
            canaries
                .iter()
                .filter_map(|name| roster.find(name))
                .any(|it| roster.entries[it].group() == entry.group())
        };
        let is_wanted = qualifies || entry.goes_next || (entry.group().is_some() && has_mate());
        if is_wanted && !canaries.iter().any(|name| **name == *entry.name) {
            canaries.push(entry.name.to_string());
        }
    }
    let are_done = !canaries.is_empty() && gone == canaries.len();
    removal.canaries = (!canaries.is_empty()).then_some(canaries);
    if !are_done {
        removal.soaking_since = None;
        return Some(RolloutPhase::Canary);
    }
    if let Some(end) = soak(roster, settings, &mut removal.soaking_since) {
        report.wake(end);
        return Some(RolloutPhase::Soaking);
    }
    if settings.manual && !is_promoted(roster, format!("{id}-rest"), removal) {
        return Some(RolloutPhase::AwaitingPromotion);
    }
    removal.canaries_passed = Some(true);
    None
}
