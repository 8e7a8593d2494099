//! One node, from its place in the queue to its return to service. Nothing here reads another node.
//!
//! Every plan looks at the facts (what the driver lacks, which pods still run) and not only at the state
//! label. So a changed spec, a restart or a person's edit is handled in whichever state it comes.
//!
//! `place` says what a node would do alone, `describe` tells the scheduler, and `conclude` applies its answer.
//! A node that has a slot goes through `start`, `fence`, `eviction`, `replacement` and `validation`. Then
//! `in_service` watches it until the rollout is complete.

mod ailments;
mod conclude;
mod describe;
mod eviction;
mod fence;
mod first_install;
mod gpus;
mod health;
mod idle;
mod in_service;
mod joining;
mod labels;
mod place;
mod replacement;
mod start;
mod state;
mod takeover;
mod tasks;
mod testing;
mod together;
mod trail;
mod validation;
mod validators;

pub(crate) use self::conclude::{LabelUpdate, conclude};
pub(crate) use self::describe::describe;
pub use self::joining::Joining;
