//! kubectl, helm and the chart.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{Lab, NAMESPACE, OPERATOR, chart_folder, hooks};

/// Commands run as an administrator. They return standard output, or fail with standard error.
impl Lab {
    /// Runs kubectl.
    pub async fn kubectl(&self, args: &[&str]) -> Result<String> {
        self.run(self.cluster.plane.command("kubectl"), args).await
    }

    /// Runs helm. The lab runs hook Jobs with this workspace's binaries, under their ServiceAccounts.
    pub async fn helm(&self, args: &[&str]) -> Result<String> {
        let mut helm = self.cluster.plane.command("helm");
        for variable in ["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
            helm.env(variable, self.folder().join("helm"));
        }
        helm.env("HELM_NAMESPACE", NAMESPACE).env("HELM_QPS", "1000").env("HELM_BURST_LIMIT", "1000");
        let outcome = self.run(helm, args).await;
        outcome.with_context(|| format!("helm {}\n{}", args.join(" "), self.hook_log()))
    }

    /// Runs any program with `KUBECONFIG` set.
    pub async fn run_program(&self, program: impl AsRef<Path>, args: &[&str]) -> Result<String> {
        self.run(Command::new(program.as_ref()), args).await
    }

    /// Where a test puts the program of a hook that is not this workspace's.
    pub fn hook_programs(&self) -> PathBuf {
        self.folder().join(hooks::PROGRAMS)
    }

    /// What the hook Jobs have printed.
    pub fn hook_log(&self) -> String {
        std::fs::read_to_string(self.folder().join(format!("{}.log", hooks::LOG_NAME))).unwrap_or_default()
    }

    /// Installs the chart as the release [`OPERATOR`], and returns helm's output with the notes.
    /// No operator runs until [`Lab::start_operator`].
    ///
    /// The chart's hook replaces other CRDs with ours unless `operator.upgradeCRD` is false.
    pub async fn install_chart(&self, values: Value) -> Result<String> {
        self.release_chart("install", &values).await
    }

    /// Upgrades the release to the chart's defaults plus `values`.
    pub async fn upgrade_chart(&self, values: Value) -> Result<String> {
        self.release_chart("upgrade", &values).await
    }

    /// Uninstalls the release, running its hooks.
    pub async fn uninstall_chart(&self) -> Result<String> {
        self.helm(&["uninstall", OPERATOR, "--timeout=3m"]).await
    }

    async fn release_chart(&self, action: &str, values: &Value) -> Result<String> {
        let file = tempfile::NamedTempFile::new_in(self.folder())?;
        std::fs::write(&file, values.to_string())?;
        let (chart, file) = (chart_folder(), file.path().to_string_lossy());
        let chart = chart.to_string_lossy();
        // Building the OpenAPI document costs the API server seconds, and it validates fields anyway.
        let mut args = vec![action, OPERATOR, &chart, "--values", &file, "--disable-openapi-validation"];
        args.extend(self.has_crds.then_some("--skip-crds"));
        self.helm(&args).await
    }

    async fn run(&self, mut command: Command, args: &[&str]) -> Result<String> {
        command
            .args(args)
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", self.folder().join("cache"));
        self.cluster.plane.sandbox.output(command).await
    }
}
