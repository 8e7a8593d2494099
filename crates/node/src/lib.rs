//! Reads, patches and evictions on a Kubernetes node, shared by the operator and driver-manager.
//!
//! The rules are in `gpu-driver-model`; this crate carries them to the API server.
//!
//! ```no_run
//! use gpu_driver_model::NodePatch;
//! use gpu_driver_model::cordon::{Holder, cordon};
//!
//! # async fn example(client: kube::Client) -> Result<(), gpu_driver_node::RequestError> {
//! let node = gpu_driver_node::get_node(&client, "gpu-1").await?;
//! let mut patch = NodePatch::default();
//! cordon(&node, Holder::Manager, &mut patch);
//! gpu_driver_node::patch_node(&client, "gpu-1", &node.resource_version, &patch).await?;
//! # Ok(())
//! # }
//! ```

mod calls;
mod drain;
mod editor;
mod pods;
mod request;
mod retry;
mod watch;

pub use calls::{evict, get_node, patch_node};
pub use drain::DrainError;
pub use editor::NodeEditor;
pub use pods::NodePods;
pub use request::{RequestError, send};
pub use retry::after;
pub use watch::{Change, Start, watch};
