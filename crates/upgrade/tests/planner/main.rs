//! The planner, driven one plan at a time.

#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod budget;
mod controls;
mod defaults;
mod evictions;
mod gpus;
mod jobs;
mod memory;
mod other_vendor;
mod others;
mod policy;
mod requests;
mod rig;
mod states;
mod takeover;
mod trial;
mod validators;
