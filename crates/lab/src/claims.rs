//! GPUs that are handed out by Dynamic Resource Allocation.

use anyhow::Result;
use serde_json::{Value, json};

use crate::Lab;

const DRIVER: &str = "gpu.nvidia.com";

impl Lab {
    /// Whether the cluster serves `resource.k8s.io/v1` and runs the claim controller, as from Kubernetes 1.34.
    pub fn has_dra(&self) -> bool {
        self.cluster.plane.has_dra()
    }

    /// Does what NVIDIA's DRA plugin does once it is up: publishes the node's GPUs in a ResourceSlice with the
    /// node's name, under the DeviceClass `gpu.nvidia.com`. The scheduler then allocates claims for them.
    pub async fn publish_gpus(&self, node: &str, count: usize) -> Result<()> {
        let object = |kind, name, spec| json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        let class = json!({"selectors": [{"cel": {"expression": format!("device.driver == '{DRIVER}'")}}]});
        self.apply(object("DeviceClass", DRIVER, class)).await?;
        let device =
            |index| json!({"name": format!("gpu-{index}"), "attributes": {"type": {"string": "gpu"}}});
        let slice = json!({
            "driver": DRIVER, "nodeName": node, "devices": (0..count).map(device).collect::<Value>(),
            "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
        });
        self.apply(object("ResourceSlice", node, slice)).await.map(drop)
    }
}
