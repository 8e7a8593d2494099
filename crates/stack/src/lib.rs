//! The components between a GPU driver and a pod, as typed objects: container toolkit, device plugin, DRA
//! driver, DCGM and the rest. No I/O.
//!
//! ```
//! use gpu_driver_api::{ClusterPolicy, ClusterPolicySpec};
//! use gpu_driver_render::Site;
//! use gpu_driver_stack::{Platform, Runtime, of_policy};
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
//! `policy` and `gpu_cluster` decide which parts are on. Each part is one file in `parts/`, and `pod/` holds the
//! rules that all pods follow.
//!
//! Every DaemonSet is `OnDelete`, and its template carries a fingerprint of the settings that need a new pod.
//! The fingerprint is made from the spec, not from the pod, so a pod can be written differently by a later
//! release and restart nothing.

mod access;
mod adoption;
mod claims;
mod context;
mod gpu_cluster;
mod handover;
mod notes;
mod parts;
mod pod;
mod policy;
pub mod profiles;
mod program;
mod quantity;
mod runtime;
mod service;
mod stack;

pub use adoption::has_same_settings;
pub use gpu_cluster::of_gpu_cluster;
pub use policy::of_policy;
pub use runtime::Runtime;
pub use stack::{Grants, Objects, PART_LABEL, Part, Platform, Stack, Workload};
