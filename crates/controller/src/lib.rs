//! The GPU driver operator's loop: writes, leader election and metrics.
//!
//! Data flows one way: [`watch_cluster`] feeds `gpu-driver-decide`, whose writes are sent as they are.
//! Nothing here polls, and nothing here decides.
//!
//! ```no_run
//! use gpu_driver_controller::{Settings, Site, run};
//!
//! # async fn example(client: kube::Client) -> Result<(), gpu_driver_controller::Error> {
//! let settings = Settings::new(Site::new("gpu-operator", "registry.example/gpu-driver-operator:0.1.0"));
//! run(client, settings, std::future::pending()).await
//! # }
//! ```
//!
//! Turn the client's `default_retry` off: writes have their own back-off.

mod engine;
mod events;
mod health;
mod lease;
mod metrics;
mod reads;
mod requests;
mod run;
mod server;
mod writes;

pub use gpu_driver_decide::{ResourceId, ResourceKind, Site};
pub use gpu_driver_watch::{Observation, watch_cluster};
pub use lease::Election;
pub use run::{Settings, run};

/// Why the operator cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A port cannot be opened.
    #[error("cannot listen on {address}")]
    Listen {
        /// The address asked for.
        address: String,
        /// The cause.
        source: std::io::Error,
    },
}
