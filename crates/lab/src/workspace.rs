//! Where this repository's files and binaries are.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The root of the checkout.
pub fn workspace_root() -> PathBuf {
    let lab = Path::new(env!("CARGO_MANIFEST_DIR"));
    lab.ancestors().nth(2).unwrap_or(lab).to_owned()
}

/// The operator's Helm chart.
pub fn chart_folder() -> PathBuf {
    workspace_root().join("charts/gpu-driver-operator")
}

/// A binary of this workspace, built with the same profile as the running test or program.
pub fn workspace_binary(name: &str) -> Result<PathBuf> {
    let running = std::env::current_exe()?;
    let mut candidates = running.ancestors().skip(1).take(2).map(|folder| folder.join(name));
    candidates.find(|path| path.is_file()).with_context(|| format!("{name} is not built: run `cargo build`"))
}

/// The folder of NVIDIA's CRDs and samples that `GPU_DRIVER_REFERENCE` names. Mark a test that needs it
/// `#[ignore = "needs GPU_DRIVER_REFERENCE"]`; `cargo xtask test` runs those when the variable is set.
pub fn reference_folder() -> Result<PathBuf> {
    let folder = std::env::var_os("GPU_DRIVER_REFERENCE").filter(|value| !value.is_empty());
    folder.map(PathBuf::from).context("set GPU_DRIVER_REFERENCE to the folder of NVIDIA's CRDs and samples")
}
