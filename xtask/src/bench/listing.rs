//! What must read the whole cluster first, against a client that does nothing else.

use std::time::Instant;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use gpu_driver_lab::workspace_binary;
use kube::api::ListParams;
use kube::core::Request;
use serde_json::json;
use tokio::process::Command;

use super::fleet::{DRIVER, Fleet};
use super::report::Report;
use super::scenario::usual_pace;

/// The seconds that it takes to list all nodes and pods, and to throw the answers away unread.
pub(super) async fn bare_list(fleet: &Fleet, report: &mut Report) -> Result<f64> {
    let (client, started) = (&fleet.lab.client(), Instant::now());
    let list = async |path| {
        let answer = client.request_stream(Request::new(path).list(&ListParams::default())?).await?;
        anyhow::Ok(futures::io::copy_buf(answer, &mut futures::io::sink()).await?)
    };
    let bytes: u64 = try_join_all(["/api/v1/nodes", "/api/v1/pods"].map(list)).await?.into_iter().sum();
    let seconds = started.elapsed().as_secs_f64();
    report.note(&format!("bare list of {} MB", bytes / 1_000_000), seconds, "s");
    Ok(seconds)
}

/// The forecast of a change of version.
pub(super) async fn plan(fleet: &Fleet, report: &mut Report) -> Result<()> {
    let operator = fleet.start_operator().await?;
    fleet.settle(&operator).await?;
    let mut driver = fleet.lab.get("NVIDIADriver", DRIVER).await?;
    driver["spec"]["version"] = "600.10.02".into();
    let at_once = usual_pace(fleet.nodes.len()).at_once;
    driver["spec"]["upgradePolicy"] = json!({"maxParallelUpgrades": at_once, "maxUnavailable": "100%"});
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, driver.to_string())?;

    let floor = bare_list(fleet, report).await?;
    let mut command = Command::new(workspace_binary("kubectl-gpu_driver")?);
    command.args(["plan", "-f"]).arg(file.path()).env("KUBECONFIG", fleet.lab.kubeconfig());
    let started = Instant::now();
    let output = command.output().await?;
    let seconds = started.elapsed().as_secs_f64();
    let printed = [output.stdout, output.stderr].concat();
    ensure!(
        output.status.success(),
        "plan ended with {}: {}",
        output.status,
        String::from_utf8_lossy(&printed)
    );
    report.note("plan", seconds, "s");
    report.figure("plan over the bare list", seconds / floor, "x", Some(1.5));
    operator.process.terminate().await;
    Ok(())
}
