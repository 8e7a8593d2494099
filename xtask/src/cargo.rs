//! Running cargo from a program that cargo runs.

use std::env;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// What `cargo run` says about this package. Some build scripts run again when these change, which
/// would compile their dependents again too.
const PACKAGE_VARIABLES: [&str; 3] = ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"];

/// Cargo, in the workspace's root.
pub(crate) fn command() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    for (name, _) in env::vars_os() {
        if PACKAGE_VARIABLES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.current_dir(gpu_driver_lab::workspace_root());
    command
}

/// Runs cargo in the workspace's root.
pub(crate) fn run<'a>(args: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let args: Vec<_> = args.into_iter().collect();
    let status = command().args(&args).status().context("running cargo")?;
    ensure!(status.success(), "`cargo {}` ended with {status}", args.join(" "));
    Ok(())
}
