//! A real Kubernetes control plane with simulated GPU nodes, for tests, the demo and benchmarks.
//!
//! etcd, kube-apiserver, kube-controller-manager and kube-scheduler run on loopback; only the kubelets
//! are simulated. The programs come from the folder that `GPU_DRIVER_LAB_TOOLS` names, else from `PATH`,
//! else pinned versions are installed into the user's cache (see [`ToolSearch`]).
//!
//! ```
//! use anyhow::ensure;
//! use gpu_driver_lab::{GpuJob, Lab, NodeSpec};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> anyhow::Result<()> {
//! let lab = Lab::builder().without_crds().start().await?;
//! lab.add_nodes(NodeSpec::new("gpu").os("rhel", "9.6").times(2)).await?;
//! let job = lab.run_job(GpuJob::on("gpu-0")).await?;
//!
//! lab.delete("Pod", &job).await?;
//! lab.eventually("the job is gone", || async {
//!     let pod = lab.find("Pod", &job).await?;
//!     ensure!(pod.is_none(), "still there: {pod:?}");
//!     Ok(())
//! })
//! .await
//! # }
//! ```

mod admission;
mod audit;
mod claims;
mod cluster;
mod commands;
mod container;
mod control_plane;
mod deployments;
mod etcd;
mod gangs;
mod hooks;
mod https;
mod kubelet;
mod lab;
mod monitor;
mod nodes;
mod objects;
mod operator;
mod port;
mod process;
mod proxy;
mod restore;
mod rival;
mod tools;
mod wait;
mod workloads;
mod workspace;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use admission::{Admission, Answer, Requests, Review, Webhook};
pub use audit::Request;
pub use claims::CLAIM_TEMPLATE;
pub use cluster::status_code;
pub use gangs::Gangs;
pub use kubelet::{Fault, Pods, Xid};
pub use lab::{Lab, LabBuilder};
pub use monitor::{DriverDeletion, History, Monitor};
pub use nodes::NodeSpec;
pub use objects::{condition, parse_yaml, read_yaml};
pub use operator::{Operator, OperatorOptions};
pub use proxy::Proxy;
pub use restore::{OwnerReferences, Snapshot};
pub use rival::Rival;
pub use tools::{ReleaseSites, ToolSearch, Tools};
pub use workloads::{GpuJob, OPENS_GPU, is_ready};
pub use workspace::{chart_folder, reference_folder, workspace_binary, workspace_root};

/// The namespace of the operator and its driver pods.
pub const NAMESPACE: &str = "gpu-operator";
/// The namespace of [`GpuJob`]s.
pub const WORKLOAD_NAMESPACE: &str = "default";
/// The name of the operator's release, Deployment, ServiceAccount and binary.
pub const OPERATOR: &str = "gpu-driver-operator";
/// The tainted node without GPUs that every lab has, where the operator's pod runs.
pub const CONTROL_PLANE_NODE: &str = "control-plane";

/// The manual's program is tested here because this crate is never packaged without the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/libraries.md")]
struct LibrariesManual;

/// How long background tasks wait after a failed request.
const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Locks even after a panic, because clean-up must still run then.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The time as Kubernetes writes it.
fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
