//! Every watch that the GPU driver operator's decisions need, as one stream.
//!
//! The operator follows the stream for ever. The kubectl plugin reads it until every kind has been listed:
//!
//! ```no_run
//! use futures::StreamExt;
//! use gpu_driver_decide::{Cluster, Site};
//! use gpu_driver_watch::{Observation, watch_cluster};
//!
//! # async fn example(client: kube::Client) -> Result<(), gpu_driver_node::RequestError> {
//! let mut cluster = Cluster::new(Site::new("gpu-operator", "registry.example/gpu-driver-operator:0.1.0"));
//! let mut observations = std::pin::pin!(watch_cluster(&client, "gpu-operator", &[]));
//! while let Some(observation) = observations.next().await {
//!     match observation {
//!         Observation::Changed(input) => _ = cluster.apply(input),
//!         Observation::Failed { error, .. } => return Err(error),
//!         Observation::Synced => break,
//!         _ => {}
//!     }
//! }
//! # Ok(())
//! # }
//! ```

mod kind;
mod optional;
mod report;
mod watches;

pub use kind::api_resource;
pub use watches::{COMPONENT_KINDS, Observation, watch_cluster};
