//! How often an upgrade restarts each training job. A job restarts whole when any of its pods goes, and the real
//! scheduler places it again. These figures are counts, so they hold for any build on any machine.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_api::{Order, RolloutPhase, State, UpgradeState, keys};
use gpu_driver_lab::{Lab, NodeSpec, OperatorOptions};
use serde_json::json;

use super::fleet::{DRIVER, STALL};
use super::report::Report;
use crate::json::text;

pub(super) const NODES: usize = 20;
const AT_ONCE: usize = 4;
const GPUS: u32 = 8;
/// Where there are as many spare nodes and slots as the largest job has pods.
const TARGET: f64 = 1.1;

/// The number of whole-node pods of each job, and the order of the upgrade.
const CASES: [(&str, &[usize], Order); 8] = [
    ("16 jobs of 1", &[1; 16], Order::ByJob),
    ("8 jobs of 2", &[2; 8], Order::ByJob),
    ("4 jobs of 4", &[4; 4], Order::ByJob),
    ("7 jobs of 1 to 4", &[4, 1, 3, 2, 1, 3, 2], Order::ByJob),
    ("5 jobs of 4, no idle node", &[4; 5], Order::ByJob),
    ("2 jobs of 8", &[8; 2], Order::ByJob),
    ("4 jobs of 4, IdleFirst", &[4; 4], Order::IdleFirst),
    ("4 jobs of 4, Name", &[4; 4], Order::Name),
];

pub(super) async fn measure(operator: &Path, report: &mut Report) -> Result<()> {
    with_maintenance(operator, report).await?;
    with_drivers_alone(operator, report).await
}

async fn with_drivers_alone(operator: &Path, report: &mut Report) -> Result<()> {
    let lab = Lab::builder().without_manager().start().await?;
    // A job restarts sooner than a driver does. With no delay at all, a node could return before the job that it
    // has lost is placed again, which would flatter the figures.
    lab.set_start_delay(Duration::from_secs(1));
    lab.add_nodes(NodeSpec::new("gpu-node").gpus(GPUS).times(NODES)).await?;
    let policy = json!({"maxParallelUpgrades": AT_ONCE, "maxUnavailable": AT_ONCE});
    let driver = json!({"version": "580.100.08", "upgradePolicy": policy});
    lab.install_chart(json!({"deployComponents": false, "driver": driver})).await?;
    let _operator = lab.start_operator(operator, OperatorOptions::default()).await?;
    until_rolled_out(&lab, NODES).await?;

    for (round, (name, sizes, order)) in (1..).zip(CASES) {
        let gangs = lab.run_gangs(sizes, GPUS).await?;
        let spec = json!({"version": format!("580.{}.08", 100 + round), "upgradePolicy": {"order": order}});
        lab.patch("NVIDIADriver", DRIVER, json!({"spec": spec})).await?;
        until_rolled_out(&lab, NODES).await?;
        lab.await_gangs(&gangs).await?;

        let spare = NODES - sizes.iter().sum::<usize>();
        let has_target = order == Order::ByJob && sizes.iter().all(|size| *size <= spare.min(AT_ONCE));
        report.figure(
            &format!("restarts a job: {name}"),
            gangs.mean_restarts(),
            "",
            has_target.then_some(TARGET),
        );
        if !has_target {
            report.note("  the least possible", least_restarts(sizes, spare), "");
        }
        lab.end_gangs(gangs).await?;
    }
    Ok(())
}

/// A new driver, a MIG layout and a reboot are all pending on every node.
async fn with_maintenance(operator: &Path, report: &mut Report) -> Result<()> {
    let lab = Lab::start().await?;
    let nodes = lab
        .add_nodes(NodeSpec::new("gpu-node").gpus(GPUS).label(keys::MIG_CAPABLE, "true").times(NODES))
        .await?;
    let policy = json!({"maxParallelUpgrades": AT_ONCE, "maxUnavailable": AT_ONCE, "paused": true});
    lab.install_chart(json!({"driver": {"version": "580.100.08", "upgradePolicy": policy}})).await?;
    let _operator = lab.start_operator(operator, OperatorOptions::default()).await?;
    until_rolled_out(&lab, NODES).await?;
    let gangs = lab.run_gangs(&[4; 4], GPUS).await?;
    lab.set_start_delay(Duration::from_secs(1));

    for node in &nodes {
        // This layout leaves the count of GPUs as it is, so that a job still takes whole nodes.
        lab.label_node(node, json!({keys::MIG_CONFIG: "all-7g.80gb"})).await?;
        lab.annotate_node(node, json!({keys::REBOOT: "true"})).await?;
    }
    lab.patch("NVIDIADriver", DRIVER, json!({"spec": {"version": "580.101.08"}})).await?;
    let monitor = lab.monitor().await?;
    lab.patch("NVIDIADriver", DRIVER, json!({"spec": {"upgradePolicy": {"paused": false}}})).await?;
    until_rolled_out(&lab, NODES).await?;
    lab.await_gangs(&gangs).await?;

    for node in lab.worker_nodes().await? {
        let log = text(&node["metadata"]["annotations"][keys::MAINTENANCE_LOG]);
        ensure!(log.contains("reboot") && log.contains("all-7g.80gb"), "a node's log is {log:?}");
    }
    let states = monitor.sync().await?.states;
    let is_out = |state: &String| UpgradeState::parse(state).is_some_and(UpgradeState::in_progress);
    let steps = states.values().flat_map(|states| states.windows(2));
    let drains = steps.filter(|step| !is_out(&step[0]) && is_out(&step[1])).count();
    report.figure("drains a node: driver, layout and reboot", drains as f64 / NODES as f64, "", Some(1.0));
    report.figure("restarts a job: the same, 4 jobs of 4", gangs.mean_restarts(), "", Some(TARGET));
    Ok(())
}

/// An evicted job is placed at once on whatever is free. It escapes an old driver only as far as there are spare
/// upgraded nodes, or its own nodes are cordoned and so keep it waiting.
fn least_restarts(sizes: &[usize], spare: usize) -> f64 {
    let of_one = |size: &usize| size.div_ceil(spare.max(AT_ONCE));
    sizes.iter().map(of_one).sum::<usize>() as f64 / sizes.len() as f64
}

pub(super) async fn until_rolled_out(lab: &Lab, nodes: usize) -> Result<()> {
    let is_done = || async {
        let driver = lab.get("NVIDIADriver", DRIVER).await?;
        let status = &driver["status"];
        let is_current = status["observedGeneration"] == driver["metadata"]["generation"];
        let is_complete = status["rollout"]["phase"] == RolloutPhase::Complete.as_str();
        let is_ready = status["state"] == State::Ready.as_str() && status["nodes"]["ready"] == nodes;
        ensure!(is_current && is_complete && is_ready, "its status is {status}");
        Ok(())
    };
    lab.eventually_within(STALL, "the driver is rolled out", is_done).await
}
