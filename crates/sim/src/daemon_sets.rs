//! The DaemonSet controller, for drivers and components alike.

use std::mem::take;

use gpu_driver_model::{Phase, Pod, Scheduling};
use k8s_openapi::api::apps::v1::DaemonSet;
use serde_json::json;

use crate::state::Sim;

/// The UID of the DaemonSet whose driver or component a pod runs.
fn owner(pod: &Pod) -> Option<&str> {
    let of_driver = pod.driver.as_ref().filter(|_| pod.is_driver()).map(|it| &*it.owner_uid);
    of_driver.or(pod.component.as_ref().map(|it| &*it.owner_uid))
}

fn template(set: &DaemonSet) -> Option<(Scheduling, Pod)> {
    let template = &set.spec.as_ref()?.template;
    let mut metadata = template.metadata.clone()?;
    (metadata.name, metadata.namespace) = (set.metadata.name.clone(), set.metadata.namespace.clone());
    let mut pod = json!({"metadata": metadata, "spec": template.spec});
    pod["metadata"]["ownerReferences"] =
        json!([{"kind": "DaemonSet", "uid": set.metadata.uid, "controller": true}]);
    let pod = serde_json::from_value(pod).ok().filter(|pod| owner(pod).is_some())?;
    Some((Scheduling::from(template.spec.as_ref()?), pod))
}

impl Sim {
    /// Gives nodes the pods that they lack of the DaemonSets that have been written, and deletes those that no
    /// longer belong. Returns whether there was any.
    pub fn run_daemon_sets(&mut self) -> bool {
        let mut nodes = take(&mut self.changed);
        if take(&mut self.has_new_placement) {
            nodes = self.objects.nodes.keys().cloned().collect();
        }
        nodes.iter().filter(|node| self.reconcile(node)).count() > 0
    }

    fn reconcile(&mut self, name: &str) -> bool {
        let Some(node) = self.objects.nodes.get(name) else { return false };
        let pods: Vec<_> = self.objects.pods_on(name).collect();
        // Drivers' pods keep away from one another, whichever DaemonSet they are of.
        let mut has_driver = pods
            .iter()
            .any(|pod| pod.is_driver() && pod.namespace == self.namespace && pod.phase != Phase::Finished);
        let (mut missing, mut misplaced) = (Vec::new(), Vec::new());
        for (scheduling, template) in self.templates.values() {
            let mut own = pods.iter().copied().filter(|pod| owner(pod) == owner(template));
            if !scheduling.selects(name, &node.labels) {
                misplaced.extend(own.filter(|pod| !pod.terminating).cloned());
                continue;
            }
            let is_taken = if template.is_driver() { has_driver } else { own.next().is_some() };
            if !is_taken && !node.not_ready && scheduling.untolerated(node).is_none() {
                has_driver |= template.is_driver();
                missing.push(template.clone());
            }
        }
        let any = !missing.is_empty() || !misplaced.is_empty();
        misplaced.into_iter().for_each(|pod| self.delete_pod(pod));
        for mut pod in missing {
            // Five characters, as the API server appends. A pod is told to be of its DaemonSet by the rest.
            pod.name = format!("{}-{:05x}", pod.name, self.serial % 0x10_0000);
            self.run_pod(pod, name);
        }
        any
    }

    pub(crate) fn take_template(&mut self, name: String, set: &DaemonSet) {
        let Some((scheduling, pod)) = template(set) else { return };
        // Pods are replaced only once deleted, so no other change of a template concerns a node.
        self.has_new_placement |= self.templates.get(&name).is_none_or(|(before, _)| *before != scheduling);
        self.templates.insert(name, (scheduling, pod));
    }

    /// What garbage collection does when a DaemonSet has been deleted.
    pub(crate) fn collect_pods_of(&mut self, name: &str, uid: Option<&str>) {
        self.templates.remove(name);
        let own = self.objects.pods().filter(|pod| uid.is_some() && owner(pod) == uid);
        own.cloned().collect::<Vec<_>>().into_iter().for_each(|pod| self.delete_pod(pod));
    }
}
