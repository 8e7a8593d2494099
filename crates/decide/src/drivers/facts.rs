//! Everything that one decision reads.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::assessment::AssessedNode;
use super::catalog::Catalog;
use crate::config::Config;
use crate::decision::Feedback;
use crate::store::Store;

#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub(crate) store: &'a Store,
    pub(crate) config: &'a Config,
    pub(crate) catalog: &'a Catalog,
    /// Every node, by name.
    pub(crate) nodes: &'a [AssessedNode<'a>],
    /// Since when each node that a dead driver-manager seems to have left behind has looked so.
    pub(crate) abandoned_since: &'a BTreeMap<String, Timestamp>,
    pub(crate) feedback: &'a Feedback,
    pub(crate) now: Timestamp,
}
