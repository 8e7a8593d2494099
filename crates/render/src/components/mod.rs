//! The components between a GPU driver and a pod: container toolkit, device plugin, DRA driver, DCGM and the rest.
//!
//! ```
//! use gpu_driver_api::{ClusterPolicy, ClusterPolicySpec};
//! use gpu_driver_render::Site;
//! use gpu_driver_render::components::{Platform, Runtime, of_policy};
//!
//! let mut site = Site::new("gpu-operator", "registry.example/gpu-driver-operator:0.1.0");
//! site.default_images.toolkit = "nvcr.io/nvidia/k8s/container-toolkit:v1.20.0".into();
//! let mut platform = Platform::default();
//! platform.runtimes = vec![Runtime::Containerd, Runtime::K3s];
//!
//! let stack = of_policy(&ClusterPolicy::new("policy", ClusterPolicySpec::default()), &site, &platform);
//! let names: Vec<_> = stack.parts.iter().map(|part| part.name).collect();
//! assert_eq!(names, ["runtimeClasses", "toolkit", "validator"]);
//! assert_eq!(stack.parts[1].objects.clone()?.daemon_sets.len(), 2);
//! # Ok::<(), gpu_driver_api::FieldError>(())
//! ```
//!
//! `resources` decides which parts are on. Each part is one file in `parts/`.

mod adoption;
mod claims;
mod context;
mod handover;
mod helper;
mod notes;
mod parts;
mod pods;
mod policy;
pub mod profiles;
mod resources;
mod runtime;
mod service;
mod stack;
mod workload;

pub use adoption::has_same_settings;
pub use resources::{of_gpu_cluster, of_policy};
pub use runtime::Runtime;
pub use stack::{Grants, Objects, PART_LABEL, Part, Platform, Stack, Workload};
