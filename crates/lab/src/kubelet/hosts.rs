//! Each simulated node's kernel, and what its pods do to it.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use gpu_driver_host::{Holder, HostDriver, MemoryHost};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;

use super::components::{self, Service};
use super::driver;
use crate::{Lab, OPENS_GPU, locked};

#[derive(Default)]
pub(super) struct Hosts {
    kernels: Mutex<HashMap<String, MemoryHost>>,
    /// For each node, the UID of the driver pod that has locked the PID file.
    driver_locks: Mutex<HashMap<String, String>>,
}

impl Hosts {
    pub(super) fn of(&self, node: &str) -> MemoryHost {
        locked(&self.kernels).entry(node.into()).or_default().clone()
    }

    pub(super) fn reboot(&self, node: &str) {
        self.of(node).reboot();
        locked(&self.driver_locks).remove(node);
    }

    pub(super) fn forget(&self, node: &str) {
        locked(&self.kernels).remove(node);
        locked(&self.driver_locks).remove(node);
    }

    /// Starts a driver container. `Err` is an exit with status 1.
    pub(super) async fn start_driver(&self, pod: &Pod, digest: Option<&str>) -> Result<()> {
        let uid = pod.uid().unwrap_or_default();
        let holder = locked(&self.driver_locks).entry(node_of(pod).into()).or_insert(uid.clone()).clone();
        ensure!(holder == uid, "another driver container has locked /run/nvidia/nvidia-driver.pid");
        driver::start(&self.of(node_of(pod)), digest).await.inspect_err(|_| self.stop(pod))
    }

    /// Asks the pod's driver container to stop, if it has one that runs. `Err` means that it has to be killed.
    pub(super) async fn terminate_driver(&self, pod: &Pod, spec: &PodSpec) -> Result<()> {
        if self.holds_lock(pod) { driver::terminate(&self.of(node_of(pod)), spec).await } else { Ok(()) }
    }

    /// Starts any other pod. One that asks for a GPU opens one.
    pub(super) fn start(&self, pod: &Pod, spec: &PodSpec) {
        let (device, container) = match pod.labels().get(OPENS_GPU).map(String::as_str) {
            Some("component") => ("/dev/nvidiactl", spec.containers.first()),
            Some(_) => ("/dev/nvidia-uvm", spec.containers.first()),
            None if components::holds_driver(pod, spec) => ("/dev/nvidiactl", spec.containers.first()),
            None => ("/dev/nvidia-uvm", spec.containers.iter().find(|container| asks_for_gpu(container))),
        };
        if let (Some(container), Some(uid)) = (container, &pod.metadata.uid) {
            let process = Holder::new(fastrand::u32(1000..100_000), &container.name, device);
            self.of(node_of(pod)).open(process.in_pod(uid));
        }
    }

    /// Closes all that the pod's processes have open.
    pub(super) fn stop(&self, pod: &Pod) {
        if self.holds_lock(pod) {
            locked(&self.driver_locks).remove(node_of(pod));
        }
        if let Some(host) = locked(&self.kernels).get(node_of(pod)) {
            host.close(|holder| holder.pod_uid == pod.metadata.uid);
        }
    }

    fn holds_lock(&self, pod: &Pod) -> bool {
        locked(&self.driver_locks).get(node_of(pod)) == pod.metadata.uid.as_ref()
    }
}

fn node_of(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

fn asks_for_gpu(container: &Container) -> bool {
    let limits = container.resources.as_ref().and_then(|resources| resources.limits.as_ref());
    limits.and_then(|limits| limits.get("nvidia.com/gpu")).is_some_and(|amount| amount.0 != "0")
}

impl Lab {
    /// A simulated node's kernel. Driver pods load modules into it, GPU pods hold them, and
    /// a driver pod that stops, or else driver-manager, unloads them.
    pub fn host(&self, node: &str) -> MemoryHost {
        self.kubelet.hosts.of(node)
    }

    /// Installs a driver on the node itself. driver-manager finds it, and components start on it.
    pub fn install_host_driver(&self, node: &str, version: &str) {
        self.host(node).set_host_driver(HostDriver::Working(version.into()));
        self.kubelet.services.change(node, |services| services.on_host.push(Service::Driver));
    }

    /// Leaves the pods of this node to a real kubelet.
    pub fn expect_real_node(&self, node: &str) {
        self.kubelet.set_ready(node, false);
    }
}
