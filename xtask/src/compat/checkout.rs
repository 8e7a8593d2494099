//! The two source trees that are compared, and how each is built.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::workspace_root;
use serde_json::Value;

use crate::json::items;

/// The working tree, or an exported commit.
pub(super) struct Checkout {
    pub(super) root: PathBuf,
    /// Where its programs and documentation go.
    pub(super) output: PathBuf,
    is_export: bool,
}

impl Checkout {
    pub(super) fn current() -> Self {
        Self { root: workspace_root(), output: scratch_folder().join("current"), is_export: false }
    }

    pub(super) fn export(commit: &str) -> Result<Self> {
        let folder = scratch_folder().join(commit);
        let root = folder.join("source");
        let mut git = Command::new("git");
        git.current_dir(workspace_root()).args(["archive", commit]);
        let archive = output_of(&mut git).context("the released commit is needed; fetch the full history")?;
        if root.exists() {
            fs::remove_dir_all(&root)?;
        }
        // The files get the commit's time, so a second run compiles nothing.
        tar::Archive::new(archive.as_slice()).unpack(&root).context("unpacking the released commit")?;
        Ok(Self { root, output: folder, is_export: true })
    }

    /// Cargo in this tree. It shares compiled dependencies with the workspace's ordinary builds.
    pub(super) fn cargo(&self) -> Command {
        let mut cargo = crate::cargo::command();
        cargo.current_dir(&self.root);
        cargo.env("CARGO_TARGET_DIR", &self.output).env("CARGO_BUILD_BUILD_DIR", target_folder());
        if self.is_export {
            // Both trees' crates have the same names and versions, and would overwrite each other.
            // Cargo keeps apart what it compiles through a wrapper, and `env` is one that changes nothing.
            cargo.env("RUSTC_WORKSPACE_WRAPPER", "env");
        }
        cargo
    }

    /// Builds the programs, and returns their folder.
    pub(super) fn build_programs(&self) -> Result<PathBuf> {
        output_of(self.cargo().args(["build", "--locked", "--workspace", "--bins"]))?;
        Ok(self.output.join("debug"))
    }

    /// Builds one program, and returns its path.
    pub(super) fn build_program(&self, name: &str) -> Result<PathBuf> {
        output_of(self.cargo().args(["build", "--locked", "--workspace", "--bin", name]))?;
        Ok(self.output.join("debug").join(name))
    }

    /// The published libraries, named as in Rust code.
    pub(super) fn libraries(&self) -> Result<Vec<String>> {
        let metadata = output_of(self.cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
        let metadata: Value = serde_json::from_slice(&metadata)?;
        let mut names = Vec::new();
        for package in items(&metadata["packages"]).filter(|package| package["publish"].is_null()) {
            let library = items(&package["targets"]).find(|target| target["kind"][0] == "lib");
            names.extend(library.and_then(|target| target["name"].as_str()).map(String::from));
        }
        ensure!(!names.is_empty(), "{} has no published library", self.root.display());
        Ok(names)
    }
}

pub(super) fn scratch_folder() -> PathBuf {
    target_folder().join("compat")
}

fn target_folder() -> PathBuf {
    workspace_root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// What a command prints, if it succeeds. Its errors and progress go to the terminal.
pub(super) fn output_of(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("running {command:?}"))?;
    ensure!(output.status.success(), "{command:?} ended with {}", output.status);
    Ok(output.stdout)
}
