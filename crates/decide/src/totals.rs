//! Running totals. Each node has a share in them, so that a change of one node costs the same in any fleet.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::store::NodeName;

/// For each `Of`, such as a driver, the sum of each `What`.
#[derive(Clone, Debug)]
pub(crate) struct Totals<Of, What> {
    shares: HashMap<NodeName, Box<[Part<Of, What>]>>,
    sums: BTreeMap<Of, BTreeMap<What, Sum>>,
}

/// What one node adds.
pub(crate) struct Share<Of, What>(Vec<Part<Of, What>>);

#[derive(Clone, Debug, PartialEq)]
struct Part<Of, What> {
    of: Of,
    what: What,
    amount: u32,
    is_listed: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Sum {
    pub(crate) amount: usize,
    /// The nodes that were [listed](Share::list), by name.
    pub(crate) nodes: BTreeSet<NodeName>,
}

impl<Of, What> Default for Totals<Of, What> {
    fn default() -> Self {
        Self { shares: HashMap::new(), sums: BTreeMap::new() }
    }
}

impl<Of, What> Default for Share<Of, What> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Of, What> Share<Of, What> {
    pub(crate) fn add(&mut self, of: Of, what: What, amount: u32) {
        self.0.extend((amount > 0).then_some(Part { of, what, amount, is_listed: false }));
    }

    pub(crate) fn count(&mut self, of: Of, what: What, when: bool) {
        self.add(of, what, when.into());
    }

    /// Counts the node, and keeps its name.
    pub(crate) fn list(&mut self, of: Of, what: What, when: bool) {
        self.0.extend(when.then_some(Part { of, what, amount: 1, is_listed: true }));
    }
}

impl<Of: Copy + Ord, What: Clone + Ord> Totals<Of, What> {
    /// Takes a node's old share out, and puts this one in.
    pub(crate) fn set(&mut self, node: &NodeName, Share(parts): Share<Of, What>) {
        if self.shares.get(node).map_or(&[][..], |old| old) == parts {
            return;
        }
        for part in self.shares.remove(node).unwrap_or_default() {
            let sums = self.sums.entry(part.of).or_default();
            let Some(sum) = sums.get_mut(&part.what) else { continue };
            sum.amount -= part.amount as usize;
            sum.nodes.remove(node);
            if sum.amount == 0 {
                sums.remove(&part.what);
            }
        }
        for part in &parts {
            let sum = self.sums.entry(part.of).or_default().entry(part.what.clone()).or_default();
            sum.amount += part.amount as usize;
            sum.nodes.extend(part.is_listed.then(|| node.clone()));
        }
        if !parts.is_empty() {
            self.shares.insert(node.clone(), parts.into());
        }
    }

    /// The sums that are not zero, in order.
    pub(crate) fn of(&self, of: Of) -> impl Iterator<Item = (&What, &Sum)> {
        self.sums.get(&of).into_iter().flatten()
    }

    pub(crate) fn amount(&self, of: Of, what: What) -> usize {
        self.sum(of, what).map_or(0, |sum| sum.amount)
    }

    pub(crate) fn has(&self, of: Of, what: What) -> bool {
        self.sum(of, what).is_some()
    }

    pub(crate) fn nodes(&self, of: Of, what: What) -> impl Iterator<Item = &NodeName> {
        self.sum(of, what).into_iter().flat_map(|sum| &sum.nodes)
    }

    fn sum(&self, of: Of, what: What) -> Option<&Sum> {
        self.sums.get(&of)?.get(&what)
    }
}
