//! A driver's objects. An NVIDIADriver and a ClusterPolicy's own driver both become a [`Driver`].

mod blueprint;
mod build_cache;
mod companions;
mod containers;
mod daemon_set;
pub(crate) mod default_images;
mod describe;
mod files;
mod names;
mod pre_pull;
mod purge;
mod recipe;
mod startup;
mod takeover;
mod test_pod;
mod tolerations;

pub use build_cache::Offers;
pub use companions::companions;
pub use daemon_set::{Rendered, adopt, disown, render};
pub use pre_pull::PrePull;
pub use purge::{PURGE_APP, purge_pod};
pub use recipe::{Driver, Kind, Recipe};
pub use takeover::{Change, Currency, Live};
pub use test_pod::{TestGpus, TestPods};
