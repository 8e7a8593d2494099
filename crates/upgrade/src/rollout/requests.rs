//! Which of a person's [requests](crate::asked) are in force. One that is not understood gets a note.

use gpu_driver_api::{Request, RolloutPhase};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use crate::asked::{Asked, if_set, quoted};
use crate::context::Context;
use crate::fleet::MemberIndex;
use crate::outcome::Plan;

pub(super) struct InForce {
    pub(super) pause: bool,
    pub(super) expedite: bool,
    pub(super) abort: bool,
}

/// Records the requests in `plan.rollout`, which must hold the records from before.
pub(super) fn update(cx: Context, queue: &[MemberIndex], plan: &mut Plan) -> InForce {
    let (release, keys) = (&cx.fleet.release, cx.keys());
    let (expedite, abort) = (plan.rollout.expedite.take(), plan.rollout.abort.take());
    plan.rollout.pause = pause(cx, plan);
    plan.rollout.expedite = for_one_rollout(cx, &keys.expedite, release.expedite, expedite, true, plan);
    plan.rollout.abort = for_one_rollout(cx, &keys.abort, release.abort, abort, false, plan);
    note_misnamed_nodes(cx, queue, plan);

    let rollout = &plan.rollout;
    let [pause, expedite, abort] = [&rollout.pause, &rollout.expedite, &rollout.abort].map(|request| {
        let request = request.as_ref().filter(|it| it.rollout.is_none() || it.rollout == rollout.id)?;
        let until = request.until.as_ref().map(|until| until.0);
        until.is_none_or(|until| cx.now < until).then_some(until)
    });
    plan.wake(pause.flatten());
    plan.wake(expedite.flatten());
    InForce { pause: pause.is_some(), expedite: expedite.is_some(), abort: abort.is_some() }
}

/// A pause outlasts its rollout. One that is not understood pauses too: that does the least harm.
fn pause(cx: Context, plan: &mut Plan) -> Option<Request> {
    let value = if_set(cx.fleet.release.pause)?;
    let Some(asked) = Asked::read(value, cx.now).filter(|asked| asked.rollout.is_none()) else {
        plan.notes.push(format!(
            "annotation {}: {} is not understood, so the pause has no end; write true, a duration such as 2h, \
             or a time such as 2026-01-31T06:00:00Z",
            cx.keys().pause,
            quoted(value)
        ));
        return Some(Request::default());
    };
    let before = plan.rollout.pause.take().filter(|before| before.value.as_deref() == Some(value));
    before.or_else(|| Some(asked.record(value, None)))
}

/// Ties a value to the first rollout that it can mean, so that it does nothing to a later one.
fn for_one_rollout(
    cx: Context,
    key: &str,
    value: Option<&str>,
    before: Option<Request>,
    may_have_end: bool,
    plan: &mut Plan,
) -> Option<Request> {
    let value = if_set(value)?;
    let (rollout, notes) = (&plan.rollout, &mut plan.notes);
    let id = rollout.id.as_deref().unwrap_or_default();
    let mut note = |problem: &str| notes.push(format!("annotation {key}: {} {problem}", quoted(value)));
    let asked = Asked::read(value, cx.now).filter(|asked| may_have_end || asked.until.is_none());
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
pub(super) fn end_with_rollout(cx: Context, plan: &mut Plan) {
    let now = Timestamp::from_second(cx.now.as_second()).unwrap_or(cx.now);
    let rollout = &mut plan.rollout;
    for request in [&mut rollout.expedite, &mut rollout.abort].into_iter().flatten() {
        if request.until.as_ref().is_none_or(|until| now < until.0) {
            request.until = Some(Time(now));
        }
    }
    if rollout.abort.as_ref().is_some_and(|abort| abort.rollout == rollout.id) {
        let key = &cx.keys().abort;
        let remedy = "remove it, and change the spec to go back";
        plan.notes.push(format!("annotation {key}: the rollout was complete before it came; {remedy}"));
    }
}

fn note_misnamed_nodes(cx: Context, queue: &[MemberIndex], plan: &mut Plan) {
    // A rollout that is not stored yet has no ID that anybody could know.
    let Some(id) = cx.fleet.release.current().and_then(|rollout| rollout.id.as_deref()) else { return };
    let mut misnamed = queue.iter().map(|index| cx.fleet.member(*index)).filter_map(|member| {
        Some((&member.node.name, member.standing.next.as_deref().filter(|_| !cx.goes_next(member))?))
    });
    if let Some((node, value)) = misnamed.next() {
        let (key, value) = (&cx.keys().next, quoted(value));
        let problem = format!("{value} does not name this rollout; write true or {id}");
        plan.notes.push(format!("annotation {key} of node {node}: {problem}"));
    }
}

/// Moves the nodes that a person has named to the front of the queue.
pub(crate) fn put_named_first(cx: Context, queue: &mut [MemberIndex]) {
    let goes_next = |index: &MemberIndex| cx.goes_next(cx.fleet.member(*index));
    if queue.iter().any(goes_next) {
        queue.sort_by_cached_key(|index| !goes_next(index));
    }
}
