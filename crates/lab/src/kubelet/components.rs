//! What the pods of components wait for on a node, and what they provide there.
//!
//! A pod is a component's by NVIDIA's names for its `app` and its init containers. The pods of
//! [`Lab::add_operand`](crate::Lab::add_operand) have no init container, so they wait for nothing and provide nothing.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use gpu_driver_api::Remedy;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;
use tokio::sync::watch;

use super::manager;
use super::remedies::Xid;
use crate::{NAMESPACE, locked};

pub(super) const TOOLKIT_APP: &str = "nvidia-container-toolkit-daemonset";
pub(super) const DEVICE_PLUGIN_APP: &str = "nvidia-device-plugin-daemonset";
pub(super) const DRA_PLUGIN_APP: &str = "nvidia-dra-driver-kubelet-plugin";
pub(super) const VALIDATOR_APP: &str = "nvidia-operator-validator";

/// Something on a node that pods wait for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Service {
    Driver,
    Toolkit,
    DevicePlugin,
    DraPlugin,
}

/// What works on one node.
#[derive(Default)]
pub(crate) struct Services {
    /// What is installed on the host, and so outlives a reboot.
    pub(crate) on_host: Vec<Service>,
    /// Whether the kubelet needs the DRA plugin to prepare and unprepare claims. It is false on nodes whose
    /// devices a test has published by hand.
    pub(crate) asks_dra_plugin: bool,
    /// How many GPUs its latest driver does not find.
    pub(super) lost_gpus: u32,
    pub(super) xid: Option<Xid>,
    /// Into how many devices its MIG layout divides each GPU, if it does.
    pub(super) instances: Option<u32>,
    /// By the UID of a ready pod.
    from_pods: BTreeMap<String, Service>,
}

impl Services {
    pub(super) fn has(&self, service: Service) -> bool {
        self.on_host.iter().chain(self.from_pods.values()).any(|found| *found == service)
    }

    pub(super) fn cure(&mut self, step: Remedy) {
        self.xid.take_if(|xid| xid.cured_by <= step);
    }

    pub(super) fn can_handle_claims(&self) -> bool {
        !self.asks_dra_plugin || self.has(Service::DraPlugin)
    }

    /// Whether this init container would end now.
    pub(super) fn lets_pass(&self, container: &Container) -> bool {
        needs(container).iter().all(|service| self.has(*service))
    }
}

/// Each node has a channel of its own, so that a change wakes only its pods.
#[derive(Default)]
pub(crate) struct Nodes(Mutex<HashMap<String, watch::Sender<Services>>>);

impl Nodes {
    pub(crate) fn watch(&self, node: &str) -> watch::Receiver<Services> {
        locked(&self.0).entry(node.into()).or_default().subscribe()
    }

    pub(crate) fn change(&self, node: &str, change: impl FnOnce(&mut Services)) {
        locked(&self.0).entry(node.into()).or_default().send_modify(change);
    }

    pub(super) fn set_lost_gpus(&self, node: &str, count: u32) {
        let mut nodes = locked(&self.0);
        nodes
            .entry(node.into())
            .or_default()
            .send_if_modified(|it| std::mem::replace(&mut it.lost_gpus, count) != count);
    }

    pub(super) fn reboot(&self, node: &str) {
        self.change(node, |services| {
            services.from_pods.clear();
            services.cure(Remedy::Reboot);
        });
    }

    pub(super) fn forget(&self, node: &str) {
        locked(&self.0).remove(node);
    }

    /// Notes whether a pod is ready, if it is one that provides something.
    pub(super) fn set_ready(&self, pod: &Pod, spec: &PodSpec, is_ready: bool) {
        let (Some(service), Some(node), Some(uid)) = (provided_by(pod, spec), &spec.node_name, pod.uid())
        else {
            return;
        };
        locked(&self.0).entry(node.clone()).or_default().send_if_modified(|services| {
            if !is_ready {
                return services.from_pods.remove(&uid).is_some();
            }
            services.asks_dra_plugin |= service == Service::DraPlugin;
            let is_new = services.from_pods.insert(uid, service).is_none();
            if is_new && service == Service::DevicePlugin {
                services.cure(Remedy::RestartPlugin);
            }
            is_new
        });
    }
}

fn needs(container: &Container) -> &'static [Service] {
    let mut variables = container.env.iter().flatten();
    match container.name.as_str() {
        "driver-validation" if variables.any(|variable| variable.name == "WAIT_FOR_TOOLKIT") => {
            &[Service::Driver, Service::Toolkit]
        }
        "driver-validation" | "gpu-validation" => &[Service::Driver],
        "toolkit-validation" => &[Service::Driver, Service::Toolkit],
        "plugin-validation" => &[Service::DevicePlugin],
        _ => &[],
    }
}

fn has_checks(spec: &PodSpec) -> bool {
    spec.init_containers.iter().flatten().any(|container| !needs(container).is_empty())
}

fn app(pod: &Pod) -> &str {
    pod.labels().get("app").map_or("", String::as_str)
}

fn provided_by(pod: &Pod, spec: &PodSpec) -> Option<Service> {
    match app(pod) {
        _ if manager::runs_driver(spec) => Some(Service::Driver),
        _ if !has_checks(spec) => None,
        TOOLKIT_APP => Some(Service::Toolkit),
        DEVICE_PLUGIN_APP => Some(Service::DevicePlugin),
        DRA_PLUGIN_APP => Some(Service::DraPlugin),
        _ => None,
    }
}

/// Whether anything about the pod depends on what else runs on its node.
pub(super) fn depends_on_node(spec: &PodSpec) -> bool {
    has_checks(spec) || spec.resource_claims.is_some()
}

/// Whether the pod is ready only for as long as the driver is. All others check once, when they start.
pub(super) fn keeps_checking(pod: &Pod, spec: &PodSpec) -> bool {
    app(pod) == VALIDATOR_APP && has_checks(spec)
}

/// Whether it is a component that has a claim only to see the GPUs.
pub(crate) fn has_admin_claim(pod: &Pod, spec: &PodSpec) -> bool {
    spec.resource_claims.is_some()
        && pod.metadata.namespace.as_deref() == Some(NAMESPACE)
        && [VALIDATOR_APP, "nvidia-dcgm-dra", "nvidia-dcgm-exporter-dra"].contains(&app(pod))
}

/// Whether it is a component that keeps NVML open, so that the driver cannot be unloaded under it.
pub(super) fn holds_driver(pod: &Pod, spec: &PodSpec) -> bool {
    (has_checks(spec) || has_admin_claim(pod, spec)) && ![TOOLKIT_APP, VALIDATOR_APP].contains(&app(pod))
}
