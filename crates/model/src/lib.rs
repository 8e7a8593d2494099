//! Trimmed nodes and pods, and the rules for cordoning and emptying a node. No I/O.
//!
//! The types deserialize straight from the API server's JSON and keep only what decisions need, so
//! a fleet of thousands of nodes fits in a few megabytes.
//!
//! ```
//! use gpu_driver_model::cordon::{self, Holder};
//! use gpu_driver_model::{Node, NodePatch};
//!
//! // An administrator has cordoned this node.
//! let mut node: Node = serde_json::from_str(r#"{"metadata": {"name": "gpu-1"}, "spec": {"unschedulable": true}}"#)?;
//!
//! for step in [cordon::cordon, cordon::release] {
//!     let mut patch = NodePatch::default();
//!     step(&node, Holder::Operator, &mut patch);
//!     patch.apply(&mut node);
//! }
//! assert!(node.unschedulable);
//! # Ok::<(), serde_json::Error>(())
//! ```

#[macro_use]
mod meta;

mod backoff;
mod batch_job;
mod budget;
pub mod build;
mod claim;
pub mod cordon;
pub mod device_list;
mod driver_users;
pub mod eviction;
pub mod json;
mod kured;
mod labels;
mod node;
mod node_maintenance;
pub mod operands;
mod outline;
mod patch;
mod pod;
mod scheduling;
mod second;
mod selector;
mod slice;
pub mod syntax;
mod taint;
mod update;

pub use backoff::Backoff;
pub use batch_job::{BatchJob, BatchJobs};
pub use budget::DisruptionBudget;
pub use claim::{Claim, Claims};
pub use driver_users::DriverUsers;
pub use kured::KuredLock;
pub use labels::Labels;
pub use meta::{Named, is_newer};
pub use node::{Annotation, Node, NodeCondition, Sickness};
pub use node_maintenance::NodeMaintenance;
pub use outline::DaemonSetOutline;
pub use patch::NodePatch;
pub use pod::{ComponentPod, Controller, DriverPod, Job, Phase, Pod, PodRecognition, Role};
pub use scheduling::{Scheduling, pod_spec};
pub use second::Second;
pub use selector::{Requirement, Selector, SelectorError};
pub use slice::GpuSlice;
pub use update::{Mirror, Update};
