//! Every object of GPU drivers and of their [`components`]. No I/O.
//!
//! Every DaemonSet is `OnDelete`, and its template carries a fingerprint of the settings that need a new pod. That is
//! made from the spec, not from the pod, so a later release can write a pod differently and restart nothing.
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

mod access;
mod bundle;
mod companion;
pub mod components;
mod driver;
mod fields;
mod fingerprint;
mod image;
mod lists;
mod meta;
mod names;
mod own_node;
mod pod;
mod program;
mod quantity;
mod record;
pub mod restart;
mod site;
mod template;
pub mod trial;

pub use bundle::Bundle;
pub use companion::{Companion, CompanionKind};
pub use driver::default_images::Running;
pub use driver::{
    Change, Currency, Driver, Kind, Live, Offers, PURGE_APP, PrePull, Recipe, Rendered, TestGpus, TestPods,
    adopt, companions, disown, purge_pod, render,
};
pub use fingerprint::fingerprint;
pub use names::pool_label;
pub use record::{Record, Trial};
pub use site::{Content, Fallbacks, OpenShift, Proxy, Site};
pub use template::{fingerprint_of, template_generation};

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
