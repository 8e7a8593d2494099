//! How often a rollout compiles the modules when its nodes share them.

use std::path::Path;

use anyhow::Result;
use gpu_driver_lab::{Lab, NodeSpec, OperatorOptions};
use serde_json::json;

use super::fleet::DRIVER;
use super::jobs::until_rolled_out;
use super::report::Report;

pub(super) async fn measure(nodes: usize, operator: &Path, report: &mut Report) -> Result<()> {
    let lab = Lab::builder().without_manager().start().await?;
    lab.add_nodes(NodeSpec::new("gpu-node").times(nodes)).await?;
    let driver = json!({
        "version": "580.100.08",
        "buildCache": {"enabled": true, "share": true},
        "upgradePolicy": {"maxParallelUpgrades": 0},
    });
    lab.install_chart(json!({"deployComponents": false, "driver": driver})).await?;
    let _operator = lab.start_operator(operator, OperatorOptions::default()).await?;
    until_rolled_out(&lab, nodes).await?;
    report.note("compiles in a first install of all at once", lab.take_compiles().len() as f64, "");

    lab.patch("NVIDIADriver", DRIVER, json!({"spec": {"version": "580.101.08"}})).await?;
    until_rolled_out(&lab, nodes).await?;
    report.figure("compiles in an upgrade", lab.take_compiles().len() as f64, "", Some(1.0));
    Ok(())
}
