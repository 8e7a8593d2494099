//! The real program, confined to a temporary directory that is laid out like a container on a GPU node.
//!
//! Stand-ins in C take the place of NVIDIA's libraries and programs. `cargo xtask node-test` has a real kernel.

#![expect(clippy::panic, clippy::unwrap_used, reason = "a helper that fails should fail its test")]

mod build_cache;
mod cluster;
mod driver;
mod gpus;
mod health;
mod launcher;
mod mig_gate;
mod node;
mod real_programs;
mod toolkit;
mod watch;
