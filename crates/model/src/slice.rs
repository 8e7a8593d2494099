use serde::Deserialize;

use crate::Named;
use crate::meta::Meta;

/// What decisions need of a ResourceSlice of NVIDIA's DRA driver.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire")]
#[non_exhaustive]
pub struct GpuSlice {
    /// Its name.
    pub name: String,
    /// The version of this copy.
    pub resource_version: String,
    /// The node whose devices it lists. Empty if they belong to none.
    pub node: String,
    /// How many devices it lists, MIG and VFIO devices included.
    pub devices: usize,
    /// How many of those are whole GPUs for containers.
    pub whole_gpus: usize,
    /// How many are MIG devices.
    pub mig_devices: usize,
    /// How many of them the plugin has tainted for an XID, or as lost.
    pub unhealthy_devices: usize,
    /// The generation of its pool. While a pool is rewritten, only the slices of the latest count.
    pub generation: i64,
}

impl GpuSlice {
    /// The field selector for the ResourceSlices that it can be read from.
    pub const FIELDS: &str = "spec.driver=gpu.nvidia.com";
}

impl Named for GpuSlice {
    fn key(&self) -> (&str, &str) {
        ("", &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}

wire_objects! {
    Wire { metadata: Meta, spec: Spec }
    Spec { node_name: String, pool: Pool, devices: Option<Vec<Device>> }
    Pool { generation: i64 }
    Device { attributes: Attributes, taints: Vec<Taint>, basic: Basic }
    Basic { attributes: Attributes, taints: Vec<Taint> }
    Taint { key: String, effect: String }
    Attributes { r#type: Attribute }
    Attribute { string: String }
}

impl Device {
    fn is_unhealthy(&self) -> bool {
        let is_fault = |it: &Taint| ["gpu.nvidia.com/xid", "gpu.nvidia.com/gpu-lost"].contains(&&*it.key);
        self.taints.iter().chain(&self.basic.taints).any(|it| is_fault(it) && it.effect != "None")
    }
}

impl From<Wire> for GpuSlice {
    fn from(Wire { metadata, spec }: Wire) -> Self {
        let devices = spec.devices.unwrap_or_default();
        // The API's first version has the attributes one level deeper.
        let types = || devices.iter().flat_map(|it| [&it.attributes.r#type, &it.basic.attributes.r#type]);
        let count = |wanted: &str| types().filter(|it| it.string == wanted).count();
        Self {
            name: metadata.name,
            resource_version: metadata.resource_version,
            node: spec.node_name,
            devices: devices.len(),
            whole_gpus: count("gpu"),
            mig_devices: count("mig"),
            unhealthy_devices: devices.iter().filter(|it| it.is_unhealthy()).count(),
            generation: spec.pool.generation,
        }
    }
}
