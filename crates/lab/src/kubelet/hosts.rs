//! Each simulated node's kernel, and what its pods do to it.

use std::collections::HashMap;
use std::sync::Mutex;

use gpu_driver_api::keys;
use gpu_driver_host::{Holder, MemoryHost};
use k8s_openapi::api::core::v1::{Container, Pod};

use super::manager;
use crate::{Lab, locked};

#[derive(Default)]
pub(super) struct Hosts(Mutex<HashMap<String, MemoryHost>>);

impl Hosts {
    pub(super) fn of(&self, node: &str) -> MemoryHost {
        locked(&self.0).entry(node.into()).or_default().clone()
    }

    pub(super) fn forget(&self, node: &str) {
        locked(&self.0).remove(node);
    }

    /// A driver pod loads its modules, which outlive it. A pod that asks for a GPU opens one.
    pub(super) fn start(&self, pod: &Pod) {
        let (Some(spec), Some(uid)) = (&pod.spec, &pod.metadata.uid) else { return };
        let host = self.of(spec.node_name.as_deref().unwrap_or_default());
        if let Some(manager) = manager::container(spec) {
            let digest = manager.env.iter().flatten().rfind(|variable| variable.name == keys::DIGEST_ENV);
            host.load_driver(digest.and_then(|variable| variable.value.as_deref()).unwrap_or_default());
        } else if let Some(container) = spec.containers.iter().find(|container| asks_for_gpu(container)) {
            host.open(
                Holder::new(fastrand::u32(1000..100_000), &container.name, "/dev/nvidia-uvm").in_pod(uid),
            );
        }
    }

    pub(super) fn stop(&self, pod: &Pod) {
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
        if let Some(host) = node.and_then(|node| locked(&self.0).get(node).cloned()) {
            host.close(|holder| holder.pod_uid == pod.metadata.uid);
        }
    }
}

fn asks_for_gpu(container: &Container) -> bool {
    let limits = container.resources.as_ref().and_then(|resources| resources.limits.as_ref());
    limits.and_then(|limits| limits.get("nvidia.com/gpu")).is_some_and(|amount| amount.0 != "0")
}

impl Lab {
    /// A simulated node's kernel. Driver pods load modules into it, GPU pods hold them, and
    /// driver-manager unloads them.
    pub fn host(&self, node: &str) -> MemoryHost {
        self.kubelet.hosts.of(node)
    }

    /// Leaves the pods of this node to a real kubelet.
    pub fn expect_real_node(&self, node: &str) {
        self.kubelet.set_ready(node, false);
    }
}
