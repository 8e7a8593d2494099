//! Reading the labels of Node Feature Discovery and GPU Feature Discovery. Those labels can vanish while
//! their publisher restarts, so a missing one means "unknown", not "no".

use gpu_driver_api::keys::{self, nfd};
use gpu_driver_model::Node;

/// Labels of GPU Feature Discovery, which come and go with its pod.
const GPU_FEATURES: &[&str] = &[
    "nvidia.com/cuda.",
    "nvidia.com/gpu.clique",
    "nvidia.com/gpu.compute.",
    "nvidia.com/gpu.count",
    "nvidia.com/gpu.family",
    "nvidia.com/gpu.machine",
    "nvidia.com/gpu.memory",
    "nvidia.com/gpu.mode",
    "nvidia.com/gpu.replicas",
    "nvidia.com/vgpu.",
    keys::GPU_PRODUCT,
    keys::MIG_CAPABLE,
];

fn discovered_gpu(node: &Node) -> Option<bool> {
    nfd::GPU.iter().filter_map(|key| node.labels.get(key)).map(|value| value == "true").max()
}

/// Whether a node has an NVIDIA GPU. Without Node Feature Discovery's PCI labels, `nvidia.com/gpu.present`
/// decides, whether the operator or a person set it.
pub fn has_gpu(node: &Node) -> bool {
    discovered_gpu(node).unwrap_or_else(|| node.labels.is_true(keys::GPU_PRESENT))
}

/// Whether Node Feature Discovery has labelled the node at all.
pub fn has_discovery_labels(node: &Node) -> bool {
    node.labels.iter().any(|(key, _)| key.starts_with(nfd::PREFIX))
}

/// Whether `key` is a discovery label whose publisher has not labelled this node, so that its absence proves
/// nothing.
pub(crate) fn is_unknown(node: &Node, key: &str) -> bool {
    if key.starts_with(nfd::PREFIX) {
        discovered_gpu(node).is_none() || !node.labels.contains(nfd::OS_ID)
    } else {
        GPU_FEATURES.iter().any(|prefix| key.starts_with(prefix)) && !node.labels.contains(keys::GPU_PRODUCT)
    }
}
