//! Jobs and groups of nodes, with the real scheduler placing what is evicted.

use anyhow::{Result, ensure};
use gpu_driver_api::{Reason, keys};
use gpu_driver_lab::{GpuJob, NodeSpec, Pods};
use serde_json::{Value, json};

use crate::fixture::{Fixture, HALTED, items};
use crate::fleet::{Fleet, NEW};

const CLIQUE: &str = "nvidia.com/gpu.clique";
/// Only the training fleet's nodes have this many, so its jobs land nowhere else.
const GPUS: u32 = 16;

#[tokio::test]
async fn a_rollout_interrupts_each_job_once_and_keeps_groups_together() -> Result<()> {
    let lab = Fixture::start().await?;
    tokio::try_join!(
        each_job_restarts_once(&lab),
        a_group_goes_and_returns_as_one(&lab),
        a_notebook_keeps_its_node_and_the_others_go_on(&lab),
    )
    .map(drop)
}

fn steers_away(node: &Value) -> bool {
    let is_ours =
        |taint: &Value| taint["key"] == keys::OUTDATED_TAINT && taint["effect"] == "PreferNoSchedule";
    items(&node["spec"]["taints"]).iter().any(is_ours)
}

async fn each_job_restarts_once(lab: &Fixture) -> Result<()> {
    let policy = json!({"upgradePolicy": {"maxUnavailable": 3}});
    let fleet = Fleet::of(lab, "train", NodeSpec::new("train").gpus(GPUS).times(8), policy).await?;
    let gangs = lab.run_gangs(&[3, 2], GPUS).await?;
    let shown = ["INTERRUPTIONS", "default/train-0", "JobSet"];
    let printed = lab.plan(&fleet.manifest(json!({"version": NEW})), &[]).await?;
    ensure!(shown.iter().all(|phrase| printed.out.contains(phrase)), "{printed:?}");

    let forecast = fleet.upgrade().await?;
    let planned: Vec<_> = items(&forecast.plan["jobs"]).iter().map(|job| &job["interruptions"]).collect();
    ensure!(planned == [1, 1], "{}", forecast.plan);
    fleet.settles_on(NEW).await?;
    lab.await_gangs(&gangs).await?;
    ensure!(gangs.restarts() == [1, 1], "the jobs restarted {:?} times", gangs.restarts());
    for node in &fleet.nodes {
        ensure!(!steers_away(&lab.get("Node", node).await?), "{node} is still tainted");
    }
    fleet.history().await.map(drop)
}

async fn a_group_goes_and_returns_as_one(lab: &Fixture) -> Result<()> {
    let policy = json!({"upgradePolicy": {"maxParallelUpgrades": 1, "maxUnavailable": 2}});
    let fleet = Fleet::of(lab, "rack", NodeSpec::new("rack").label(CLIQUE, "one").times(2), policy).await?;
    let slow = lab.hold_unready(Pods::drivers().image(&fleet.image(NEW)).on("rack-1"));
    let forecast = fleet.upgrade().await?;
    ensure!(forecast.nodes["rack-0"]["blockedBy"]["reason"] == "GroupTooLarge", "{}", forecast.plan);
    ensure!(fleet.waits("rack-0", Reason::GroupTooLarge).await?.contains("maxParallelUpgrades allows 1"));
    fleet.has_touched_only(&[]).await?;

    let forecast = fleet.change(json!({"upgradePolicy": {"maxParallelUpgrades": null}})).await?;
    ensure!(forecast.waves() == [["rack-0", "rack-1"]], "{}", forecast.plan);
    let has_passed = |blocker: &Value| blocker["message"] == "node rack-1 of group one has yet to pass";
    fleet.becomes("holds rack-0 back", |status| items(&status["blockers"]).iter().any(has_passed)).await?;
    fleet.explains("rack-0", Reason::WaitingForGroup).await?;
    ensure!(lab.get("Node", "rack-0").await?["spec"]["unschedulable"] == true, "it is back in service");
    lab.release(slow);
    fleet.settles_on(NEW).await
}

async fn a_notebook_keeps_its_node_and_the_others_go_on(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "notes", 2, json!({})).await?;
    let notebook = lab.run_job(GpuJob::on("notes-0").bare()).await?;
    let forecast = fleet.upgrade().await?;
    ensure!(fleet.waits("notes-0", Reason::UnmanagedPod).await?.contains(&notebook));
    fleet.follows(&forecast).await?;
    fleet.has_touched_only(&["notes-1"]).await?;
    lab.plugin(&["status", "notes", "-w"]).await?.says(HALTED, &[&notebook])?;
    lab.plugin(&["upgrade", "notes-0"]).await?.says(1, &["cannot go next", &notebook])?;

    // The taint keeps no pod from a node that is the only one for it, and goes with a pause.
    lab.node_becomes("notes-0", "is tainted", steers_away).await?;
    lab.run_job(GpuJob::scheduled_on("notes-0").named("pinned")).await?;
    fleet.edit(json!({"upgradePolicy": {"paused": true}})).await?;
    lab.node_becomes("notes-0", "has lost the taint", |node| !steers_away(node)).await?;
    fleet.edit(json!({"upgradePolicy": {"paused": false}})).await?;
    lab.delete("Pod", &notebook).await?;
    fleet.settles_on(NEW).await
}
