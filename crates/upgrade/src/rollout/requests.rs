//! Which of a person's [requests](crate::asked) are in force. One that is not understood gets a note.

use gpu_driver_api::{Request, RolloutPhase};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::asked::{Asked, if_set, quoted};
use crate::outcome::Report;
use crate::roster::Roster;

pub(super) struct InForce {
    pub(super) pause: bool,
    pub(super) expedite: bool,
    pub(super) abort: bool,
}

/// Records the requests in `report.rollout`, which must hold the records from before.
pub(super) fn update(roster: Roster, queue: &[usize], report: &mut Report) -> InForce {
    let (release, keys) = (roster.release, roster.keys());
    let (expedite, abort) = (report.rollout.expedite.take(), report.rollout.abort.take());
    report.rollout.pause = pause(roster, report);
    report.rollout.expedite =
        for_one_rollout(roster, &keys.expedite, release.expedite, expedite, true, report);
    report.rollout.abort = for_one_rollout(roster, &keys.abort, release.abort, abort, false, report);
    note_misnamed_nodes(roster, queue, report);

    let rollout = &report.rollout;
    let [pause, expedite, abort] = [&rollout.pause, &rollout.expedite, &rollout.abort].map(|request| {
        let request = request.as_ref().filter(|it| it.rollout.is_none() || it.rollout == rollout.id)?;
        let until = request.until.as_ref().map(|until| until.0);
        until.is_none_or(|until| roster.now < until).then_some(until)
    });
    report.wake(pause.flatten());
    report.wake(expedite.flatten());
    InForce { pause: pause.is_some(), expedite: expedite.is_some(), abort: abort.is_some() }
}

/// A pause outlasts its rollout. One that is not understood pauses too: that does the least harm.
fn pause(roster: Roster, report: &mut Report) -> Option<Request> {
    let value = if_set(roster.release.pause)?;
    let Some(asked) = Asked::read(value, roster.now).filter(|asked| asked.rollout.is_none()) else {
        report.notes.push(format!(
            "annotation {}: {} is not understood, so the pause has no end; write true, a duration such as 2h, \
             or a time such as 2026-01-31T06:00:00Z",
            roster.keys().pause,
            quoted(value)
        ));
        return Some(Request::default());
    };
    let before = report.rollout.pause.take().filter(|before| before.value.as_deref() == Some(value));
    before.or_else(|| Some(asked.record(value, None)))
}

/// Ties a value to the first rollout that it can mean, so that it does nothing to a later one.
fn for_one_rollout(
    roster: Roster,
    key: &str,
    value: Option<&str>,
    before: Option<Request>,
    may_have_end: bool,
    report: &mut Report,
) -> Option<Request> {
    let value = if_set(value)?;
    let (rollout, notes) = (&report.rollout, &mut report.notes);
    let id = rollout.id.as_deref().unwrap_or_default();
    let mut note = |problem: &str| notes.push(format!("annotation {key}: {} {problem}", quoted(value)));
    let asked = Asked::read(value, roster.now).filter(|asked| may_have_end || asked.until.is_none());
    let meant = asked.filter(|asked| asked.means(Some(id), rollout.version.as_deref()));
    if let Some(before) = before.filter(|before| before.value.as_deref() == Some(value)) {
        let is_over = matches!(rollout.phase, Some(RolloutPhase::Complete));
        if meant.is_some() && before.rollout != rollout.id && !is_over {
            note(&format!("was for an earlier rollout; remove it, or write {id} for this one"));
        }
        return Some(before);
    }
    if meant.is_none() {
        let end = if may_have_end { ", and then a duration such as 2h if it is to end early" } else { "" };
        note(&format!("does not name this rollout; write true or {id}{end}"));
    }
    Some(meant?.record(value, Some(rollout)))
}

/// Ends the requests that were for a rollout which is complete. It keeps its ID, and nodes may yet be upgraded
/// under that.
pub(super) fn end_with_rollout(roster: Roster, report: &mut Report) {
    let now = Timestamp::from_second(roster.now.as_second()).unwrap_or(roster.now);
    let rollout = &mut report.rollout;
    for request in [&mut rollout.expedite, &mut rollout.abort].into_iter().flatten() {
        if request.until.as_ref().is_none_or(|until| now < until.0) {
            request.until = Some(Time(now));
        }
    }
    if rollout.abort.as_ref().is_some_and(|abort| abort.rollout == rollout.id) {
        let key = &roster.keys().abort;
        let remedy = "remove it, and change the spec to go back";
        report.notes.push(format!("annotation {key}: the rollout was complete before it came; {remedy}"));
    }
}

fn note_misnamed_nodes(roster: Roster, queue: &[usize], report: &mut Report) {
    // A rollout that is not stored yet has no ID that anybody could know.
    let Some(id) = roster.release.current().and_then(|rollout| rollout.id.as_deref()) else { return };
    let mut misnamed = roster.of(queue).filter_map(|entry| Some((&entry.name, entry.misnamed.as_deref()?)));
    if let Some((node, value)) = misnamed.next() {
        let (key, value) = (&roster.keys().next, quoted(value));
        let problem = format!("{value} does not name this rollout; write true or {id}");
        report.notes.push(format!("annotation {key} of node {node}: {problem}"));
    }
}
