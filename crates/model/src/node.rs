use gpu_driver_api::keys;
use k8s_openapi::api::core::v1::Taint;
use serde::Deserialize;

use crate::meta::Meta;
use crate::taint::RawTaint;
use crate::{Labels, Named};

/// What decisions need of a Node.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "Wire")]
#[non_exhaustive]
pub struct Node {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// The version of this copy.
    pub resource_version: String,
    /// All its labels.
    pub labels: Labels,
    /// Its `nvidia.com/` annotations, and those that hold off autoscalers.
    pub annotations: Labels,
    /// Whether it is cordoned.
    pub unschedulable: bool,
    /// Its taints. A date that is out of range shows as none, and a [`NodePatch`](crate::NodePatch) keeps it.
    pub taints: Vec<Taint>,
    pub(crate) far_dated_taints: Box<[RawTaint]>,
    /// Whether its `Ready` condition is anything but `True`.
    pub not_ready: bool,
    /// Whether it is being deleted.
    pub deleting: bool,
    /// The OS, as the kubelet names it.
    pub os_image: String,
    /// The running kernel.
    pub kernel: String,
    /// Changes with every boot.
    pub boot_id: String,
    /// The container runtime, such as `containerd://2.1.0`.
    pub runtime: String,
    /// The kubelet's version, whose suffix tells some distributions, as in `v1.34.1+k3s1`.
    pub kubelet_version: String,
    /// How many GPUs, shares of GPUs and MIG devices a device plugin has made allocatable.
    pub allocatable_gpus: u32,
}

impl Node {
    /// Whether [`Node::annotations`] shows this annotation when the real node has it. Others are dropped to
    /// save memory.
    pub fn keeps_annotation(key: &str) -> bool {
        key.starts_with("nvidia.com/") || keys::AUTOSCALER_GUARDS.iter().any(|(guard, _)| *guard == key)
    }

    /// Whether it has a taint with this key.
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// Whether it is being deleted, or an autoscaler has begun to remove it.
    pub fn is_being_removed(&self) -> bool {
        self.deleting || keys::AUTOSCALER_REMOVAL_TAINTS.iter().any(|key| self.has_taint(key))
    }
}

impl Named for Node {
    fn key(&self) -> (&str, &str) {
        ("", &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}

wire_objects! {
    Wire { metadata: Meta, spec: Spec, status: Status }
    Spec { unschedulable: bool, taints: Vec<RawTaint> }
    Status { conditions: Vec<Condition>, node_info: Info, allocatable: Labels }
    Condition { r#type: String, status: String }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Info {
    os_image: String,
    kernel_version: String,
    #[serde(rename = "bootID")]
    boot_id: String,
    container_runtime_version: String,
    kubelet_version: String,
}

fn count_gpus(allocatable: &Labels) -> u32 {
    let is_gpu = |name: &str| name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-");
    // Kubernetes writes 2000 as `2k`.
    let count = |amount: &str| amount.replace('k', "000").parse().unwrap_or(0);
    allocatable.iter().filter(|(name, _)| is_gpu(name)).map(|(_, it)| count(it)).fold(0, u32::saturating_add)
}

impl From<Wire> for Node {
    fn from(Wire { metadata, spec, status }: Wire) -> Self {
        Self {
            name: metadata.name,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            labels: metadata.labels,
            annotations: metadata.annotations.iter().filter(|(key, _)| Self::keeps_annotation(key)).collect(),
            unschedulable: spec.unschedulable,
            taints: spec.taints.iter().map(RawTaint::read).collect(),
            far_dated_taints: spec.taints.into_iter().filter(RawTaint::has_far_date).collect(),
            not_ready: status
                .conditions
                .iter()
                .any(|condition| condition.r#type == "Ready" && condition.status != "True"),
            deleting: metadata.deletion_timestamp.is_some(),
            os_image: status.node_info.os_image,
            kernel: status.node_info.kernel_version,
            boot_id: status.node_info.boot_id,
            runtime: status.node_info.container_runtime_version,
            kubelet_version: status.node_info.kubelet_version,
            allocatable_gpus: count_gpus(&status.allocatable),
        }
    }
}
