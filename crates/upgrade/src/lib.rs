//! The state machine that upgrades GPU drivers node by node. No I/O, no clock.
//!
//! [`plan`] takes one driver's nodes, its policy and the time. It gives at most one step for each node,
//! the reason for every wait, and when to ask again. All progress is kept on the nodes, so any step may
//! be lost or repeated, and the caller may crash after any of them.
//!
//! ```
//! use gpu_driver_api::{Reason, UpgradePolicy};
//! use gpu_driver_model::Node;
//! use gpu_driver_upgrade::{Fleet, Member, Need, Policy, Standing, plan};
//!
//! let nodes = ["gpu-1", "gpu-2"].map(|name| {
//!     let mut node = Node::default();
//!     node.name = name.into();
//!     (Standing::of(&node), node)
//! });
//! let members = nodes.each_ref().map(|(standing, node)| Member::new(node, standing, &[], Need::Reinstall));
//! let policy = Policy::new(&UpgradePolicy::default())?;
//!
//! // By default one node upgrades at a time.
//! let plan = plan(&Fleet::new(&members), &policy, "2026-01-01T00:00:00Z".parse()?);
//! assert_eq!(plan.steps.iter().filter(|step| step.takes_slot).count(), 1);
//! assert!(plan.waits.iter().any(|wait| wait.member == 1 && wait.reason == Reason::WaitingForSlot));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod admission;
mod budget;
mod emptying;
mod fleet;
mod outcome;
mod plan;
mod policy;
mod progress;
mod rollout;
mod validation;
mod walk;
mod window;

pub use fleet::{Fleet, Hold, Member, Need, Pull, Release};
pub use outcome::{Action, Plan, Step, Tally, Transition, Wait};
pub use plan::plan;
pub use policy::{Mode, Policy};
pub use progress::{Standing, forget};
