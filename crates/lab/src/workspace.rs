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

/// The folder of NVIDIA's CRDs and samples that `GPU_DRIVER_REFERENCE` names. Without one it says on
/// standard error that `check` is skipped.
pub fn reference_folder(check: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("GPU_DRIVER_REFERENCE").filter(|value| !value.is_empty());
    if folder.is_none() {
        // Unlike `eprintln!`, this is not swallowed by the test harness.
        let notice = format!("skipped {check}: GPU_DRIVER_REFERENCE is not set\n");
        let _ = std::io::Write::write_all(&mut std::io::stderr(), notice.as_bytes());
    }
    folder.map(PathBuf::from)
}
