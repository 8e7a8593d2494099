//! Every order of events in small fleets, with the shipped decision in the loop.
//!
//! Every scenario checks every promise. Each names the faults that bear on some of them, and what must be
//! seen to happen.

#![allow(clippy::unwrap_used, clippy::panic, reason = "a helper that fails should fail its test")]

mod components;
mod controls;
mod gpus;
mod invariants;
mod jobs;
mod maintenance;
mod memory;
mod requests;
mod search;
mod trial;

use gpu_driver_proof::{DEFAULT, Fault, NEW};
use serde_json::{Value, json};

use search::Scenario;

/// `fault` for the node with this name.
fn on(node: &str, fault: fn(String) -> Fault) -> Fault {
    fault(node.into())
}

/// A fleet that is asked for a new version. Unless `policy` says otherwise, one node goes at a time.
fn upgrade(nodes: usize, mut policy: Value) -> Scenario {
    for field in ["maxParallelUpgrades", "maxUnavailable"] {
        if policy[field].is_null() {
            policy[field] = json!(1);
        }
    }
    Scenario { nodes, policy, change: vec![Fault::Version(DEFAULT, NEW)], depth: 1, ..Scenario::default() }
}
