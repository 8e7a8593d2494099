//! Groups: the nodes that share a value of `together.key`, and so must run one driver version.
//!
//! `queue/batches.rs` starts a group whole, and `node/in_step.rs` keeps its nodes in step from then on.

use std::collections::{BTreeMap, BTreeSet};

use crate::context::Context;
use crate::fleet::{Member, MemberIndex, Need};
use crate::policy::Mode;

/// The nodes of one group that are upgrading or have yet to, in the order of their names. There are several.
pub(crate) struct Group<'a> {
    pub(crate) name: &'a str,
    pub(crate) nodes: Vec<MemberIndex>,
}

impl Group<'_> {
    /// Whether any of its nodes has been given a slot.
    pub(crate) fn has_begun(&self, cx: Context) -> bool {
        self.nodes.iter().any(|index| cx.fleet.member(*index).has_slot())
    }
}

/// The group that a node upgrades with. A new pod that keeps the jobs, and so the version, needs none.
pub(crate) fn group_of<'a>(cx: Context<'_, 'a>, member: &Member<'a>) -> Option<&'a str> {
    let key = cx.policy.together.as_ref().filter(|_| cx.policy.mode == Mode::Automatic)?;
    let is_due = !matches!(member.need, Need::None | Need::Refresh) && cx.must_be_emptied(member);
    let takes_part = (is_due || member.has_slot() || member.settling) && !member.standing.being_removed;
    // The skip label is how a person gives up on a node whose label is gone.
    let recorded = || Some(&*member.standing.progress.as_ref()?.group).filter(|_| !member.standing.skip);
    takes_part
        .then(|| member.node.labels.get(key).or_else(recorded))
        .flatten()
        .filter(|name| !name.is_empty())
}

pub(crate) fn groups<'a>(cx: Context<'_, 'a>) -> Vec<Group<'a>> {
    if cx.policy.together.is_none() {
        return Vec::new();
    }
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for index in cx.fleet.indexes() {
        if let Some(name) = group_of(cx, cx.fleet.member(index)) {
            by_name.entry(name).or_default().push(index);
        }
    }
    let several = by_name.into_iter().filter(|(_, nodes)| nodes.len() > 1);
    several.map(|(name, nodes)| Group { name, nodes }).collect()
}

/// A canary cannot finish without the rest of its group, so those are canaries too. So is a group that was
/// under way when the rollout began, since it would otherwise keep the slots that the canaries need.
pub(crate) fn add_mates(cx: Context, queue: &[MemberIndex], canaries: &mut BTreeSet<MemberIndex>) {
    let groups = groups(cx);
    if groups.is_empty() {
        return;
    }
    let queued: BTreeSet<_> = queue.iter().collect();
    for group in groups {
        if group.has_begun(cx) || group.nodes.iter().any(|index| canaries.contains(index)) {
            canaries.extend(group.nodes.iter().filter(|index| queued.contains(index)));
        }
    }
}
