//! Nodes that are to change between the device plugin and DRA. Those with a driver of ours take a slot for it.
//! The others go here, as the new plugin's restarts do: within its limit, and outside a pause.

use gpu_driver_api::Reason;
use gpu_driver_model::NodePatch;

use super::counts::Count;
use super::gate::Gate;
use super::stacks::Stacks;
use crate::decision::Write;
use crate::drivers::{AssessedNode, PluginTurn};
use crate::totals::Share;

pub(super) fn count(gate: &Gate, stacks: &Stacks, assessed: AssessedNode, share: &mut Share<usize, Count>) {
    let Some(change) = assessed.assessment.plugin_change else { return };
    let Some(plugin) = stacks.deployable(change.to) else { return };
    share.count(plugin, Count::ToCome, true);
    let held_by = match change.turn {
        PluginTurn::TakesSlot => return,
        PluginTurn::AwaitsDaemonSet => Some(Reason::ComponentNotReady),
        PluginTurn::AwaitsIdle => gate.closed_to(assessed).or(Some(Reason::WaitingForIdle)),
        PluginTurn::IsIdle => gate.closed_to(assessed),
    };
    share.list(plugin, Count::ToComeWithoutSlot { held_by }, !assessed.node.not_ready);
}

/// Takes the old plugin off a node, which then gets the new one's labels as any other node does.
pub(super) fn begin(assessed: AssessedNode) -> Option<Write> {
    let mut patch = NodePatch::default();
    patch.label(assessed.node, assessed.assessment.plugin_change?.from, None);
    Some(Write::patch_node(assessed.node, patch))
}
