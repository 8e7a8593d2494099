//! What happens to the demo's fleet between upgrades: a GPU falls sick, or every node is partitioned.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Gangs, Lab, Xid, condition};
use serde_json::json;

use super::fleet::Fleet;
use super::summary::{self, Finding, finding};
use super::terminal::Terminal;
use super::{OLD_VERSION, follow};

const LAYOUT: &str = "all-1g.10gb";
/// Of each GPU, under that layout.
const INSTANCES: usize = 7;

async fn show(terminal: &Terminal<'_>, command: &str) -> Result<()> {
    println!("\n$ {command}\n{}", terminal.run(command).await?.trim_end());
    Ok(())
}

pub(super) async fn sick_gpu(lab: &Lab, terminal: &Terminal<'_>, gangs: &Gangs) -> Result<Vec<Finding>> {
    let (monitor, before) = (lab.monitor().await?, Fleet::read(lab, false).await?);
    let trains = before
        .nodes
        .iter()
        .find(|node| !node.cordoned && node.job.as_ref().is_some_and(|it| it.starts_with("train")));
    let node = trains.map_or("", |node| &node.name);
    println!("\nA GPU of {node} has a memory error, XID 48.");
    let raised = Instant::now();
    lab.set_xid(node, Some(Xid::DOUBLE_BIT));
    lab.eventually("the node has the condition", || async {
        ensure!(condition(&lab.get("Node", node).await?, keys::GPU_UNHEALTHY)["status"] == "True");
        Ok(())
    })
    .await?;
    println!("After {:.1?}, it has the condition {}.", raised.elapsed(), keys::GPU_UNHEALTHY);
    show(terminal, &format!("kubectl gpu-driver explain {node}")).await?;
    let untouched =
        finding(gangs.restarts().iter().all(|it| *it == 0), "reporting it interrupted no job".into());

    lab.set_start_delay(Duration::from_secs(1));
    show(terminal, &format!("kubectl gpu-driver repair {node}")).await?;
    let is_back =
        |fleet: &Fleet| fleet.nodes.iter().any(|it| it.is_maintained) && fleet.is_ready_on(OLD_VERSION);
    follow(lab, gangs, false, is_back).await?;
    lab.await_gangs(gangs).await?;
    show(terminal, "kubectl gpu-driver history").await?;

    let (fleet, history) = (Fleet::read(lab, false).await?, monitor.sync().await?);
    let mut findings = vec![untouched, summary::of_jobs(gangs)];
    findings.extend(summary::of_gpus(&fleet, 1).into_iter().chain(summary::of_safety(&fleet, &history)));
    Ok(findings)
}

pub(super) async fn mig(lab: &Lab, terminal: &Terminal<'_>, gangs: &Gangs) -> Result<Vec<Finding>> {
    let monitor = lab.monitor().await?;
    // As GPU Feature Discovery would.
    for node in Fleet::read(lab, false).await?.nodes {
        lab.label_node(&node.name, json!({keys::MIG_CAPABLE: "true"})).await?;
    }
    lab.eventually("the MIG managers run", || async {
        ensure!(Fleet::read(lab, false).await?.components().any(|it| it == ("migManager", true)));
        Ok(())
    })
    .await?;
    lab.set_start_delay(Duration::from_secs(1));
    show(
        terminal,
        &format!("kubectl label nodes --selector {} {}={LAYOUT}", keys::GPU_PRESENT, keys::MIG_CONFIG),
    )
    .await?;
    let is_done =
        |fleet: &Fleet| fleet.nodes.iter().all(|it| it.is_maintained) && fleet.is_ready_on(OLD_VERSION);
    follow(lab, gangs, false, is_done).await?;
    lab.await_gangs(gangs).await?;
    show(terminal, "kubectl gpu-driver history").await?;

    let (fleet, history) = (Fleet::read(lab, false).await?, monitor.sync().await?);
    let mut findings = vec![summary::of_jobs(gangs)];
    findings
        .extend(summary::of_gpus(&fleet, INSTANCES).into_iter().chain(summary::of_safety(&fleet, &history)));
    Ok(findings)
}
