//! What happens on a simulated node when the init container `k8s-driver-manager` runs.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;

use super::Kubelet;

pub(super) const CONTAINER: &str = "k8s-driver-manager";

/// One run of the container. `Err` is a non-zero exit with its termination message, after which the
/// kubelet runs it again. The future is dropped when the pod is deleted or the node reboots.
///
/// A simulated node has no modules to unload, so the run succeeds at once.
pub(super) async fn run(_kubelet: Arc<Kubelet>, _pod: Arc<Pod>) -> Result<(), String> {
    Ok(())
}
