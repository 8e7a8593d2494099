//! One component on one node, with all that is known of both.

use gpu_driver_api::keys::{MIG_CONFIG_STATE, deploy};
use gpu_driver_model::Pod;
use gpu_driver_upgrade::{Cause, Restart, Work};

use super::component::Component;
use super::node::{LinkState, NodeComponents, NodeLink, broken_before};
use super::stacks::Stacks;
use crate::drivers::{AssessedNode, Facts};
use crate::store::id_of;

#[derive(Clone, Copy)]
pub(crate) struct OnNode<'a> {
    pub(crate) assessed: AssessedNode<'a>,
    pub(crate) link: &'a NodeLink,
    pub(crate) component: &'a Component,
    pub(super) all: &'a NodeComponents,
    pub(super) stacks: &'a Stacks,
}

pub(crate) fn driver_is_missing(assessed: AssessedNode) -> bool {
    assessed.assessment.is_due_pod && !assessed.assessment.is_ready()
}

impl<'a> OnNode<'a> {
    /// Each component of a node.
    pub(crate) fn all(
        assessed: AssessedNode<'a>,
        all: &'a NodeComponents,
        stacks: &'a Stacks,
    ) -> impl Iterator<Item = Self> {
        let on_node = move |link: &'a NodeLink| Self {
            assessed,
            link,
            component: &stacks.components[link.component],
            all,
            stacks,
        };
        all.links.iter().map(on_node)
    }

    pub(super) fn others(self) -> impl Iterator<Item = Self> {
        Self::all(self.assessed, self.all, self.stacks)
            .filter(move |it| it.link.component != self.link.component)
    }

    pub(super) fn pod(self) -> Option<&'a Pod> {
        self.link.pod(self.assessed.entry)
    }

    pub(super) fn is_ready(self) -> bool {
        self.link.state == LinkState::Ready
    }

    /// Whether it did not work here before its settings changed. The node then holds no other back.
    pub(super) fn was_broken_before(self) -> bool {
        broken_before(self.assessed.node).any(|name| name == self.component.name)
    }

    /// Stands for the settings that its pod has.
    pub(super) fn settings(self) -> u64 {
        id_of(self.pod().and_then(|pod| pod.component.as_ref()).map(|it| &it.workload))
    }

    /// What a MIG manager that runs says of the node's layout, unless that is applied.
    pub(super) fn unapplied_layout(self) -> Option<&'a str> {
        // A layout that has yet to be granted is the state machine's to report.
        let is_granted = self.component.is(deploy::MIG_MANAGER) && self.assessed.assessment.layout.is_none();
        let labels = is_granted.then_some(&self.assessed.node.labels)?;
        labels.get(MIG_CONFIG_STATE).filter(|state| self.is_ready() && !["", "success"].contains(state))
    }

    /// Whether the deletion of its pod has been sent, and the watch has yet to show that.
    pub(super) fn is_being_deleted(self, facts: Facts) -> bool {
        self.pod().is_some_and(|pod| facts.feedback.restarting.contains_key(&pod.uid))
    }

    /// `None` unless its pod is outdated.
    pub(super) fn restart(self) -> Option<Restart> {
        let impact = self.link.impact.filter(|_| self.link.is_outdated)?;
        let work = Work::new(Cause::Component(self.component.name), impact);
        // The MPS daemon has its clients whether or not its sidecar runs.
        let is_serving = self.is_ready()
            || (self.component.name == "mps" && self.pod()?.component.as_ref()?.first_container_is_ready);
        Some(Restart { work, is_serving, has_jobs: self.link.has_jobs })
    }

    /// The name of what it needs on this node, and does not have: the driver or another component.
    pub(super) fn cause_above(self) -> Option<&'static str> {
        // What the kubelet cannot start, or could not schedule, has a cause of its own.
        let (link, pod) = (self.link, self.pod().and_then(|pod| pod.component.as_ref()));
        let has_own_cause = matches!(link.state, LinkState::UnknownRuntime | LinkState::NoDaemonSet)
            || (link.state == LinkState::NoPod && link.is_tainted)
            || pod.is_some_and(|it| it.pull_failed);
        if has_own_cause {
            return None;
        }
        if driver_is_missing(self.assessed) {
            return Some("driver");
        }
        // Until the validator's last check it is the other way round: the plugin waits for the validator.
        let checks_plugin = pod.is_some_and(|it| !it.is_failing && it.trouble.ends_with("plugin-validation"));
        let needed = [
            self.component.needs_toolkit.then_some(deploy::CONTAINER_TOOLKIT),
            self.component.holds_claim.then_some(deploy::DRA_DRIVER),
            checks_plugin.then_some(deploy::DEVICE_PLUGIN),
        ];
        let broken = self.others().filter(|it| it.link.state.is_due() && !it.is_ready());
        let mut broken = broken.map(|it| it.component).filter(|it| it.name != "mps");
        broken.find(|other| needed.iter().flatten().any(|label| other.is(label))).map(|other| other.name)
    }
}
