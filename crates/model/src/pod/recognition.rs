use serde::{Deserialize, Deserializer};

use super::{Pod, wire};
use crate::{Selector, syntax};

/// How to read pods for a driver other than NVIDIA's GPU driver.
///
/// A [`Pod`] keeps no annotations, and says whether it asks for a GPU as a plain flag. So whose driver
/// and devices are meant must be known when it is read.
#[derive(Clone, Debug)]
pub struct PodRecognition {
    driver_pods: Selector,
    resources: Vec<String>,
    fence_key: String,
}

impl PodRecognition {
    /// Pods that match `driver_pods` get [`Pod::driver`], with the fence from the annotation `fence_key`.
    /// Pods that ask for one of `resources` get [`Pod::requests_gpu`]. A final `*` there matches any ending.
    pub fn new(driver_pods: Selector, resources: Vec<String>, fence_key: String) -> Self {
        Self { driver_pods, resources, fence_key }
    }

    /// Reads a pod from the API server's JSON.
    pub fn read<'de, D: Deserializer<'de>>(&self, json: D) -> Result<Pod, D::Error> {
        let pod = wire::Pod::deserialize(json)?;
        Ok(pod.for_other_driver(&self.driver_pods, &self.fence_key, |name| self.is_device(name)))
    }

    fn is_device(&self, resource: &str) -> bool {
        self.resources.iter().any(|pattern| syntax::matches_resource(pattern, resource))
    }
}
