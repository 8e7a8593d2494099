//! Restarts of components, and where they must end up.

use gpu_driver_model::{Node, Pod};

use super::{Promise, is_held};
use crate::{DEVICE_PLUGIN, MIG_MANAGER, TOOLKIT, World};

fn works(pod: &Pod) -> bool {
    pod.ready && !pod.terminating
}

impl World {
    /// Judges the deletion of a component's pod, by what the operator has seen.
    pub(super) fn judge_restart(&mut self, name: &str) -> Option<()> {
        let view = self.view.clone();
        let pod = view.pods.get(name).filter(|pod| pod.component.is_some() && works(pod))?;
        let (node, set) = (view.nodes.get(&pod.node)?, view.set_of(pod)?);
        let how = || format!("{name} is deleted");
        if let Some(driver) = view.owner(node).filter(|_| !is_held(node)) {
            let is_open = driver.is_expedited() || self.is_in_window(driver.policy()) != Some(false);
            self.check(Promise::ComponentsWait, !driver.is_paused() && is_open, how);
        }
        if set.name == MIG_MANAGER {
            self.check(Promise::ComponentsSpareJobs, view.jobs_on(&node.name).next().is_none(), how);
        }
        let pair = [TOOLKIT, DEVICE_PLUGIN];
        let partner = pair.iter().find(|it| pair.contains(&&*set.name) && **it != set.name)?;
        // One that a taint or a label keeps off is not coming back.
        let partner = view.pods.get(&format!("{partner}-{:0>5}", node.name))?;
        let is_overdue =
            partner.created.is_some_and(|at| self.now.duration_since(at.timestamp()).as_mins() >= 5);
        self.check(Promise::OneComponent, works(partner) || (is_overdue && !partner.terminating), how);
        Some(())
    }

    /// A component of whose present template a node lacks a working pod.
    pub(super) fn lacking_component(&self, node: &Node) -> Option<&str> {
        // Without a driver, none can start.
        self.truth.owner(node)?;
        let workload = |pod: &Pod| pod.component.as_ref().map(|it| it.workload.clone());
        let mut due = self.truth.sets.iter().filter(|set| {
            set.template.pod.component.is_some() && set.template.scheduling.selects(&node.name, &node.labels)
        });
        let lacking = due.find(|set| {
            let pod = self.truth.pods.get(&format!("{}-{:0>5}", set.name, node.name));
            pod.is_none_or(|pod| !works(pod) || workload(pod) != workload(&set.template.pod))
        });
        lacking.map(|set| &*set.name)
    }
}
