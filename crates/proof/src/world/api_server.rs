//! Writes, with their preconditions. Every object counts its own resource versions, so that the order of
//! unrelated writes leaves no trace.

use gpu_driver_decide::Write;
use gpu_driver_model::{Node, NodePatch, Pod};

use super::World;
use crate::judge::Permit;
use crate::request::{Body, Request};
use crate::shared::Shared;
use crate::store::{Driver, Object, Set};

fn next(version: &str) -> String {
    (version.parse::<u32>().unwrap_or_default() + 1).to_string()
}

impl World {
    /// Carries a request out. `None` if the API server turns it down.
    pub(super) fn serve(&mut self, request: &Request, permit: Permit) -> Option<()> {
        let truth = self.truth.clone();
        let driver_at =
            |name, at: &str| truth.drivers.get(name).filter(|it| it.resource_version.to_string() == at);
        let set_at = |name, at: &str| truth.sets.get(name).filter(|it| it.resource_version.to_string() == at);
        match &request.body {
            Body::PatchNode { name, at, patch, .. } => {
                truth.nodes.get(name).filter(|node| node.resource_version == *at)?;
                self.patch_node(name, patch, permit);
            }
            Body::Fence { pod, token } => {
                self.edit_pod(pod, |pod| pod.driver.iter_mut().for_each(|it| it.fence.clone_from(token)));
            }
            Body::DeletePod { pod, at, successor } => {
                let pod = truth
                    .pods
                    .get(pod)
                    .filter(|it| at.as_ref().is_none_or(|at| it.resource_version == *at))?;
                // A component's next pod has the same name.
                if let Write::Evict(meant) | Write::DeletePod { pod: meant, .. } = &request.write {
                    (meant.uid == pod.uid).then_some(())?;
                }
                self.judge_removal(pod, permit);
                self.delete_pod(pod);
                let is_new = |pod: &&Pod| truth.pods.get(&pod.name).is_none();
                if let Some(successor) = successor.as_ref().filter(is_new) {
                    self.refusal_of_new_pods().is_none().then(|| self.add_pod(successor.clone()))?;
                }
            }
            Body::CreatePod(pod) if truth.pods.get(&pod.name).is_none() => {
                truth.nodes.get(&pod.node)?;
                self.add_pod(pod.clone());
            }
            Body::CreatePod(_) => return None,
            Body::PutSet { name, at: Some(at), template } => {
                let mut set = Set::clone(set_at(name, at)?);
                set.generation += i64::from(set.template.spec_digest != template.spec_digest);
                set.template = template.clone();
                self.put_set(set);
            }
            Body::PutSet { name, at: None, template } if truth.sets.get(name).is_none() => {
                let (name, uid, template) = (name.clone(), self.new_uid(), template.clone());
                // Beyond any version that an earlier DaemonSet of this name can have had.
                let resource_version = self.serial * 1000;
                self.put_set(Set {
                    name,
                    uid,
                    resource_version,
                    generation: 1,
                    template,
                    observed: None,
                    desired: 0,
                });
            }
            Body::PutSet { .. } => return None,
            Body::DeleteSet { name, at } => self.publish(Object::Set(set_at(name, at)?.clone()), false),
            Body::PutCompanion(companion) if truth.companions.get(&companion.key) == Some(companion) => {}
            Body::PutCompanion(companion) => self.publish(Object::Companion(companion.clone()), true),
            Body::DeleteCompanion(key) => {
                self.publish(Object::Companion(truth.companions.get(key)?.clone()), false)
            }
            Body::SetFinalizers { name, at, finalizers } => {
                driver_at(name, at)?;
                self.edit_driver(name, |driver| driver.finalizers.clone_from(finalizers));
            }
            Body::SetStatus { name, at, status } => {
                driver_at(name, at)?;
                self.edit_driver(name, |driver| driver.status = status.clone());
            }
        }
        Some(())
    }

    /// A patch by the operator or by driver-manager.
    pub(super) fn patch_node(&mut self, name: &str, patch: &NodePatch, permit: Permit) {
        let before = self.truth.nodes.get(name).cloned();
        let admission = self.admission;
        self.edit_node(name, |node| {
            patch.apply(node);
            Self::mutate(admission, node);
        });
        if let Some((before, after)) = before.zip(self.truth.nodes.get(name).cloned()) {
            self.judge_patch(&before, &after, permit);
        }
    }

    pub(super) fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) {
        let Some(before) = self.truth.nodes.get(name) else { return };
        let mut node = Node::clone(before);
        edit(&mut node);
        if node != **before {
            node.resource_version = next(&node.resource_version);
            self.publish(Object::node(node), true);
        }
    }

    /// Gives the pod a UID and, if it has none, a name. No name is used for two pods at once.
    pub(super) fn add_pod(&mut self, mut pod: Pod) {
        let kind = if pod.requests_gpu { "job" } else { "driver" };
        let serial = self.edit_machine(&pod.node, |machine| {
            machine.pods_made += 1;
            machine.pods_made
        });
        (pod.uid, pod.resource_version) = (format!("{kind}-{}{serial}", pod.node), "1".into());
        if pod.name.is_empty() {
            pod.name.clone_from(&pod.uid);
        }
        self.publish(Object::Pod(pod.into()), true);
    }

    /// No kubelet has to stop a pod that is not scheduled.
    pub(super) fn delete_pod(&mut self, pod: &Shared<Pod>) {
        if pod.unscheduled {
            self.publish(Object::Pod(pod.clone()), false);
        } else {
            self.edit_pod(&pod.name, |pod| pod.terminating = true);
        }
    }

    pub(super) fn edit_pod(&mut self, name: &str, edit: impl FnOnce(&mut Pod)) {
        let Some(before) = self.truth.pods.get(name) else { return };
        let mut pod = Pod::clone(before);
        edit(&mut pod);
        if pod != **before {
            pod.resource_version = next(&pod.resource_version);
            self.publish(Object::Pod(pod.into()), true);
        }
    }

    pub(super) fn edit_driver(&mut self, name: &str, edit: impl FnOnce(&mut Driver)) {
        let Some(before) = self.truth.drivers.get(name) else { return };
        let mut driver = Driver::clone(before);
        edit(&mut driver);
        if Shared::from(driver.clone()) != *before {
            driver.resource_version += 1;
            driver.generation += i64::from(driver.spec != before.spec || driver.deleting != before.deleting);
            let exists = !(driver.deleting && driver.finalizers.is_empty());
            self.publish(Object::Driver(driver.into()), exists);
        }
    }

    pub(super) fn put_set(&mut self, mut set: Set) {
        set.resource_version += 1;
        self.publish(Object::Set(set.into()), true);
    }
}
