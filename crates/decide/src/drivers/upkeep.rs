//! Labels, repairs and clean-up on the nodes that the state machine is not writing to.

use std::collections::HashSet;

use gpu_driver_api::keys;
use gpu_driver_model::cordon::{self, Holder};
use gpu_driver_model::{NodePatch, operands};
use jiff::SignedDuration;

use super::assessment::AssessedNode;
use super::counts::InCluster;
use super::facts::Facts;
use super::{pre_pull, test_pods, trial};
use crate::decision::{Decision, Origin, Target, Write};

/// Labels are written this many nodes at a time. Each write leads to another decision.
const MOST_LABELLED: usize = 64;
/// The node and pod watches are not in step, so a live driver-manager can look dead for a moment.
const MANAGER_GRACE: SignedDuration = SignedDuration::from_secs(10);

/// A node that has just lost its last driver counts in no driver's budget, but is out of service until
/// it is uncordoned. So no other node starts before that, unless the writes to that node keep failing.
pub(super) fn is_releasing_node(facts: Facts) -> bool {
    let mut nodes = facts.counts.cluster.nodes((), InCluster::BeingReleased);
    nodes.any(|node| !facts.feedback.nodes.contains_key(&**node))
}

pub(super) fn write(facts: Facts, decision: &mut Decision) {
    if !facts.counts.cluster.has((), InCluster::NeedsUpkeep) {
        return;
    }
    let already_written: HashSet<_> = decision.writes.iter().map(Write::target).collect();
    let mut labelled = 0;
    for assessed in facts.counts.cluster.nodes((), InCluster::NeedsUpkeep).filter_map(|it| facts.node(it)) {
        let node = assessed.node;
        if already_written.contains(&Target::Node(node.name.clone())) {
            continue;
        }
        let mut patch = undo_dead_manager(facts, assessed, decision);
        patch.merge(assessed.assessment.patch.as_deref().cloned().unwrap_or_default());
        if patch.is_empty() {
            if let Some(test) = assessed.assessment.joining.as_ref().and_then(|joining| joining.test.as_ref())
            {
                test_pods::create(facts, assessed, test, &mut decision.writes);
                continue;
            }
            let spent =
                || pre_pull::delete_spent(facts, assessed).or_else(|| test_pods::delete_spent(assessed));
            decision.writes.extend(trial::do_chore(facts, assessed).or_else(spent));
            continue;
        }
        decision.writes.push(Write::patch_node(node, patch));
        if let Some(owner) = assessed.assessment.owner {
            let origin =
                Origin { driver: facts.catalog.drivers[owner].uid.as_str().into(), new_pods: Vec::new() };
            decision.origins.entry(node.name.clone()).or_insert(origin);
        }
        // A node whose writes fail must not use up the turn of the others.
        labelled += usize::from(!facts.feedback.nodes.contains_key(&node.name));
        if labelled == MOST_LABELLED {
            break;
        }
    }
}

/// Restores the deploy labels and lifts the cordon of a driver-manager that has been gone for long enough.
fn undo_dead_manager(facts: Facts, assessed: AssessedNode, decision: &mut Decision) -> NodePatch {
    let AssessedNode { node, assessment, .. } = assessed;
    let mut patch = NodePatch::default();
    // Where no pod with a driver-manager is due, there is none that the pod watch could be late with.
    let may_get_manager = assessment.upgraded_by.is_some() || node.labels.is_true(keys::deploy::VFIO_MANAGER);
    let grace = if may_get_manager { MANAGER_GRACE } else { SignedDuration::ZERO };
    let due = facts.abandoned_since.get(&*node.name).and_then(|since| since.checked_add(grace).ok());
    if due.is_some_and(|due| due <= facts.now) {
        operands::restore(node, &mut patch);
        if !assessment.standing.is_admitted() {
            cordon::release(node, Holder::Manager, &mut patch);
        }
    } else {
        decision.wake(due);
    }
    patch
}
