//! `--observe`: logging what the operator would do, beside one that acts. The plugin makes that forecast.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::Command;

const PLUGIN: &str = "kubectl-gpu_driver";

/// Logs the forecast, and again whenever it changes. It ends only if the plugin does.
pub(crate) async fn report(namespace: &str, kubeconfig: Option<&Path>) -> Result<()> {
    let beside = std::env::current_exe().map(|own| own.with_file_name(PLUGIN));
    let mut command = Command::new(beside.ok().filter(|path| path.is_file()).unwrap_or(PLUGIN.into()));
    command.args(["observe", "--namespace", namespace]);
    if let Some(path) = kubeconfig {
        command.arg("--kubeconfig").arg(path);
    }
    let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut plugin =
        started.with_context(|| format!("--observe needs {PLUGIN} beside this program, or on the PATH"))?;
    tokio::join!(
        relay(plugin.stdout.take(), |line| tracing::info!("{line}")),
        relay(plugin.stderr.take(), |line| tracing::warn!("{line}")),
    );
    bail!("{PLUGIN} has ended with {}", plugin.wait().await?)
}

async fn relay(pipe: Option<impl AsyncRead + Unpin>, log: impl Fn(&str)) {
    let Some(pipe) = pipe else { return };
    let mut lines = BufReader::new(pipe).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        if !line.is_empty() {
            log(&line);
        }
    }
}
