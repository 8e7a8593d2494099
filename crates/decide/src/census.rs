//! Counting nodes by DaemonSet and by unit.

use std::collections::BTreeMap;

use gpu_driver_api::NodeCounts;
use gpu_driver_model::Node;
use gpu_driver_placement::{Census, Pool};
use gpu_driver_upgrade::Need;

use crate::setup::Setup;
use crate::view::View;

#[derive(Clone, Default)]
pub(crate) struct SetCount {
    pub(crate) census: Census,
    /// Nodes that should run its pod.
    pub(crate) due: i32,
    /// Whether any node is in it or on the way to it.
    pub(crate) in_use: bool,
    /// Whether a node with its pod still lacks the pool label.
    pub(crate) has_unlabelled_node: bool,
}

#[derive(Clone, Default)]
pub(crate) struct UnitCount<'a> {
    pub(crate) nodes: NodeCounts,
    /// A node that it and others select, with all of them.
    pub(crate) contested: Option<(&'a str, &'a [usize])>,
    /// Whether a node's owner label or cordon is still its concern.
    pub(crate) has_nodes: bool,
}

pub(crate) struct Counts<'a> {
    pub(crate) sets: Vec<SetCount>,
    pub(crate) units: Vec<UnitCount<'a>>,
    /// The pools that need a DaemonSet, by unit.
    pub(crate) missing: BTreeMap<usize, Vec<&'a Pool>>,
    pub(crate) gpu_nodes: usize,
    pub(crate) discovered: bool,
}

impl<'a> Counts<'a> {
    pub(crate) fn new(setup: &Setup) -> Self {
        Self {
            sets: vec![SetCount::default(); setup.sets.len()],
            units: vec![UnitCount::default(); setup.units.len()],
            missing: BTreeMap::new(),
            gpu_nodes: 0,
            discovered: false,
        }
    }

    pub(crate) fn add(&mut self, node: &'a Node, view: &'a View, setup: &Setup) {
        self.gpu_nodes += usize::from(view.has_gpu);
        self.discovered |= view.discovered;
        for unit in &view.contested {
            self.units[*unit].contested.get_or_insert((&node.name, &view.contested));
        }
        if let Some(unit) = view.fleet {
            self.units[unit].has_nodes = true;
        }
        if let Some(count) = view.source.map(|set| &mut self.sets[set]) {
            count.in_use = true;
            count.census.misplaced +=
                usize::from(view.driver_pod.is_some() && (view.source != view.target || !view.due));
            count.has_unlabelled_node |=
                view.patch.is_some() && !node.labels.contains(gpu_driver_api::keys::POOL);
        }
        if let Some((owner, pool)) = view.owner.zip(view.missing_pool.as_deref()) {
            let pools = self.missing.entry(owner).or_default();
            if !pools.contains(&pool) {
                pools.push(pool);
            }
        }
        if let Some(target) = view.target {
            self.sets[target].in_use = true;
        }

        let Some(owner) = view.owner.filter(|_| view.due) else { return };
        let current = view.in_place
            && view.need == Need::None
            && view.target.is_some_and(|set| !setup.sets[set].outdates_pods);
        let nodes = &mut self.units[owner].nodes;
        nodes.desired += 1;
        nodes.ready += i32::from(view.ready);
        nodes.updated += i32::from(current);
        if let Some(target) = view.target {
            let count = &mut self.sets[target];
            count.due += 1;
            if view.in_place {
                count.census.outdated += usize::from(!current);
                count.census.unready += usize::from(!view.ready);
            } else {
                count.census.lacks_pod(node, &setup.sets[target].scheduling);
            }
        }
    }
}
