//! How device plugins and GPU-sharing schedulers mark the pods that they give a GPU to.

use crate::{Labels, syntax};

const GPU_RESOURCES: &[&str] = &[
    "nvidia.com/gpu*",
    "nvidia.com/mig-*",
    // Dynamic Resource Allocation offers each DeviceClass as an extended resource.
    "deviceclass.resource.kubernetes.io/gpu.nvidia.com",
    "deviceclass.resource.kubernetes.io/mig.nvidia.com",
    "deviceclass.resource.kubernetes.io/vfio.gpu.nvidia.com",
    "deviceclass.resource.kubernetes.io/compute-domain-default-channel.nvidia.com",
    "volcano.sh/vgpu-*",
    "volcano.sh/gpu-*",
    "koordinator.sh/gpu*",
    "aliyun.com/gpu-*",
];

/// With these, a pod asks KAI or Run:ai for a part of a GPU. It requests no resource.
const SHARE_ANNOTATIONS: [&str; 2] = ["gpu-fraction", "gpu-memory"];

/// KAI and Run:ai hold each shared GPU with a reservation pod. These are its `app` label and its namespace.
const RESERVATIONS: [&str; 2] = ["kai-resource-reservation", "runai-reservation"];

/// The label of the daemon that NVIDIA's DRA driver runs on a node while a compute domain has pods there.
const COMPUTE_DOMAIN: &str = "resource.nvidia.com/computeDomain";

pub(super) fn is_gpu_resource(name: &str) -> bool {
    GPU_RESOURCES.iter().any(|pattern| syntax::matches_resource(pattern, name))
}

pub(super) fn asks_for_share(annotations: &Labels) -> bool {
    let is_something = |amount: &str| !amount.is_empty() && amount.parse() != Ok(0.0_f64);
    let is_of_container =
        |key: &str| key.starts_with("nvidia.com/container.") && key.ends_with(".gpu-memory.request");
    annotations.iter().any(|(key, amount)| {
        (SHARE_ANNOTATIONS.contains(&key) || is_of_container(key)) && is_something(amount)
    })
}

pub(super) fn is_reservation(namespace: &str, labels: &Labels) -> bool {
    let app = labels.get(gpu_driver_api::keys::APP).unwrap_or_default();
    RESERVATIONS.contains(&app) || RESERVATIONS.contains(&namespace)
}

/// Only namespaces count here, since any tenant can choose a label. KAI's webhook shows it before the first job.
pub(super) fn shows_gpu_sharing<'a>(
    namespace: &str,
    mut arguments: impl Iterator<Item = &'a String>,
) -> bool {
    RESERVATIONS.contains(&namespace)
        || (namespace == "kai-scheduler"
            && arguments.any(|argument| argument == "--gpu-sharing-enabled=true"))
}

pub(super) fn is_compute_domain_daemon(labels: &Labels) -> bool {
    labels.contains(COMPUTE_DOMAIN)
}
