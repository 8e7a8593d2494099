//! Everything that one decision reads.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;

use super::assessment::{AssessedNode, Assessment};
use super::catalog::Catalog;
use super::counts::Counts;
use crate::config::Config;
use crate::decision::Feedback;
use crate::store::{NodeName, Store};

pub(crate) type Assessments = HashMap<NodeName, Box<Assessment>>;

#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub(crate) store: &'a Store,
    pub(crate) config: &'a Config,
    pub(crate) catalog: &'a Catalog,
    pub(crate) assessments: &'a Assessments,
    pub(crate) counts: &'a Counts,
    /// The nodes that have been assessed for this decision, or found gone.
    pub(crate) changed: &'a BTreeSet<NodeName>,
    /// Since when each node that a dead driver-manager seems to have left behind has looked so.
    pub(crate) abandoned_since: &'a BTreeMap<NodeName, Timestamp>,
    pub(crate) feedback: &'a Feedback,
    pub(crate) now: Timestamp,
}

impl<'a> Facts<'a> {
    pub(crate) fn node(self, name: &str) -> Option<AssessedNode<'a>> {
        let (node, entry) = self.store.nodes.get(name)?;
        Some(AssessedNode { node, entry, assessment: self.assessments.get(name)? })
    }

    /// Walks the fleet, which is only for what is rare.
    pub(crate) fn all_nodes(self) -> impl Iterator<Item = AssessedNode<'a>> {
        self.store.nodes.iter().filter_map(move |(node, entry)| {
            Some(AssessedNode { node, entry, assessment: self.assessments.get(&entry.name)? })
        })
    }
}
