//! GPU driver DaemonSets, their companions and their fingerprints, as typed objects. No I/O.
//!
//! An NVIDIADriver and a ClusterPolicy's own driver both become a [`Driver`]; from there on there is one
//! code path.
//!
//! ```
//! use gpu_driver_api::{NvidiaDriver, NvidiaDriverSpec};
//! use gpu_driver_placement::Pool;
//! use gpu_driver_render::{Driver, Site, render};
//!
//! let mut spec = NvidiaDriverSpec::default();
//! spec.version = Some("580.65.06".into());
//! let site = Site::new("gpu-operator", "registry.example/gpu-driver-operator:0.1.0");
//! let driver = Driver::of_nvidia_driver(&NvidiaDriver::new("default", spec), "/")?;
//! let mut pool = Pool::default();
//! pool.os_tag = "ubuntu24.04".into();
//!
//! let rendered = render(&driver, &pool, &site, None)?;
//! assert_eq!(rendered.image, "nvcr.io/nvidia/driver:580.65.06-ubuntu24.04");
//! # Ok::<(), gpu_driver_render::Error>(())
//! ```

mod bundle;
mod companions;
mod containers;
mod daemon_set;
mod default_images;
mod describe;
mod driver;
mod fingerprint;
mod image;
mod mounts;
mod names;
mod own_node;
mod pod;
mod pre_pull;
mod record;
pub mod restart;
mod site;
mod takeover;
mod test_pod;
pub mod trial;

pub use bundle::Bundle;
pub use companions::{Companion, CompanionKind, companions};
pub use daemon_set::{Live, Rendered, adopt, disown, render};
pub use driver::{Driver, Kind, Recipe};
pub use fingerprint::fingerprint;
pub use image::image_reference;
pub use names::pool_label;
pub use own_node::own_node_policies;
pub use pre_pull::PrePull;
pub use record::Record;
pub use site::{Content, Fallbacks, OpenShift, Proxy, Site};
pub use takeover::{Change, Currency};
pub use test_pod::{TestGpus, TestPods};
pub use trial::Trial;

/// Why a driver cannot be rendered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A field has a value that cannot be used.
    #[error(transparent)]
    Field(#[from] gpu_driver_api::FieldError),
    /// A field names a ConfigMap or Secret, or needs a key of one, that does not exist.
    #[error(transparent)]
    Missing(gpu_driver_api::FieldError),
}
