//! The `NVIDIADriver`, `ClusterPolicy` and `GPUCluster` resources, every label, annotation and
//! state name that goes with them, and the table of [`components`].
//!
//! ```
//! use gpu_driver_api::{NvidiaDriver, NvidiaDriverSpec};
//!
//! let mut spec = NvidiaDriverSpec::default();
//! spec.version = Some("580.65.06".into());
//! let driver = NvidiaDriver::new("training", spec);
//!
//! let manifest = serde_json::to_value(&driver)?;
//! assert_eq!(manifest["kind"], "NVIDIADriver");
//! assert_eq!(manifest["spec"]["version"], "580.65.06");
//! # Ok::<(), serde_json::Error>(())
//! ```
//!
//! The program that uses this crate chooses the Kubernetes version, with a `v1_*` feature of
//! `k8s-openapi`.

#[macro_use]
mod macros;

mod cluster_policy;
pub mod components;
mod compute_domains;
mod crd;
mod dra_driver;
mod field_error;
mod gpu_cluster;
mod history;
pub mod keys;
mod monitoring;
mod nvidia_driver;
mod operands;
mod reason;
mod sandbox;
mod shapes;
mod state;
mod status;
mod upgrade_policy;

pub use cluster_policy::*;
pub use compute_domains::{compute_domain_crds, may_replace_compute_domain_crd};
pub use crd::crds;
pub use dra_driver::*;
pub use field_error::FieldError;
pub use gpu_cluster::*;
pub use history::*;
pub use monitoring::*;
pub use nvidia_driver::*;
pub use operands::*;
pub use reason::{Attention, Reason};
pub use sandbox::*;
pub use shapes::*;
pub use state::UpgradeState;
pub use status::*;
pub use upgrade_policy::*;
