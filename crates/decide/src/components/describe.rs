//! Why a component does not work on a node, in words.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::Scheduling;
use gpu_driver_upgrade::Wait;

use super::node::LinkState;
use super::on_node::OnNode;
use super::rollout::StackOutcome;
use super::settling::offers_no_gpu;

/// How a component is on a node.
pub(crate) fn describe(outcome: &StackOutcome, at: OnNode) -> Wait {
    let (node, link, component) = (at.assessed.node, at.link, at.component);
    let daemon_set = link.daemon_set.map(|index| &component.daemon_sets[index]);
    let not_ready = |detail: String| Wait::new(Reason::ComponentNotReady, detail);
    let taint = daemon_set.and_then(|it| it.scheduling.untolerated(node)).map(|taint| {
        let detail = format!(
            "taint {} keeps a new pod off; add it to daemonsets.tolerations",
            Scheduling::show(taint)
        );
        Wait::new(Reason::UntoleratedTaint, detail)
    });
    let above = at.cause_above();
    let fault = component.fault.as_ref().or(outcome.progress[link.component].fault.as_ref());

    match (link.state, at.pod()) {
        (LinkState::LeftToRival, _) => {
            let rival = link.rival.map(|index| &component.rivals[index]);
            let name = rival.map(|it| format!("{}/{}", it.namespace, it.name)).unwrap_or_default();
            Wait::new(Reason::Reconciled, format!("left to DaemonSet {name}"))
        }
        (LinkState::NothingToClaim, _) => {
            Wait::new(Reason::Reconciled, "left out: the node has no GPU that it could claim")
        }
        _ if let Some(state) = at.unapplied_layout().filter(|_| !link.is_outdated) => {
            let reason = if state == "failed" { Reason::MigFailed } else { Reason::ComponentNotReady };
            Wait::new(
                reason,
                format!(
                    "its MIG layout {} is {state}",
                    node.labels.get(keys::MIG_CONFIG).unwrap_or_default()
                ),
            )
        }
        (LinkState::Ready, Some(pod)) if !link.is_outdated && offers_no_gpu(at) => {
            not_ready(format!("pod {} runs, and offers no GPU", pod.name))
        }
        (LinkState::Ready, Some(pod)) if !link.is_outdated => {
            Wait::new(Reason::Reconciled, format!("pod {}", pod.name))
        }
        _ if node.not_ready => Wait::new(Reason::NodeNotReady, "the node is not ready"),
        (LinkState::Ready, Some(pod)) => taint.unwrap_or_else(|| {
            let is_manual = !outcome.stacks.resources[component.resource].replaces_pods;
            let (reason, why) = match outcome.gate.holds(at) {
                _ if is_manual => (Reason::ComponentOutdated, String::new()),
                Some(reason) => (reason, format!(", and stays until {}", end_of(reason))),
                None => (Reason::Upgrading, String::new()),
            };
            Wait::new(reason, format!("pod {} has earlier settings{why}", pod.name))
        }),
        (LinkState::Paused, _) => {
            let label = component.deploy_label.unwrap_or_default();
            not_ready(format!(
                "it is stopped while {label} is {}",
                node.labels.get(label).unwrap_or_default()
            ))
        }
        (LinkState::AwaitsLayout, _) => {
            let layout = node.labels.get(keys::MIG_CONFIG).unwrap_or_default();
            not_ready(format!("it starts once the MIG manager has applied layout {layout}"))
        }
        (LinkState::UnknownRuntime, _) => {
            Wait::new(Reason::UnknownRuntime, format!("the node's container runtime is {:?}", node.runtime))
        }
        _ if let Some(name) = above => not_ready(format!("it waits for the {name}, which is not ready")),
        (_, Some(pod)) if pod.component.as_ref().is_some_and(|it| it.pull_failed) => {
            Wait::new(Reason::ImagePullFailed, pod.why_not_ready())
        }
        (_, Some(pod)) => not_ready(pod.why_not_ready()),
        (_, None) => taint.or(fault.cloned()).unwrap_or_else(|| not_ready("it has no pod yet".into())),
    }
}

/// Why a node that takes no slot has yet to change between the device plugin and DRA.
pub(crate) fn keeps_its_plugin(reason: Reason) -> Wait {
    Wait::new(reason, format!("the node keeps its present plugin until {}", end_of(reason)))
}

fn end_of(hold: Reason) -> &'static str {
    match hold {
        Reason::WaitingForIdle => "the node has no GPU pod",
        Reason::Paused => "the pause ends",
        Reason::OutsideWindow => "the next maintenance window",
        Reason::ComponentNotReady => {
            "the new one has a DaemonSet that selects the node and tolerates its taints"
        }
        _ => "the driver's upgrade policy can be read",
    }
}
