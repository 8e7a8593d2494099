//! The procedure that prepares a node for a GPU driver container.
//!
//! [`uninstall_driver`] frees the GPUs, unloads the old driver and leaves the node's labels and cordon as
//! it found them. [`preflight_check`] reports whether it could. Both reach the node's kernel only through
//! [`Host`](gpu_driver_host::Host), so they also run against a simulated one.
//!
//! ```
//! use gpu_driver_host::MemoryHost;
//! use gpu_driver_manager::{Error, Outcome, Settings, uninstall_driver};
//!
//! let settings = Settings::read(|variable| match variable {
//!     "NODE_NAME" => Some("gpu-1".into()),
//!     "DRAIN_TIMEOUT_SECONDS" => Some("5m".into()),
//!     _ => None,
//! })?;
//! assert_eq!(settings.drain_timeout.as_secs(), 300);
//!
//! async fn prepare(client: &kube::Client, settings: &Settings) -> Result<Outcome, Error> {
//!     uninstall_driver(client, &MemoryHost::new(), settings, std::future::pending()).await
//! }
//! # Ok::<(), gpu_driver_manager::SettingError>(())
//! ```

mod blockers;
mod error;
mod operands;
mod plan;
mod preflight;
mod run;
mod settings;

pub use error::Error;
pub use plan::Outcome;
pub use preflight::{Check, Verdict, preflight_check};
pub use run::uninstall_driver;
pub use settings::{Setting, SettingError, Settings, Timeouts};
