//! The driver container on a simulated node. It does to the kernel what NVIDIA's entry points do.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_host::{Host, MemoryHost};
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;

use crate::workloads::COMPONENT_LABEL;

/// Whether the pod's image is of a kind that reads and stores `DRIVER_CONFIG_DIGEST`. Precompiled images
/// and the vGPU manager do not.
pub(super) fn is_compiling_image(pod: &Pod) -> bool {
    let has_label = |key: &str, value: &str| pod.labels().get(key).is_some_and(|found| found == value);
    !has_label(keys::PRECOMPILED, "true")
        && !has_label(COMPONENT_LABEL, "nvidia-vgpu-host-manager")
        && !has_label("app", "nvidia-vgpu-manager-daemonset")
}

pub(super) fn digest(spec: &PodSpec) -> Option<&str> {
    let mut variables = spec.containers.first()?.env.iter().flatten();
    variables.rfind(|variable| variable.name == keys::DIGEST_ENV)?.value.as_deref()
}

/// Keeps loaded modules that have this digest, and replaces any others. `digest` is `None` for an image
/// that has no digest path. `Err` is an exit with status 1.
pub(super) async fn start(host: &MemoryHost, digest: Option<&str>) -> Result<()> {
    let stored = host.loaded_digest()?;
    if digest.is_none() || digest != stored.as_deref() {
        unload(host).await?;
    }
    // An image without the digest path leaves an earlier driver's digest in place.
    host.load_driver(digest.or(stored.as_deref()).unwrap_or_default());
    Ok(())
}

/// The `preStop` hook, and then SIGTERM. The stored digest outlives the modules. `Err` means that they are
/// in use: they stay, and so does the container until it is killed.
pub(super) async fn terminate(host: &MemoryHost, spec: &PodSpec) -> Result<()> {
    let lifecycle = spec.containers.first().and_then(|container| container.lifecycle.as_ref());
    if lifecycle.is_some_and(|hooks| hooks.pre_stop.is_some()) {
        host.remove_ready_markers()?;
    }
    unload(host).await?;
    Ok(host.unmount_driver_root()?)
}

async fn unload(host: &MemoryHost) -> Result<()> {
    let modules = host.modules()?;
    let uses: Vec<_> = modules.in_use().iter().map(ToString::to_string).collect();
    ensure!(uses.is_empty(), "cannot unload the driver, which is in use: {}", uses.join(", "));
    for module in modules.unload_order() {
        host.unload(module).await?;
    }
    Ok(())
}
