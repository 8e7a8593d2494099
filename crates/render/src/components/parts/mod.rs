//! One file for each part. Each has its identity, and a function from the spec to its objects.

pub(crate) mod compute_domains;
pub(crate) mod dcgm;
pub(crate) mod dcgm_exporter;
pub(crate) mod device_plugin;
pub(crate) mod dra;
pub(crate) mod dra_driver;
pub(crate) mod dra_validator;
pub(crate) mod feature_discovery;
mod mig_layouts;
pub(crate) mod mig_manager;
pub(crate) mod mps;
pub(crate) mod node_status_exporter;
pub(crate) mod plugin_config;
pub(crate) mod runtime_classes;
pub(crate) mod sandbox;
pub(crate) mod sandbox_managers;
pub(crate) mod toolkit;
pub(crate) mod validator;
mod vgpu_layouts;
