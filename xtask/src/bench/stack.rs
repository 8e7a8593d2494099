//! The operator on a cluster that runs the chart's components.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_lab::Pods;
use jiff::Timestamp;
use serde_json::Value;

use super::fleet::{Fleet, POLICY, Running, STALL};
use super::report::Report;
use super::rest::rss_target;
use super::usage;

/// Twice the interval at which NVIDIA's operator looks at an unready pod.
const WINDOW: Duration = Duration::from_secs(10);

pub(super) async fn measure(fleet: &Fleet, report: &mut Report) -> Result<()> {
    let operator = fleet.start_operator().await?;
    until_status(fleet, "the components are ready", |status| status["state"] == "ready").await?;
    let requests = requests_at_rest(fleet, &operator).await?;
    report.figure(&format!("requests in {WINDOW:?}, settled"), requests, "", Some(0.0));

    let node = &fleet.nodes[0];
    fleet.lab.hold_unready(Pods::app("nvidia-dcgm-exporter").on(node));
    until_status(fleet, "status names the unready pod", |status| status["blockers"][0]["node"] == **node)
        .await?;
    let requests = requests_at_rest(fleet, &operator).await?;
    report.figure(&format!("requests in {WINDOW:?}, beside one unready pod"), requests, "", Some(0.0));

    let peak = usage::peak_rss_mib(operator.process.pid())?;
    report.figure("peak RSS", peak, "MiB", rss_target(fleet));
    operator.process.terminate().await;
    Ok(())
}

async fn until_status(fleet: &Fleet, what: &str, holds: impl Fn(&Value) -> bool) -> Result<()> {
    let check = || async {
        let status = fleet.lab.get("ClusterPolicy", POLICY).await?["status"].take();
        ensure!(holds(&status), "the ClusterPolicy's status is {status}");
        Ok(())
    };
    fleet.lab.eventually_within(STALL, what, check).await
}

/// Once the operator has fallen silent, and while every node sends a status update.
async fn requests_at_rest(fleet: &Fleet, operator: &Running) -> Result<f64> {
    fleet.settle(operator).await?;
    let since = Timestamp::now();
    tokio::join!(fleet.send_heartbeats(), tokio::time::sleep(WINDOW)).0?;
    Ok(fleet.requests_since(since)?.iter().filter(|request| !request.is_background()).count() as f64)
}
