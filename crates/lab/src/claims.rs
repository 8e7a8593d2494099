//! GPUs that are handed out by Dynamic Resource Allocation.

use anyhow::Result;
use serde_json::{Value, json};

use crate::{Lab, WORKLOAD_NAMESPACE};

pub(crate) const DRIVER: &str = "gpu.nvidia.com";
/// The name of the ResourceClaimTemplate of [`Lab::add_claim_template`].
pub const CLAIM_TEMPLATE: &str = "one-gpu";

impl Lab {
    /// Whether the cluster serves `resource.k8s.io/v1` and runs the claim controller, as from Kubernetes 1.34.
    pub fn has_dra(&self) -> bool {
        self.cluster.plane.has_dra()
    }

    /// Adds the ResourceClaimTemplate that [`GpuJob::by_claim`](crate::GpuJob::by_claim) names: one device of the
    /// DeviceClass `gpu.nvidia.com`.
    pub async fn add_claim_template(&self) -> Result<()> {
        let requests = json!([{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]);
        let spec = json!({"spec": {"devices": {"requests": requests}}});
        let mut template = object("ResourceClaimTemplate", CLAIM_TEMPLATE, spec);
        template["metadata"]["namespace"] = WORKLOAD_NAMESPACE.into();
        self.apply(template).await.map(drop)
    }

    /// For a node without a DRA plugin pod, does what one would: publishes the node's GPUs in a ResourceSlice with the
    /// node's name, under the DeviceClass `gpu.nvidia.com`. The scheduler then allocates claims for them.
    pub async fn publish_gpus(&self, node: &str, count: usize) -> Result<()> {
        let class = json!({"selectors": [{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}]});
        self.apply(object("DeviceClass", DRIVER, class)).await?;
        self.apply(slice(node, node, "gpu", count)).await.map(drop)
    }
}

/// A ResourceSlice of `count` devices, whose attribute `type` is `kind`.
pub(crate) fn slice(name: &str, node: &str, kind: &str, count: usize) -> Value {
    let device = |index| json!({"name": format!("{kind}-{index}"), "attributes": {"type": {"string": kind}}});
    let spec = json!({
        "driver": DRIVER, "nodeName": node, "devices": (0..count).map(device).collect::<Value>(),
        "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
    });
    object("ResourceSlice", name, spec)
}

fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}
