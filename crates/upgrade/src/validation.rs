//! Whether a node's new driver has passed its validator.

use gpu_driver_model::{Phase, operands};

use crate::Member;
use crate::walk::Context;

/// What validation still waits for. Where no DaemonSet puts a validator on the node, nothing.
pub(crate) fn pending(cx: Context, member: &Member) -> Option<String> {
    let (node, selector) = (member.node, &cx.policy.validator);
    let mut validators = member
        .pods
        .iter()
        .filter(|pod| pod.phase != Phase::Finished && selector.matches(&pod.labels))
        .peekable();
    if validators.peek().is_some() {
        let failing = validators.find(|pod| !pod.ready || pod.terminating)?;
        return Some(format!("validator pod {} is not ready", failing.path()));
    }
    // This copy of the node may still show the pause that driver-manager has already ended.
    let holds = |requirement: &gpu_driver_model::Requirement| {
        let value = node.labels.get(requirement.key());
        requirement.accepts(value.and_then(operands::restored).as_deref().or(value))
    };
    let due = cx.fleet.daemon_sets.iter().find(|set| {
        selector.matches(&set.pod_labels)
            && set.scheduling.selects_by(&node.name, holds)
            && set.scheduling.untolerated(node).is_none()
    })?;
    Some(format!("DaemonSet {}/{} has not put a validator pod on the node", due.namespace, due.name))
}
