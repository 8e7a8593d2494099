//! Groups: the nodes that share a value of `together.key`, and so must run one driver version.
//!
//! `scheduler/batches.rs` starts a group whole, and `scheduler/in_step.rs` keeps its nodes in step from then on.

use std::collections::BTreeMap;

use crate::roster::Roster;

/// The nodes of one group that are upgrading or have yet to, in the order of their names. There are several.
pub(crate) struct Group<'a> {
    pub(crate) name: &'a str,
    pub(crate) nodes: Vec<usize>,
}

impl<'a> Group<'a> {
    pub(crate) fn all(roster: Roster<'a>) -> Vec<Self> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for (node, entry) in roster.all().enumerate() {
            if let Some(name) = entry.group() {
                by_name.entry(name).or_default().push(node);
            }
        }
        let several = by_name.into_iter().filter(|(_, nodes)| nodes.len() > 1);
        several.map(|(name, nodes)| Self { name, nodes }).collect()
    }

    /// Whether any of its nodes has been given a slot.
    pub(crate) fn has_begun(&self, roster: Roster) -> bool {
        roster.of(&self.nodes).any(|entry| entry.has_slot())
    }
}
