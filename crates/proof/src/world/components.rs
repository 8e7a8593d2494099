//! The ClusterPolicy's components: their spec, and what a kubelet does with their pods.

use gpu_driver_model::{Phase, Pod, Second};
use serde_json::{Value, json};

use super::World;
use crate::store::{Object, Set};
use crate::{CRASHING, TOOLKIT};

/// The sections of a ClusterPolicy that are on by default. In a world, each is off until it is given a version.
pub(crate) const SECTIONS: [&str; 6] =
    ["toolkit", "validator", "devicePlugin", "gfd", "dcgmExporter", "migManager"];

impl World {
    pub(super) fn add_cluster_policy(&mut self) {
        let mut spec = json!({"driver": {"useNvidiaDriverCRD": true}, "dcgm": {"enabled": false}});
        SECTIONS.iter().for_each(|section| spec[section] = json!({"enabled": false}));
        self.publish(Object::Policy(spec.into()), true);
    }

    pub(super) fn set_component(&mut self, section: &str, version: &str) {
        let mut spec = Value::clone(&self.truth.policy);
        if spec.is_null() {
            return;
        }
        spec[section] = match section {
            "validator" | "sandboxWorkloads" => json!({"enabled": true}),
            _ => {
                json!({"enabled": true, "repository": "registry.example", "image": "component", "version": version})
            }
        };
        self.publish(Object::Policy(spec.into()), true);
    }

    /// A pod has its DaemonSet's name and its node's, as five characters, and a UID that does not depend on other pods.
    pub(super) fn add_component_pod(&mut self, set: &Set, mut pod: Pod) {
        pod.name = format!("{}-{:0>5}", set.name, pod.node);
        let serial = self.edit_machine(&pod.node, |machine| {
            let made = machine.component_pods_made.entry(set.name.clone()).or_default();
            *made += 1;
            *made
        });
        (pod.uid, pod.resource_version) = (format!("{}-{serial}", pod.name), "1".into());
        pod.created = Second::of(self.now);
        pod.component.iter_mut().for_each(|it| it.owner_uid = set.uid.as_str().into());
        self.publish(Object::Pod(pod.into()), true);
    }

    /// Each waits for the driver, and all others for the toolkit.
    pub(super) fn component_can_start(&self, pod: &Pod) -> bool {
        let works = |pod: &Pod| pod.ready && !pod.terminating;
        let is_toolkit = |pod: &Pod| pod.name.starts_with(TOOLKIT);
        let has_toolkit = self.truth.sets.get(TOOLKIT).is_none()
            || is_toolkit(pod)
            || self.truth.pods_on(&pod.node).any(|other| is_toolkit(other) && works(other));
        has_toolkit && self.truth.drivers_on(&pod.node).any(|driver| works(driver))
    }

    pub(super) fn start_component(&mut self, pod: &Pod) {
        let works = pod.labels.get(IMAGE_VERSION) != Some(CRASHING);
        let since = Second::of(self.now);
        self.edit_pod(&pod.name, |pod| {
            (pod.phase, pod.ready, pod.ready_since) = (Phase::Running, works, since.filter(|_| works));
            pod.component.iter_mut().for_each(|it| it.is_failing = !works);
        });
        self.report_from(pod);
    }
}

/// A trimmed pod of a component has no image, so a world labels it with that one's version.
pub(crate) const IMAGE_VERSION: &str = "image-version";
