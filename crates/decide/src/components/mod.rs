//! Components: from a ClusterPolicy or a GPUCluster to the pods that make a node's GPUs usable.
//!
//! `gpu-driver-render` says what each component's objects are. This stage says what to write.
//!
//! `stacks` follows from the specs, and `node` from that and one node. `counts` adds those up, and `rollout` writes.

mod component;
mod counts;
mod daemon_set;
mod deployment;
mod describe;
mod gate;
mod grants;
mod in_vain;
mod joining;
mod layout;
mod leftovers;
mod node;
mod on_node;
mod plugin_change;
mod progress;
mod removal;
mod resource;
mod rollout;
mod settling;
mod stacks;

pub(crate) use self::describe::{describe, keeps_its_plugin};
pub(crate) use self::in_vain::pods_in_vain;
pub(crate) use self::joining::{check_joining, note_unready};
pub(crate) use self::node::{LinkState, assess};
pub(crate) use self::on_node::{OnNode, driver_is_missing};
pub(crate) use self::progress::Progress;
pub(crate) use self::resource::ResourceStack;
pub(crate) use self::rollout::{Rollouts, StackOutcome};
pub(crate) use self::stacks::Stacks;
