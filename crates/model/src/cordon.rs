//! Cordons that never lift someone else's.
//!
//! A holder records whether the node was already cordoned, in the same patch as its cordon, and
//! uncordons only if it was not. Setting the record to `true` claims the cordon for an administrator.

use gpu_driver_api::keys;

use crate::{Node, NodePatch};

/// The operator's record while another tool relies on its cordon, which it lifts once that tool has finished.
pub const LENT: &str = "lent";

/// Who cordons.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Holder {
    /// The operator.
    Operator,
    /// driver-manager.
    Manager,
}

impl Holder {
    /// The annotation that holds its record.
    pub const fn record(self) -> &'static str {
        match self {
            Self::Operator => keys::OPERATOR_CORDON,
            Self::Manager => keys::MANAGER_CORDON,
        }
    }

    /// Whether its record says that the node was schedulable before. Only `false` and [`LENT`] say so.
    pub fn may_uncordon(self, node: &Node) -> bool {
        matches!(node.annotations.get(self.record()), Some("false" | LENT))
    }
}

/// Cordons the node and records how it was. The operator also takes over the manager's cordon, so
/// that neither reopens the node under the other.
pub fn cordon(node: &Node, holder: Holder, patch: &mut NodePatch) {
    cordon_under(node, holder.record(), patch);
    if holder == Holder::Operator {
        let inherits_cordon = node.unschedulable
            && !node.annotations.contains(holder.record())
            && Holder::Manager.may_uncordon(node);
        if inherits_cordon {
            patch.annotate(node, holder.record(), Some("false"));
        }
        patch.annotate(node, Holder::Manager.record(), None);
    }
}

/// Removes the holder's record, and the cordon if it was the holder's own. If the manager has begun
/// to rely on the operator's cordon, the cordon passes to it instead. The manager's stays while
/// [another tool](Node::claim) relies on it, and the operator lifts it afterwards.
pub fn release(node: &Node, holder: Holder, patch: &mut NodePatch) {
    if holder == Holder::Manager && node.unschedulable && node.claim().is_some() {
        return;
    }
    let passes_to_manager = holder == Holder::Operator
        && holder.may_uncordon(node)
        && node.unschedulable
        && node.annotations.contains(Holder::Manager.record());
    if passes_to_manager {
        patch.annotate(node, Holder::Manager.record(), Some("false"));
    } else {
        release_under(node, holder.record(), patch);
    }
    // Also drops a record that an earlier step has put into the same patch.
    patch.annotate(node, holder.record(), None);
}

/// Cordons the node, and records in the annotation `record_key` whether it was cordoned already. On a
/// cordoned node an existing record stays, so that a holder which restarts still knows its own cordon.
///
/// `node.annotations` must show the record. For a key that [`Node::keeps_annotation`] denies, put it there
/// first, or call `gpu_driver_node::cordon`, which does.
pub fn cordon_under(node: &Node, record_key: &str, patch: &mut NodePatch) {
    if !node.unschedulable {
        patch.annotate(node, record_key, Some("false"));
        patch.set_unschedulable(node, true);
    } else if !node.annotations.contains(record_key) {
        patch.annotate(node, record_key, Some("true"));
    }
}

/// Undoes [`cordon_under`]: removes the record, and uncordons only if it says that the node was schedulable.
/// Here too `node.annotations` must show the record.
pub fn release_under(node: &Node, record_key: &str, patch: &mut NodePatch) {
    let Some(was_cordoned) = node.annotations.get(record_key) else { return };
    if ["false", LENT].contains(&was_cordoned) {
        patch.set_unschedulable(node, false);
    }
    patch.annotate(node, record_key, None);
}
