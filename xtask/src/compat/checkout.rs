//! A release's source tree, and how it is built.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::workspace_root;

pub(crate) struct Checkout {
    pub(crate) root: PathBuf,
    /// Where its programs go.
    output: PathBuf,
}

impl Checkout {
    pub(crate) fn export(commit: &str) -> Result<Self> {
        let folder = target_folder().join("compat").join(commit);
        let root = folder.join("source");
        let mut git = Command::new("git");
        git.current_dir(workspace_root()).args(["archive", commit]);
        let archive = output_of(&mut git).context("the released commit is needed; fetch the full history")?;
        if root.exists() {
            fs::remove_dir_all(&root)?;
        }
        // The files get the commit's time, so a second run compiles nothing.
        tar::Archive::new(archive.as_slice()).unpack(&root).context("unpacking the released commit")?;
        Ok(Self { root, output: folder })
    }

    /// Builds one program, and returns its path. It shares compiled dependencies with the workspace's builds.
    pub(crate) fn build_program(&self, name: &str) -> Result<PathBuf> {
        let mut cargo = crate::cargo::command();
        cargo.current_dir(&self.root);
        cargo.env("CARGO_TARGET_DIR", &self.output).env("CARGO_BUILD_BUILD_DIR", target_folder());
        // Both trees' crates have the same names and versions, and would overwrite each other.
        // Cargo keeps apart what it compiles through a wrapper, and `env` is one that changes nothing.
        cargo.env("RUSTC_WORKSPACE_WRAPPER", "env");
        output_of(cargo.args(["build", "--locked", "--workspace", "--bin", name]))?;
        Ok(self.output.join("debug").join(name))
    }
}

fn target_folder() -> PathBuf {
    workspace_root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// What a command prints, if it succeeds. Its errors and progress go to the terminal.
fn output_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("running {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(output.stdout)
}
