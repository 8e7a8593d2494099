//! The state machine that upgrades GPU drivers node by node. No I/O, no clock.
//!
//! [`plan`] takes one driver's nodes, its policy and the time. It gives the next writes for each node,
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
//! assert_eq!(plan.waits[&1].reason, Reason::WaitingForSlot);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A controller keeps a [`Planner`] instead, which looks only at the nodes that have changed.
//!
//! The driver is NVIDIA's GPU driver unless a [`Profile`] describes another. `examples/network_driver` upgrades
//! a network card's.
//!
//! # How a plan is made
//!
//! 1. `node` works out what each changed node would do alone, and sums that up as an `Entry`.
//! 2. If an entry has changed, `scheduler` gives every node its `Turn`: from the budget, the queue, jobs and groups, and
//!    from `rollout`, which has the pause, windows, canaries, halts and rollbacks.
//! 3. `node` makes steps of the turns that have changed.
//!
//! A *slot* is permission for one node to be out of service, and a node that has one is *admitted*. A new reason to take a
//! node out of service is a [`Cause`] with an [`Impact`], and needs to know nothing of budgets, cordons or evictions.
//! Reboots, repairs, MIG layouts and switches of workload are [`Task`]s, for a caller that gives [`Member::maintenance`].

// Which driver it is, and what is stored on its nodes.
mod asked;
mod cordon;
mod keys;
mod log;
mod marks;
mod pauses;
mod profile;
mod progress;
mod read;
mod standing;
mod task;
mod trail;

// What the planner is given, and what it answers.
mod checks;
mod deadlines;
mod estimate;
mod fleet;
mod outcome;
mod policy;
mod proven;
mod release;
mod wait;
mod window;
mod work;

// One node.
mod context;
mod maintenance;
mod mode;
mod next;
mod node;

// All nodes.
mod entry;
mod group;
mod restarts;
mod rollout;
mod roster;
mod scheduler;

mod planner;

pub use cordon::forget;
pub use deadlines::earlier;
pub use fleet::{Fleet, Member};
pub use keys::Keys;
pub use log::LogEntry;
pub use node::Joining;
pub use outcome::{Action, Changes, Plan, Report, Step, Tally, TestPod, Transition};
pub use planner::{Planner, plan};
pub use policy::{Amount, Mode, Policy, changes_in_upgrade};
pub use profile::Profile;
pub use release::Release;
pub use restarts::{Restart, Restarts};
pub use standing::Standing;
pub use task::{Maintenance, Task};
pub use trail::LastUpgrade;
pub use wait::Wait;
pub use work::{Cause, Impact, Need, Pull, Work};
