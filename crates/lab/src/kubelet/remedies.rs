//! Sick GPUs on a simulated node, and the pods that reset them or reboot it.

use anyhow::Result;
use gpu_driver_api::{Remedy, keys};
use gpu_driver_host::Host;
use http::Method;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;
use serde_json::json;

use super::Kubelet;
use super::status::Startup;
use crate::Lab;
use crate::cluster::MERGE_PATCH;

/// A fault of a node's first GPU, which its device plugin then holds back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Xid {
    /// Its number.
    pub number: u32,
    /// What the validator says that it calls for. `None` is an application's own XID.
    pub calls_for: Option<Remedy>,
    /// The least that cures it. Nothing cures [`Remedy::Inspect`].
    pub cured_by: Remedy,
}

impl Xid {
    /// An application's, after which the device plugin holds the GPU back all the same.
    pub const OF_APPLICATION: Self = Self { number: 94, calls_for: None, cured_by: Remedy::RestartPlugin };
    /// A memory error.
    pub const DOUBLE_BIT: Self = Self { number: 48, calls_for: Some(Remedy::Reset), cured_by: Remedy::Reset };
}

impl Lab {
    /// Makes a node's first GPU sick, or with `None` well.
    pub fn set_xid(&self, node: &str, xid: Option<Xid>) {
        self.kubelet.services.change(node, |services| services.xid = xid);
    }
}

/// Does what the pod is for, if that is a reset or a reboot.
pub(super) async fn run(kubelet: &Kubelet, pod: &Pod, spec: &PodSpec) -> Result<Startup> {
    let (Some(node), Some(work), Some(true)) = (&spec.node_name, pod.labels().get(keys::TEST), spec.host_pid)
    else {
        return Ok(Startup::Finished);
    };
    if work == "reboot" {
        let status = json!({"status": {"nodeInfo": {"bootID": format!("{:032x}", fastrand::u128(..))}}});
        kubelet
            .cluster
            .send(Method::PATCH, &format!("/api/v1/nodes/{node}/status"), MERGE_PATCH, &status)
            .await?;
        kubelet.reboot(node);
    } else if let Some(holder) = kubelet.hosts.of(node).holders().first() {
        return Ok(Startup::Failed(format!("the GPU is in use by {holder}")));
    } else {
        kubelet.services.change(node, |services| services.cure(Remedy::Reset));
    }
    Ok(Startup::Finished)
}
