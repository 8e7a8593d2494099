//! Which step a sick node gets: the least that its fault calls for, and more than any that it has had of late.

use gpu_driver_api::Remedy;
use jiff::{SignedDuration, Timestamp};

use super::health::{self, Fault, Source};
use super::requests;
use crate::context::Context;
use crate::fleet::Member;
use crate::log::LogEntry;
use crate::task::Task;

/// The step that the node is due, whatever the breaker says.
pub(crate) fn next_step<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<Remedy> {
    // A monitor's warning, as of heat, passes by itself.
    let is_warning = |it: &Fault| it.source == Source::Monitor && it.remedy == Remedy::Inspect;
    let called_for = || health::fault(cx, member).filter(|it| !is_warning(it)).map(|it| it.remedy);
    if let Ok(Some(least)) = requests::repair(member.node) {
        // The person has seen to whatever needed one.
        return Some(called_for().map_or(least, |remedy| remedy.min(Remedy::Reboot).max(least)));
    }
    let progress = member.standing.progress.as_deref().filter(|_| member.standing.is_admitted());
    if let Some(progress) = progress.filter(|it| !it.tasks.is_empty() || !it.has_first_driver()) {
        return progress.next_repair;
    }
    let called_for = called_for().filter(|_| cx.policy.repair.is_automatic)?;
    Some(beyond_those_tried(cx, member, called_for))
}

/// [`Remedy::Inspect`] once the node has had its tries.
pub(crate) fn beyond_those_tried(cx: Context, member: &Member, least: Remedy) -> Remedy {
    let tried = tried(&LogEntry::all(member.node), cx.now);
    match tried.iter().max() {
        _ if tried.len() >= cx.policy.repair.max_attempts => Remedy::Inspect,
        None => least,
        Some(Remedy::RestartPlugin) => least.max(Remedy::Reset),
        Some(Remedy::Reset) => least.max(Remedy::Reboot),
        Some(_) => Remedy::Inspect,
    }
}

/// The steps that count against a node: the recent ones since a person last asked for a repair.
fn tried(log: &[LogEntry], now: Timestamp) -> Vec<Remedy> {
    let since_asked = log.iter().position(|entry| entry.was_asked_for).map_or(log.len(), |at| at + 1);
    let recent = |entry: &LogEntry| {
        let age = now.duration_since(entry.started) - SignedDuration::from_secs(entry.seconds.into());
        let steps = entry.tasks.iter().filter_map(Task::remedy);
        steps.filter(|step| age < remembered_for(*step)).collect::<Vec<_>>()
    };
    log[..since_asked].iter().flat_map(recent).collect()
}

/// An application's XID can cost a plugin restart every day, with nothing wrong with the GPU.
fn remembered_for(step: Remedy) -> SignedDuration {
    SignedDuration::from_hours(if step == Remedy::RestartPlugin { 1 } else { 24 })
}
