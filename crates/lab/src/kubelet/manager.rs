//! The init container `k8s-driver-manager` on a simulated node: the real procedure, on an in-memory host.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpu_driver_manager::{Outcome, Settings, uninstall_driver};
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;
use tokio::sync::watch;

use super::Kubelet;
use crate::control_plane::client_from;
use crate::locked;

pub(super) const CONTAINER: &str = gpu_driver_api::keys::MANAGER_CONTAINER;

/// A simulated process never ends by itself, so there is little point in waiting for one.
const HOLDER_PATIENCE: Duration = Duration::from_secs(2);
const GRACE_PERIOD: Duration = Duration::from_secs(30);

pub(super) struct Managers {
    enabled: bool,
    /// By pod UID. A run holds the receiver, and takes a message for SIGTERM.
    signals: Mutex<HashMap<String, watch::Sender<()>>>,
}

impl Managers {
    pub(super) fn new(enabled: bool) -> Self {
        Self { enabled, signals: Mutex::default() }
    }

    /// Asks the pod's manager to stop, if it is running, and waits until it has cleaned up.
    pub(super) async fn terminate(&self, pod: &Pod) {
        let Some(signal) = locked(&self.signals).remove(&pod.uid().unwrap_or_default()) else { return };
        signal.send_replace(());
        tokio::time::timeout(GRACE_PERIOD, signal.closed()).await.ok();
    }
}

pub(super) fn container(spec: &PodSpec) -> Option<&Container> {
    spec.init_containers.iter().flatten().find(|container| container.name == CONTAINER)
}

/// The VFIO manager has the init container too.
pub(super) fn runs_driver(spec: &PodSpec) -> bool {
    container(spec).is_some() && spec.containers.iter().all(|it| it.name != "nvidia-vfio-manager")
}

/// One run of the container. `Err` is a non-zero exit with its termination message, after which the
/// kubelet runs it again. The future is dropped when the node reboots.
pub(super) async fn run(kubelet: Arc<Kubelet>, pod: Arc<Pod>) -> Result<(), String> {
    let Some(spec) = pod.spec.as_ref().filter(|_| kubelet.managers.enabled) else { return Ok(()) };
    prepare_node(&kubelet, &pod, spec).await.map_err(|error| format!("{error:#}"))
}

async fn prepare_node(kubelet: &Kubelet, pod: &Pod, spec: &PodSpec) -> Result<()> {
    let (signal, mut signalled) = watch::channel(());
    locked(&kubelet.managers.signals).insert(pod.uid().unwrap_or_default(), signal);
    let mut settings = Settings::read(|name| variable(pod, spec, name))?;
    settings.timeouts.holders = HOLDER_PATIENCE;

    let client = client_from(&kubelet.cluster.kubeconfig_of_pod(pod).await?).await?;
    let host = kubelet.hosts.of(spec.node_name.as_deref().context("the pod is not bound")?);
    match uninstall_driver(&client, &host, &settings, async { signalled.changed().await.unwrap_or_default() })
        .await?
    {
        Outcome::HostDriver(version) => bail!("driver {version} is installed on the host"),
        _ => Ok(()),
    }
}

fn variable(pod: &Pod, spec: &PodSpec, name: &str) -> Option<String> {
    let variable = container(spec)?.env.iter().flatten().rfind(|variable| variable.name == name)?;
    let field = variable.value_from.as_ref().and_then(|source| source.field_ref.as_ref());
    match field.map(|field| field.field_path.as_str()) {
        Some("spec.nodeName") => spec.node_name.clone(),
        Some("metadata.namespace") => pod.namespace(),
        _ => Some(variable.value.clone().unwrap_or_default()),
    }
}
