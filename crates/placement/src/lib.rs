//! Which GPU driver belongs on which node, and whether a DaemonSet is ready. No I/O.
//!
//! ```
//! use gpu_driver_api::Workload;
//! use gpu_driver_model::{Node, Scheduling};
//! use gpu_driver_placement::{Claimant, Owners, Rank};
//!
//! let training = Scheduling::new(Some(&[("team".into(), "training".into())].into()), None)?;
//! let owners = Owners::new(vec![
//!     Claimant::new(Rank::Default, Scheduling::default()),
//!     Claimant::new(Rank::Selector, training),
//! ]);
//!
//! let mut node = Node::default();
//! assert_eq!(owners.choose(&node, Workload::Container, None).owner, Some(0));
//! node.labels = [("team", "training")].into_iter().collect();
//! assert_eq!(owners.choose(&node, Workload::Container, None).owner, Some(1));
//! # Ok::<(), gpu_driver_model::SelectorError>(())
//! ```

mod deploy;
mod discovery;
mod gate;
mod ownership;
mod pool;
mod readiness;
mod revision;
mod workload;

pub use deploy::Components;
pub use discovery::{has_discovery_labels, has_gpu};
pub use gate::{Gate, active_policy, delegated_upgrade_policy, delegates, host_root};
pub use gpu_driver_model as model;
pub use ownership::{Choice, Claimant, Grip, Owners, Rank};
pub use pool::{Pool, Split};
pub use readiness::{Census, Readiness, is_observed, is_stale, readiness};
pub use revision::{REVISION_LABEL, Revision, workload_fingerprint};
pub use workload::{wanted_workload, workload};
