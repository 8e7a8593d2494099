//! When each node must be looked at again, even if nothing about it changes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use jiff::Timestamp;

/// At most one deadline for each node, by its name.
#[derive(Clone, Debug, Default)]
pub(crate) struct Deadlines {
    by_node: HashMap<Arc<str>, Timestamp>,
    in_order: BTreeSet<(Timestamp, Arc<str>)>,
}

impl Deadlines {
    /// Replaces or removes the deadline of a node.
    pub(crate) fn set(&mut self, node: &Arc<str>, deadline: Option<Timestamp>) {
        if let Some(before) = self.by_node.remove(node) {
            self.in_order.remove(&(before, node.clone()));
        }
        if let Some(deadline) = deadline {
            self.by_node.insert(node.clone(), deadline);
            self.in_order.insert((deadline, node.clone()));
        }
    }

    /// The earliest.
    pub(crate) fn next(&self) -> Option<Timestamp> {
        self.in_order.first().map(|(deadline, _)| *deadline)
    }

    /// The nodes whose deadline has come.
    pub(crate) fn due(&self, now: Timestamp) -> impl Iterator<Item = Arc<str>> {
        self.in_order.iter().take_while(move |(deadline, _)| *deadline <= now).map(|(_, node)| node.clone())
    }
}

/// The earlier of two deadlines.
pub fn earlier(one: Option<Timestamp>, other: Option<Timestamp>) -> Option<Timestamp> {
    one.into_iter().chain(other).min()
}
