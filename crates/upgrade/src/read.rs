//! Reading the API server's JSON into trimmed objects that keep what one profile's driver needs.

use gpu_driver_api::keys::{AUTOSCALER_GUARDS, KURED_REBOOT, QUARANTINE};
use gpu_driver_model::{Claim, Node, Pod};
use serde::Deserialize;
use serde_json::{Error, Value};

use crate::profile::Profile;
use crate::standing::Standing;

impl Profile {
    /// Reads a Node, and where it stands in an upgrade of this driver.
    pub fn read_node(&self, json: &Value) -> Result<(Node, Standing), Error> {
        let mut node = Node::deserialize(json)?;
        if !self.is_nvidia() {
            let guards = AUTOSCALER_GUARDS.map(|(key, _)| key);
            let wanted =
                self.keys().node_annotations().into_iter().chain(guards).chain([QUARANTINE, KURED_REBOOT]);
            let annotations = &json["metadata"]["annotations"];
            node.annotations = wanted.filter_map(|key| Some((key, annotations[key].as_str()?))).collect();
        }
        let standing = Standing::under(self, &node);
        Ok((node, standing))
    }

    /// Reads a Pod. [`Pod::driver`] and [`Pod::requests_gpu`] then speak of this driver and its devices.
    pub fn read_pod(&self, json: &Value) -> Result<Pod, Error> {
        match self.other_vendor() {
            Some(vendor) => vendor.pods.read(json),
            None => Pod::deserialize(json),
        }
    }

    /// Reads a ResourceClaim. [`Claim::gpu`] and [`Claim::gpu_admin`] then speak of this driver's devices.
    pub fn read_claim(&self, json: &Value) -> Result<Claim, Error> {
        let mut claim = Claim::deserialize(json)?;
        if let Some(vendor) = self.other_vendor() {
            let allocated = json["status"]["allocation"]["devices"]["results"].as_array();
            let is_ours = |device: &&Value| vendor.dra_drivers.iter().any(|name| device["driver"] == *name);
            let devices: Vec<_> = allocated.into_iter().flatten().filter(is_ours).collect();
            claim.gpu = devices.iter().any(|device| device["adminAccess"] != true);
            claim.gpu_admin = devices.iter().any(|device| device["adminAccess"] == true);
        }
        Ok(claim)
    }
}
