//! What `kubectl gpu-driver` shows, forecasts and changes.
//!
//! Every command answers with a [`Report`], which prints as text, JSON or YAML. [`explain`] and [`plan`]
//! copy the cluster into a [`Snapshot`] and ask the operator's own decision code, so they cannot drift
//! from it. A snapshot needs no API server:
//!
//! ```
//! use gpu_driver_decide::{Input, Site, Update};
//! use gpu_driver_plugin::{Effect, Manifest, Snapshot};
//! use serde_json::{from_value, json};
//!
//! let mut snapshot = Snapshot::new(Site::new("gpu-operator", "registry.example/gpu-driver-operator:0.1.0"));
//! snapshot.apply(Input::Nodes(Update::Applied(from_value(json!({
//!     "metadata": {"name": "gpu-1", "labels": {"nvidia.com/gpu.present": "true"}},
//!     "status": {"nodeInfo": {"osImage": "Ubuntu 24.04.1 LTS"}},
//! }))?)));
//! let manifest = Manifest::read("drivers.yaml", "
//! {apiVersion: nvidia.com/v1alpha1, kind: GPUCluster, metadata: {name: gpu-cluster}}
//! ---
//! {apiVersion: nvidia.com/v1alpha1, kind: NVIDIADriver, metadata: {name: all}, spec: {version: 580.65.06}}
//! ".as_bytes())?;
//!
//! let plan = snapshot.forecast(manifest.objects(), "2026-01-01T00:00:00Z".parse()?, Default::default())?;
//! assert_eq!(plan.nodes[0].effect, Effect::Install);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bug_report;
mod chain;
mod control;
mod doctor;
mod drivers;
mod error;
mod explain;
mod fetch;
mod history;
mod json;
mod load;
mod manifest;
mod migrate;
mod operator;
mod output;
mod plan;
mod snapshot;
mod status;
mod takeover;

pub use bug_report::{BugReport, bundle};
pub use control::{
    Chore, Done, Nodes, abort, ask_for, expedite, hold, pause, pause_for, plan_chore, promote, resume, retry,
    retry_node, upgrade, withdraw,
};
pub use doctor::{Diagnosis, Finding, Verdict, doctor};
pub use error::Error;
pub use explain::{ChainLink, Explanation, Wait, explain};
pub use gpu_driver_api::Remedy;
pub use history::{DriverHistory, History, NodeHistory, history};
pub use manifest::{Manifest, read_values};
pub use migrate::{
    MigrateOptions, Migration, MigrationCheck, MigrationStep, MigrationTask, Requirement, WayBack,
    check_migration, check_way_back, migrate, run_migration_task, way_back,
};
pub use operator::{OperatorState, OperatorStatus};
pub use output::{Format, Report, harmless};
pub use plan::{
    Applied, ComponentEffect, ComponentPlan, Effect, Ending, JobPlan, NodePlan, Plan, PlanOptions, Wave, plan,
};
pub use snapshot::Snapshot;
pub use status::{
    ChainStep, ComponentBlocker, DriverStatus, Outcome, Overview, StackStatus, StatusSource, StatusWatch,
    WaitingNode,
};
pub use takeover::{Disruption, Takeover, TakeoverWatch};
