//! The chain from a driver to allocatable GPUs.

pub(crate) const DRIVER: &str = "driver";
pub(crate) const GPUS: &str = "gpus";
/// The links that a GPU pod cannot do without, in order. Other components only watch or label.
pub(crate) const ESSENTIAL: [&str; 5] = [DRIVER, "toolkit", "devicePlugin", "draDriver", GPUS];
