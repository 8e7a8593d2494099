//! Cordons that never lift someone else's.
//!
//! A holder records whether the node was already cordoned, in the same patch as its cordon, and
//! uncordons only if it was not. Setting the record to `true` claims the cordon for an administrator.

use gpu_driver_api::keys;

use crate::{Node, NodePatch};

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

    /// Whether its record says that the node was schedulable before. An unreadable one does not.
    pub fn may_uncordon(self, node: &Node) -> bool {
        node.annotations.get(self.record()) == Some("false")
    }
}

/// Cordons the node and records how it was. The operator also takes over the manager's cordon, so
/// that neither reopens the node under the other.
pub fn cordon(node: &Node, holder: Holder, patch: &mut NodePatch) {
    let takes_over = holder == Holder::Operator;
    if !node.unschedulable {
        patch.annotate(node, holder.record(), Some("false"));
        patch.set_unschedulable(node, true);
    } else if !node.annotations.contains(holder.record()) {
        let managers = takes_over && Holder::Manager.may_uncordon(node);
        patch.annotate(node, holder.record(), Some(if managers { "false" } else { "true" }));
    }
    if takes_over {
        patch.annotate(node, Holder::Manager.record(), None);
    }
}

/// Removes the holder's record, and the cordon if it was the holder's own. If the manager has begun
/// to rely on the operator's cordon, the cordon passes to it instead.
pub fn release(node: &Node, holder: Holder, patch: &mut NodePatch) {
    if holder.may_uncordon(node) {
        if holder == Holder::Operator
            && node.unschedulable
            && node.annotations.contains(Holder::Manager.record())
        {
            patch.annotate(node, Holder::Manager.record(), Some("false"));
        } else {
            patch.set_unschedulable(node, false);
        }
    }
    patch.annotate(node, holder.record(), None);
}
