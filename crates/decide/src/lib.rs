//! Everything that the GPU driver operator decides, as a function of the cluster. No I/O, no clock.
//!
//! Feed a [`Cluster`] what watches report, and ask it for a [`Decision`]: the writes that are due, and
//! when to ask again. The operator makes those writes, at the pace that a [`Ledger`] allows; the kubectl
//! plugin only shows them.
//!
//! ```
//! use gpu_driver_decide::{Cluster, Feedback, Input, Site, Update, Write};
//! use serde_json::{from_value, json};
//!
//! let mut cluster = Cluster::new(Site::new("gpu-operator", "registry.example/gpu-driver-operator:0.1.0"));
//! cluster.apply(Input::GpuClusters(Update::Applied(from_value(json!({"metadata": {"name": "gpu-cluster"}}))?)));
//! cluster.apply(Input::Drivers(Update::Applied(from_value(json!({
//!     "metadata": {"name": "default"},
//!     "spec": {"version": "580.65.06"},
//! }))?)));
//! cluster.apply(Input::Nodes(Update::Applied(from_value(json!({
//!     "metadata": {"name": "gpu-1", "labels": {"nvidia.com/gpu.present": "true"}},
//!     "status": {"nodeInfo": {"osImage": "Ubuntu 24.04.1 LTS"}},
//! }))?)));
//!
//! let decision = cluster.decide("2026-01-01T00:00:00Z".parse()?, &Feedback::default());
//! assert!(decision.writes.iter().any(|write| matches!(write, Write::PutDaemonSet(_))));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// The stages. Each imports only from those above it; `tests/decide/stages.rs` sees to that.
mod store;

mod totals;

mod report;

mod share;

mod decision;

mod config;

mod objects;

mod drivers;

mod components;

mod status;

mod cache;

mod cluster;

mod dispatch;

mod uninstall;

pub use cluster::Cluster;
pub use decision::{Decision, DryRun, Failure, Feedback, Notice, PodRef, Target, Write};
pub use dispatch::{Dispatch, Ledger, Read, Uptime, WriteError};
pub use gpu_driver_model::Update;
pub use gpu_driver_render::Site;
pub use report::{ComponentReport, DriverReport, GpuReport, Link, NodeReport, Overview};
pub use share::Share;
pub use store::{Input, Object, Resource, ResourceId, ResourceKind, Schema, WatchedDaemonSet};
pub use uninstall::{unlabel, unlabel_beside};
