//! What a node's `together` group must know of it.

use gpu_driver_api::UpgradeState;
use gpu_driver_model::NodePatch;

use crate::context::Context;
use crate::entry::{Mate, Stage};
use crate::fleet::Member;
use crate::next::Next;
use crate::outcome::Action;
use crate::policy::Mode;
use crate::progress::deadline;
use crate::work::Need;

/// The value of a node's label or, while that is away, the one that it last had. GPU Feature Discovery's labels go
/// whenever it restarts. The skip label is how a person gives up on a node whose label is gone.
pub(super) fn known_group<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<&'a str> {
    let (key, node) = (cx.policy.together.as_ref().filter(|_| !member.is_driverless())?, member.node);
    let remembered = || node.annotations.get(&cx.keys().group)?.strip_prefix(key.as_str())?.strip_prefix('=');
    let recorded = || Some(&*member.standing.progress.as_ref()?.group);
    let earlier = || remembered().or_else(recorded).filter(|_| !member.standing.skip);
    node.labels.get(key).or_else(earlier).filter(|name| !name.is_empty())
}

/// Adds the annotation that remembers the node's label to `patch`, if it is due.
pub(super) fn remember_group(cx: Context, member: &Member, patch: &mut Option<NodePatch>) {
    let Some((key, name)) = cx
        .policy
        .together
        .as_ref()
        .filter(|_| !member.is_driverless())
        .and_then(|key| Some((key, member.node.labels.get(key)?)))
    else {
        return;
    };
    patch.get_or_insert_default().annotate(member.node, &cx.keys().group, Some(&format!("{key}={name}")));
}

/// The group that a node upgrades with. A new pod that keeps the jobs, and so the version, needs none.
pub(super) fn group_of<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<&'a str> {
    let group = known_group(cx, member).filter(|_| cx.policy.mode == Mode::Automatic)?;
    let is_due = !matches!(member.need, Need::None | Need::Refresh) && cx.must_be_emptied(member);
    let is_out = member.standing.being_removed || member.is_beside_rollout() || member.is_given_up();
    ((is_due || member.has_slot() || member.settling) && !is_out).then_some(group)
}

/// `next` is the next step of a node that has started.
pub(super) fn mate<'a>(cx: Context<'_, 'a>, member: &Member<'a>, next: Option<&Next>) -> Option<Mate> {
    let group = group_of(cx, member)?.into();
    let progress = member.standing.progress.as_deref().filter(|_| member.standing.is_admitted());
    Some(Mate {
        group,
        stage: next.map_or(Stage::Uncordoned, |next| stage(cx, member, next)),
        can_go_back: member.need != Need::None && progress.is_some_and(|it| it.is_untouched()),
        gives_up_at: progress.and_then(|it| deadline(it.since, cx.policy.eviction_timeout)),
    })
}

/// How far a node that has started has got, going by its next step.
fn stage(cx: Context, member: &Member, next: &Next) -> Stage {
    let restart = Some(UpgradeState::PodRestartRequired.as_str());
    match (&next.action, &member.standing.progress) {
        (Some(Action::Patch { transition: Some(to), .. }), _) if to.state == UpgradeState::Done => {
            Stage::Passed
        }
        (_, None) => Stage::Emptying,
        (_, Some(progress)) if member.need == Need::None || progress.replace.is_some() => Stage::Replacing,
        (Some(Action::Patch { patch, .. }), _) if patch.new_label(&cx.keys().state) == restart => {
            Stage::Empty
        }
        _ => Stage::Emptying,
    }
}
