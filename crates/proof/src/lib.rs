//! Puts the operator's shipped decisions under faults, and judges what they do.
//!
//! A [`World`] is a small cluster in memory that moves one [`Step`] at a time. The model checker in this
//! crate's tests takes every order of steps that the [`Dispatcher`] allows, and
//! [`simulate`] takes one long random order. [`chaos()`] does
//! the like on a real control plane.
//!
//! ```
//! let run = gpu_driver_proof::simulate(7, 5)?;
//! assert_eq!(run.faults, 5);
//! # Ok::<(), anyhow::Error>(())
//! ```

mod chaos;
mod dispatcher;
mod judge;
mod operator;
mod request;
mod shared;
mod simulation;
mod store;
mod world;

pub use chaos::{Outcome, chaos};
pub use dispatcher::Dispatcher;
pub use judge::Promise;
pub use operator::{Orders, Replayer};
pub use request::Request;
pub use shared::Shared;
pub use simulation::{Run, simulate};
pub use store::Watch;
pub use world::{Admission, Fate, Fault, Step, World};

/// The driver version that a fleet starts with.
pub const OLD: &str = "580.1";
/// A driver version that works.
pub const NEW: &str = "580.2";
/// Another that works.
pub const NEWER: &str = "580.3";
/// A driver version that crashes.
pub const CRASHING: &str = "666.1";
/// A driver version whose image does not exist.
pub const MISSING: &str = "404.1";
/// A driver version that starts, but finds one GPU fewer.
pub const LOSSY: &str = "707.1";
/// A driver version that finds every GPU, and on which every test fails.
pub const UNSOUND: &str = "500.1";
/// The node condition that a health monitor raises.
pub const FAULTY: &str = "GpuFault";
/// The label and the annotation for `whileUpgrading`.
pub const MARK: &str = "example.com/maintenance";
/// How many GPUs a node with a device plugin has.
const GPUS: u32 = 2;

const TOOLKIT: &str = "nvidia-container-toolkit-daemonset";
const DEVICE_PLUGIN: &str = "nvidia-device-plugin-daemonset";
const VALIDATOR: &str = "nvidia-operator-validator";
const MIG_MANAGER: &str = "nvidia-mig-manager";
/// The name and the UID of the ClusterPolicy.
const POLICY: &str = "cluster-policy";

/// The NVIDIADriver that has the nodes which no other selects.
pub const DEFAULT: &str = "default";
/// The node label by which every other NVIDIADriver selects. Its value is the driver's name.
const TEAM: &str = "team";
/// The node label for topology budgets.
pub const RACK: &str = "rack";

/// The pod label that names a job of several pods, for `jobs.labels`.
pub const JOB: &str = "job";

/// The driver version in an image name.
fn version_of(image: &str) -> &str {
    image.rsplit(':').next().and_then(|tag| tag.split('-').next()).unwrap_or_default()
}
