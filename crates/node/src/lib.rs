//! Reads, patches and evictions on a Kubernetes node, shared by the operator and driver-manager.
//!
//! The rules are in `gpu-driver-model`; this crate carries them to the API server. To take a node out of
//! service and give it back, without ever lifting an administrator's cordon:
//!
//! ```no_run
//! use gpu_driver_node::{cordon, release};
//!
//! const RECORD: &str = "example.com/was-cordoned";
//!
//! # async fn example(client: kube::Client) -> Result<(), gpu_driver_node::RequestError> {
//! cordon(&client, "gpu-1", RECORD).await?;
//! // Work on the node.
//! release(&client, "gpu-1", RECORD).await?;
//! # Ok(())
//! # }
//! ```
//!
//! The program that uses this crate chooses the TLS library, with features of `kube`.

mod calls;
mod connect;
mod cordon;
mod decode;
mod drain;
mod editor;
mod pods;
mod request;
mod retry;
mod watch;

pub use calls::{evict, evict_on_node, get_node, patch_node};
pub use connect::{ConnectError, client_config, connect};
pub use cordon::{cordon, release};
pub use drain::DrainError;
pub use editor::NodeEditor;
pub use pods::NodePods;
pub use request::{RequestError, send};
pub use retry::after;
pub use watch::{Change, Start, watch};
