//! Why a component does not work on a node, in words.

use gpu_driver_api::Reason;
use gpu_driver_api::keys::deploy;
use gpu_driver_model::Scheduling;
use gpu_driver_upgrade::Hold;

use super::node::{LinkState, NodeComponents, NodeLink};
use super::settling::offers_no_gpu;
use super::{StackOutcome, Stacks};
use crate::drivers::{AssessedNode, Facts};

/// A component on one node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trouble {
    /// Its position in [`Facts::nodes`].
    pub(crate) node: usize,
    pub(crate) link: NodeLink,
}

pub(crate) fn driver_is_missing(assessed: AssessedNode) -> bool {
    assessed.assessment.is_due_pod && !assessed.assessment.is_ready()
}

/// The name of what a component needs on this node, and does not have: the driver or another component.
pub(super) fn cause_above(
    assessed: AssessedNode,
    stacks: &Stacks,
    on_node: &NodeComponents,
    link: &NodeLink,
) -> Option<&'static str> {
    // What the kubelet cannot start, or could not schedule, has a cause of its own.
    let pod = link.pod(assessed.entry).and_then(|pod| pod.component.as_ref());
    let pull_failed = pod.is_some_and(|it| it.pull_failed);
    let has_own_cause = matches!(link.state, LinkState::UnknownRuntime | LinkState::NoDaemonSet)
        || (link.state == LinkState::NoPod && link.is_tainted);
    if pull_failed || has_own_cause {
        return None;
    }
    if driver_is_missing(assessed) {
        return Some("driver");
    }
    let own = &stacks.components[link.component];
    // Until the validator's last check it is the other way round: the plugin waits for the validator.
    let checks_plugin = pod.is_some_and(|it| !it.is_failing && it.trouble.ends_with("plugin-validation"));
    let needed = [
        own.needs_toolkit.then_some(deploy::CONTAINER_TOOLKIT),
        own.holds_claim.then_some(deploy::DRA_DRIVER),
        checks_plugin.then_some(deploy::DEVICE_PLUGIN),
    ];
    let broken = on_node.links.iter().filter(|it| it.state.is_due() && it.state != LinkState::Ready);
    let mut others = broken.map(|it| &stacks.components[it.component]).filter(|it| it.name != "mps");
    others.find(|other| needed.iter().flatten().any(|label| other.is(label))).map(|other| other.name)
}

/// How a component is on a node.
pub(crate) fn describe(facts: Facts, outcome: &StackOutcome, at: Trouble) -> Hold {
    let (assessed, link) = (facts.nodes[at.node], at.link);
    let (node, component) = (assessed.node, &outcome.stacks.components[link.component]);
    let daemon_set = link.daemon_set.map(|index| &component.daemon_sets[index]);
    let not_ready = |detail: String| Hold::new(Reason::ComponentNotReady, detail);
    let taint = daemon_set.and_then(|it| it.scheduling.untolerated(node)).map(|taint| {
        let detail = format!(
            "taint {} keeps a new pod off; add it to daemonsets.tolerations",
            Scheduling::show(taint)
        );
        Hold::new(Reason::UntoleratedTaint, detail)
    });
    let above = cause_above(assessed, outcome.stacks, outcome.nodes[at.node], &link);
    let fault = component.fault.as_ref().or(outcome.progress[link.component].fault.as_ref());

    match (link.state, link.pod(assessed.entry)) {
        (LinkState::LeftToRival, _) => {
            let rival = link.rival.map(|index| &component.rivals[index]);
            let name = rival.map(|it| format!("{}/{}", it.namespace, it.name)).unwrap_or_default();
            Hold::new(Reason::Reconciled, format!("left to DaemonSet {name}"))
        }
        (LinkState::NothingToClaim, _) => {
            Hold::new(Reason::Reconciled, "left out: the node has no GPU that it could claim")
        }
        (LinkState::Ready, Some(pod)) if !link.is_outdated && offers_no_gpu(component, assessed.entry) => {
            not_ready(format!("pod {} runs, and offers no GPU", pod.name))
        }
        (LinkState::Ready, Some(pod)) if !link.is_outdated => {
            Hold::new(Reason::Reconciled, format!("pod {}", pod.name))
        }
        _ if node.not_ready => Hold::new(Reason::NodeNotReady, "the node is not ready"),
        (LinkState::Ready, Some(pod)) => taint.unwrap_or_else(|| {
            let is_manual = !outcome.stacks.resources[component.resource].replaces_pods;
            let (reason, why) = match outcome.gate.holds(assessed, &link) {
                _ if is_manual => (Reason::ComponentOutdated, ""),
                Some(reason @ Reason::WaitingForIdle) => {
                    (reason, ", and stays until the node has no GPU pod")
                }
                Some(reason @ Reason::Paused) => (reason, ", and stays until the pause ends"),
                Some(reason) => (reason, ", and stays until the next maintenance window"),
                None => (Reason::Upgrading, ""),
            };
            Hold::new(reason, format!("pod {} has earlier settings{why}", pod.name))
        }),
        (LinkState::Paused, _) => {
            let label = component.deploy_label.unwrap_or_default();
            not_ready(format!(
                "it is stopped while {label} is {}",
                node.labels.get(label).unwrap_or_default()
            ))
        }
        (LinkState::UnknownRuntime, _) => {
            Hold::new(Reason::UnknownRuntime, format!("the node's container runtime is {:?}", node.runtime))
        }
        _ if let Some(name) = above => not_ready(format!("it waits for the {name}, which is not ready")),
        (_, Some(pod)) if pod.component.as_ref().is_some_and(|it| it.pull_failed) => {
            Hold::new(Reason::ImagePullFailed, pod.why_not_ready())
        }
        (_, Some(pod)) => not_ready(pod.why_not_ready()),
        (_, None) => taint.or(fault.cloned()).unwrap_or_else(|| not_ready("it has no pod yet".into())),
    }
}
