use std::collections::BTreeMap;

use serde::Deserialize;

use crate::Named;
use crate::meta::Meta;

/// The DRA drivers whose devices need the kernel modules. A compute domain's are channels between GPUs.
const GPU_DRIVERS: [&str; 2] = ["gpu.nvidia.com", "compute-domain.nvidia.com"];

/// What decisions need of a ResourceClaim.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "Wire")]
#[non_exhaustive]
pub struct Claim {
    /// Its name.
    pub name: String,
    /// Its namespace.
    pub namespace: String,
    /// The version of this copy.
    pub resource_version: String,
    /// Whether devices have been chosen for it.
    pub allocated: bool,
    /// Whether it has an NVIDIA GPU, or a device of a compute domain, for ordinary use.
    pub gpu: bool,
    /// Whether it has admin access to an NVIDIA GPU.
    pub gpu_admin: bool,
}

/// Claims by namespace and name.
#[derive(Clone, Debug, Default)]
pub struct Claims(BTreeMap<String, BTreeMap<String, Claim>>);

impl Claims {
    /// The claim with this name.
    pub fn get(&self, namespace: &str, name: &str) -> Option<&Claim> {
        self.0.get(namespace)?.get(name)
    }

    /// Adds or replaces a claim.
    pub fn insert(&mut self, claim: Claim) {
        self.0.entry(claim.namespace.clone()).or_default().insert(claim.name.clone(), claim);
    }

    /// Forgets a claim.
    pub fn remove(&mut self, namespace: &str, name: &str) {
        if self.0.get_mut(namespace).is_some_and(|claims| claims.remove(name).is_some() && claims.is_empty())
        {
            self.0.remove(namespace);
        }
    }
}

impl FromIterator<Claim> for Claims {
    fn from_iter<I: IntoIterator<Item = Claim>>(all: I) -> Self {
        let mut claims = Self::default();
        all.into_iter().for_each(|claim| claims.insert(claim));
        claims
    }
}

impl Claim {
    /// The versions of `resource.k8s.io` that it can be read from, newest first.
    pub const VERSIONS: &[&str] = &["v1", "v1beta2", "v1beta1"];
}

impl Named for Claim {
    fn key(&self) -> (&str, &str) {
        (&self.namespace, &self.name)
    }

    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}

wire_objects! {
    Wire { metadata: Meta, status: Status }
    Status { allocation: Option<Allocation> }
    Allocation { devices: Devices }
    Devices { results: Vec<Device> }
    Device { driver: String, admin_access: Option<bool> }
}

impl From<Wire> for Claim {
    fn from(Wire { metadata, status }: Wire) -> Self {
        let has_gpu = |admin: bool| {
            let mut devices = status.allocation.iter().flat_map(|allocation| &allocation.devices.results);
            devices.any(|device| {
                GPU_DRIVERS.contains(&device.driver.as_str()) && device.admin_access.unwrap_or(false) == admin
            })
        };
        Self {
            allocated: status.allocation.is_some(),
            gpu: has_gpu(false),
            gpu_admin: has_gpu(true),
            name: metadata.name,
            namespace: metadata.namespace,
            resource_version: metadata.resource_version,
        }
    }
}
