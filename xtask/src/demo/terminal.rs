//! The shell of someone who tries the demo's cluster: kubectl, its plugin and helm, in the checkout.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpu_driver_lab::{Lab, workspace_binary, workspace_root};

const PLUGIN: &str = "kubectl-gpu_driver";

pub(super) struct Terminal<'a> {
    lab: &'a Lab,
    /// Holds links to the three programs, so that nothing else on the user's `PATH` is hidden.
    programs: PathBuf,
}

impl<'a> Terminal<'a> {
    pub(super) fn new(lab: &'a Lab) -> Result<Self> {
        let programs = lab.folder().join("bin");
        std::fs::create_dir_all(&programs)?;
        for name in ["kubectl", "helm"] {
            symlink(std::path::absolute(lab.tools().path(name))?, programs.join(name))?;
        }
        symlink(workspace_binary(PLUGIN)?, programs.join(PLUGIN))?;
        Ok(Self { lab, programs })
    }

    /// The lines that point a shell at the cluster.
    pub(super) fn exports(&self) -> [String; 2] {
        [
            format!("export KUBECONFIG={}", quoted(&self.lab.kubeconfig())),
            format!("export PATH={}:\"$PATH\"", quoted(&self.programs)),
        ]
    }

    /// Runs shell commands up to the first that fails, and returns their output.
    pub(super) async fn run(&self, commands: &str) -> Result<String> {
        let script = format!("cd {}\n{}\n{commands}", quoted(&workspace_root()), self.exports().join("\n"));
        let output = self.lab.run_program("sh", &["-ec", &script]).await;
        output.with_context(|| format!("running {commands}\n{}", self.lab.hook_log()))
    }
}

fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
