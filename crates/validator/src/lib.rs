//! Checks a node's GPU driver, and starts the GPU software on it in order.
//!
//! This is the whole of the program `nvidia-validator`. [`run`] is one of its components, [`launch`] starts a
//! program in one of NVIDIA's images, and [`probe`] answers the kubelet. They pass results on through files in
//! `/run/nvidia/validations`, of which `driver-ready` says where the driver is:
//!
//! ```
//! use gpu_driver_validator::DriverRoots;
//!
//! let text = DriverRoots::container("/run/nvidia/driver").to_string();
//! assert!(text.starts_with("IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/run/nvidia/driver\n"));
//!
//! let roots = DriverRoots::parse(&text).expect("it has all five lines");
//! assert!(!roots.is_host_driver());
//! ```
//!
//! The program that uses this crate chooses the TLS library, with features of `kube`.

mod cluster;
mod components;
mod devices;
mod error;
mod files;
mod gpu;
mod install;
mod installation;
mod launch;
mod mig_gate;
mod ready;
mod recheck;
mod rules;
mod settings;
mod sick;
mod toolkit;
mod vfio;
mod wake;

pub use crate::cluster::Connect;
pub use crate::components::{Probe, probe, run};
pub use crate::error::Error;
pub use crate::install::copy_launcher;
pub use crate::launch::launch;
pub use crate::rules::operand::Operand;
pub use crate::rules::roots::DriverRoots;
pub use crate::settings::{Component, Settings};
pub use crate::wake::write_termination_message;
