//! A lab with the operator, and running the plugin against it.

use std::ops::Deref;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{Lab, OPERATOR, OperatorOptions, workspace_binary};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

pub(crate) const PLUGIN: &str = env!("CARGO_BIN_EXE_kubectl-gpu_driver");
pub(crate) const HALTED: i32 = 3;

/// One finished run of the plugin.
#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) error: String,
}

impl Run {
    pub(crate) async fn of(kubeconfig: &Path, args: &[&str], input: &[u8]) -> Result<Self> {
        let mut command = Command::new(PLUGIN);
        command
            .args(args)
            .env("KUBECONFIG", kubeconfig)
            .env_remove("KUBERNETES_SERVICE_HOST")
            .kill_on_drop(true);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        // The plugin may refuse its input before it has read it all.
        let _ = child.stdin.take().context("no standard input")?.write_all(input).await;
        let ended = tokio::time::timeout(Duration::from_secs(120), child.wait_with_output()).await;
        let output = ended.with_context(|| format!("{args:?} did not end"))??;
        let [out, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
        Ok(Self { code: output.status.code().unwrap_or(-1), out, error })
    }

    /// Checks the exit status, and that each phrase was printed.
    pub(crate) fn says(&self, code: i32, phrases: &[&str]) -> Result<()> {
        let (printed, expected) = (format!("{}{}", self.out, self.error), self.code == code);
        ensure!(
            expected && phrases.iter().all(|phrase| printed.contains(phrase)),
            "expected status {code} and {phrases:?}, got status {}:\n{printed}",
            self.code
        );
        Ok(())
    }

    pub(crate) fn json(&self) -> Result<Value> {
        serde_json::from_str(&self.out).with_context(|| format!("{self:?}"))
    }
}

pub(crate) struct Fixture(Lab);

impl Deref for Fixture {
    type Target = Lab;

    fn deref(&self) -> &Lab {
        &self.0
    }
}

impl Fixture {
    /// The operator, with no driver yet.
    pub(crate) async fn start() -> Result<Self> {
        Self::with_values(json!({"driver": {"nvidiaDriverCRD": {"deployDefaultCR": false}}})).await
    }

    pub(crate) async fn with_values(values: Value) -> Result<Self> {
        let lab = Self::without_operator(values).await?;
        lab.start_operator(workspace_binary(OPERATOR)?, OperatorOptions::default()).await?;
        Ok(lab)
    }

    /// No component is deployed unless `values` sets `deployComponents`.
    pub(crate) async fn without_operator(mut values: Value) -> Result<Self> {
        let lab = Lab::start().await?;
        if values.get("deployComponents").is_none() {
            values["deployComponents"] = false.into();
        }
        values["operator"] = json!({"upgradeCRD": false});
        lab.install_chart(values).await?;
        Ok(Self(lab))
    }

    pub(crate) async fn plugin(&self, args: &[&str]) -> Result<Run> {
        Run::of(&self.kubeconfig(), args, b"").await
    }

    pub(crate) async fn plan(&self, manifest: &str, args: &[&str]) -> Result<Run> {
        Run::of(&self.kubeconfig(), &[&["plan", "-f", "-"], args].concat(), manifest.as_bytes()).await
    }

    pub(crate) async fn explain(&self, node: &str) -> Result<Value> {
        self.plugin(&["explain", node, "-o", "json"]).await?.json()
    }

    /// Waits until a node is as `holds` wants it.
    pub(crate) async fn node_becomes(
        &self,
        name: &str,
        what: &str,
        holds: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        self.eventually(&format!("node {name} {what}"), || async {
            let node = self.get("Node", name).await?;
            ensure!(holds(&node), "it is {} {}", node["metadata"], node["spec"]);
            Ok(node)
        })
        .await
    }
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
