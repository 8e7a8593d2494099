//! What a pod remembers of its build. The kubelet repeats a container that fails, and that must not keep compiling
//! beside the node's jobs.

use std::fs;

use gpu_driver_model::build::Entry;
use serde::{Deserialize, Serialize};

/// The containers of a pod share this directory, and it outlasts their restarts.
const FILE: &str = "/dev/shm/nvidia-build-attempt.json";

#[derive(Serialize, Deserialize)]
pub(crate) enum Attempt {
    /// The compiler would say the same again.
    Rejected(String),
    /// It may work the next time, as when a mirror is down.
    Failed(String),
    /// For a reason that says nothing against the driver.
    Skipped(String),
    Built(Entry),
}

impl Attempt {
    pub(crate) fn last() -> Option<Self> {
        serde_json::from_slice(&fs::read(FILE).ok()?).ok()
    }

    pub(crate) fn remember(&self) -> std::io::Result<()> {
        fs::write(FILE, serde_json::to_vec(self)?)
    }
}
