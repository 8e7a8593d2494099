//! The DaemonSet controller for components, in memory. Their pods start and end at once.

use gpu_driver_model::{Phase, Pod};

use super::world::World;

fn owner(pod: &Pod) -> Option<&str> {
    pod.component.as_ref().map(|component| &*component.owner_uid)
}

impl World {
    /// Pods that are not ready but show no failure are assumed to become ready.
    pub(super) fn settle_component_pods(&mut self) {
        let is_passing = |pod: &&Pod| {
            let is_starting = |failing: bool| !pod.ready && !failing && pod.phase != Phase::Finished;
            let is_up = self.snapshot.nodes.get(&pod.node).is_some_and(|node| !node.not_ready);
            is_up && pod.component.as_ref().is_some_and(|it| pod.terminating || is_starting(it.is_failing))
        };
        for mut pod in self.snapshot.pods.iter().filter(is_passing).cloned().collect::<Vec<_>>() {
            if pod.terminating {
                self.remove(pod);
            } else {
                (pod.phase, pod.ready) = (Phase::Running, true);
                self.put(pod);
            }
        }
    }

    /// Gives a node the pods that it lacks, and removes those that no longer belong. Returns whether there was any.
    pub(super) fn place_component_pods(&mut self, name: &str) -> bool {
        let Some(node) = self.snapshot.nodes.get(name) else { return false };
        let (mut missing, mut misplaced) = (Vec::new(), Vec::new());
        for (scheduling, template) in self.templates.values().filter(|(_, pod)| owner(pod).is_some()) {
            let mut own = self.snapshot.pods_on(name).filter(|pod| owner(pod) == owner(template));
            if !scheduling.selects(name, &node.labels) {
                misplaced.extend(own.cloned());
            } else if own.next().is_none() && !node.not_ready && scheduling.untolerated(node).is_none() {
                missing.push(template.clone());
            }
        }
        let any = !missing.is_empty() || !misplaced.is_empty();
        misplaced.into_iter().for_each(|pod| self.remove(pod));
        missing.into_iter().for_each(|template| self.create_from(template, name));
        any
    }

    /// What garbage collection does when a component's DaemonSet has been deleted.
    pub(super) fn remove_component_pods(&mut self, daemon_set_uid: &str) {
        let own = self.snapshot.pods.iter().filter(|pod| owner(pod) == Some(daemon_set_uid));
        own.cloned().collect::<Vec<_>>().into_iter().for_each(|pod| self.remove(pod));
    }
}
