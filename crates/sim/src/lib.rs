//! A cluster in memory that carries out the operator's decisions. No I/O, no clock.
//!
//! A [`Sim`] holds the objects and the operator's view of them. Nothing moves unless the caller says so:
//! [`Sim::write`] is the API server, [`Sim::run_daemon_sets`] the DaemonSet controller, and
//! [`Sim::run_kubelets`] the kubelets. Each looks only at the nodes that have changed, and tells the operator only
//! of those.
//!
//! All goes well here, and at once, except that a deleted driver pod stays until the kubelets run. That delay stands
//! for a node's whole upgrade.
//!
//! ```
//! use gpu_driver_decide::{Feedback, Input, Site, Update};
//! use gpu_driver_sim::Sim;
//! use serde_json::{from_value, json};
//!
//! let now = "2026-01-01T00:00:00Z".parse()?;
//! let mut sim = Sim::new(Site::new("gpu-operator", "registry.example/gpu-driver-operator:0.1.0"));
//! sim.apply(Input::Nodes(Update::Applied(from_value(json!({
//!     "metadata": {"name": "gpu-1", "labels": {"nvidia.com/gpu.present": "true"}},
//!     "status": {"nodeInfo": {"osImage": "Ubuntu 24.04.1 LTS"}},
//! }))?)));
//! for (kind, spec) in [("GPUCluster", json!({})), ("NVIDIADriver", json!({"version": "580.65.06"}))] {
//!     let metadata = json!({"name": "gpu-cluster"});
//!     sim.submit(&json!({"apiVersion": "nvidia.com/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}), now)?;
//! }
//! for _ in 0..10 {
//!     sim.decide(now, &Feedback::default()).writes.into_iter().for_each(|write| _ = sim.write(write));
//!     sim.run_daemon_sets();
//! }
//! assert!(sim.objects().pods_on("gpu-1").any(|pod| pod.is_driver() && pod.ready));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod api_server;
mod daemon_sets;
mod kubelet;
mod objects;
mod resources;
mod state;

pub use objects::Objects;
pub use state::Sim;
