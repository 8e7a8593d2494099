//! The controls that choose which node goes next and what happens to it, and living with autoscalers.

use anyhow::{Result, ensure};
use gpu_driver_api::{Reason, keys};
use gpu_driver_lab::{GpuJob, NodeSpec};
use serde_json::{Value, json};

use crate::fixture::{Fixture, items};
use crate::fleet::{Fleet, NEW};

#[tokio::test]
async fn nodes_go_in_the_order_and_the_way_that_the_policy_asks() -> Result<()> {
    let lab = Fixture::start().await?;
    tokio::try_join!(
        the_emptiest_nodes_go_first(&lab),
        a_busy_node_is_only_tainted_until_it_empties_or_the_time_is_up(&lab),
        each_rack_has_a_budget_of_its_own(&lab),
        a_restart_evicts_only_with_drain_on_restart(&lab, "keeps", false),
        a_restart_evicts_only_with_drain_on_restart(&lab, "drains", true),
        pausing_keeps_a_delegated_policy(&lab),
        the_startup_taint_goes_once_the_driver_is_ready(&lab),
        autoscalers_are_held_off_and_not_raced(&lab),
    )
    .map(drop)
}

fn taint<'a>(node: &'a Value, key: &str) -> Option<&'a Value> {
    items(&node["spec"]["taints"]).iter().find(|taint| taint["key"] == key)
}

async fn the_emptiest_nodes_go_first(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "idle", 3, json!({"order": "IdleFirst"})).await?;
    for job in [GpuJob::on("idle-0"), GpuJob::on("idle-0").named("second"), GpuJob::on("idle-1")] {
        lab.run_job(job).await?;
    }
    let forecast = fleet.upgrade().await?;
    ensure!(forecast.waves() == [["idle-2"], ["idle-1"], ["idle-0"]], "{}", forecast.plan);
    fleet.follows(&forecast).await
}

async fn a_busy_node_is_only_tainted_until_it_empties_or_the_time_is_up(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "busy", 3, json!({"order": "IdleFirst", "waitForIdleSeconds": 7200})).await?;
    let jobs = lab.run_jobs_on(&fleet.nodes[..2]).await?;
    let forecast = fleet.upgrade().await?;
    ensure!(forecast.waves() == [["busy-2"], ["busy-0"], ["busy-1"]], "{}", forecast.plan);
    ensure!(forecast.wave_of("busy-0")["after"] == json!(["WaitingForIdle"]), "{}", forecast.plan);

    ensure!(fleet.waits("busy-0", Reason::WaitingForIdle).await?.contains(&jobs[0]));
    let steers_away = |node: &Value| {
        taint(node, keys::WAITING_FOR_IDLE_TAINT).is_some_and(|taint| taint["effect"] == "PreferNoSchedule")
    };
    lab.node_becomes("busy-0", "is tainted", steers_away).await?;
    lab.finish_job(&jobs[1]).await?;
    fleet.node_runs("busy-1", NEW).await?;
    fleet.has_touched_only(&["busy-1", "busy-2"]).await?;

    fleet.edit(json!({"upgradePolicy": {"waitForIdleSeconds": 3}})).await?;
    fleet.settles_on(NEW).await?;
    ensure!(!fleet.jobs().await?.contains(&jobs[0]), "the job outlasted the wait");
    for node in &fleet.nodes {
        ensure!(!steers_away(&lab.get("Node", node).await?), "{node} is still tainted");
    }
    Ok(())
}

async fn each_rack_has_a_budget_of_its_own(lab: &Fixture) -> Result<()> {
    let nodes =
        ["a", "b"].iter().flat_map(|rack| NodeSpec::new(format!("rack-{rack}")).label("rack", rack).times(2));
    // With pre-pulling, the node of a rack that has its images first would go first.
    let topology = json!({"key": "rack", "maxUnavailable": 1});
    let policy =
        json!({"maxParallelUpgrades": 0, "maxUnavailable": "100%", "topology": topology, "prePull": false});
    let fleet = Fleet::of(lab, "rack", nodes.collect(), json!({"upgradePolicy": policy})).await?;
    let stall = fleet.stall();
    let forecast = fleet.upgrade().await?;
    ensure!(forecast.waves() == [["rack-a-0", "rack-b-0"], ["rack-a-1", "rack-b-1"]], "{}", forecast.plan);
    for node in ["rack-a-1", "rack-b-1"] {
        fleet.waits(node, Reason::TopologyBudget).await?;
    }
    fleet.has_touched_only(&["rack-a-0", "rack-b-0"]).await?;
    lab.release(stall);
    fleet.follows(&forecast).await
}

async fn a_restart_evicts_only_with_drain_on_restart(lab: &Fixture, name: &str, drains: bool) -> Result<()> {
    let fleet = Fleet::new(lab, name, 1, json!({"drainOnRestart": drains})).await?;
    let (node, job) = (&fleet.nodes[0], lab.run_job(GpuJob::on(&fleet.nodes[0])).await?);
    let slow_job = lab.hold_terminating(gpu_driver_lab::Pods::all().named(&format!("job-{node}")));
    let forecast = fleet.change(json!({"resources": {"requests": {"cpu": "1"}}})).await?;
    ensure!(forecast.nodes[node]["effect"] == if drains { "drain" } else { "restart" }, "{}", forecast.plan);
    if drains {
        fleet.waits(node, Reason::Evicting).await?;
    }
    lab.release(slow_job);
    fleet.follows(&forecast).await?;
    ensure!(fleet.jobs().await?.contains(&job) != drains);
    Ok(())
}

async fn pausing_keeps_a_delegated_policy(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "delegated", 1, json!({})).await?;
    fleet.edit(json!({"upgradePolicy": null})).await?;
    lab.plugin(&["pause", "delegated"]).await?.says(0, &["delegated: paused"])?;
    let found = fleet.resource().await?["spec"]["upgradePolicy"].take();
    ensure!(found.is_null(), "it has got a policy of its own: {found}");
    Ok(())
}

async fn the_startup_taint_goes_once_the_driver_is_ready(lab: &Fixture) -> Result<()> {
    const KEY: &str = "example.com/no-driver-yet";
    let fleet = Fleet::of(lab, "start", vec![NodeSpec::new("start-0")], json!({"startupTaint": KEY})).await?;
    let slow = lab.hold_unready(gpu_driver_lab::Pods::drivers().on("start-1"));
    let joining = NodeSpec::new("start-1").label("fleet", "start").taint(KEY, "NoSchedule");
    lab.add_node(joining.taint("nvidia.com/gpu", "NoSchedule")).await?;
    lab.eventually("the new node has a driver pod", || lab.driver_pod("start-1")).await?;
    fleet.waits("start-1", Reason::DriverNotReady).await?;
    ensure!(taint(&lab.get("Node", "start-1").await?, KEY).is_some(), "the taint went too soon");

    lab.release(slow);
    let node = lab.node_becomes("start-1", "has lost the taint", |node| taint(node, KEY).is_none()).await?;
    ensure!(taint(&node, "nvidia.com/gpu").is_some(), "another taint went too");
    Ok(())
}

async fn autoscalers_are_held_off_and_not_raced(lab: &Fixture) -> Result<()> {
    let [(autoscaler, _), (karpenter, _)] = keys::AUTOSCALER_GUARDS;
    let mut nodes = NodeSpec::new("scale").times(3);
    nodes[1] = nodes[1].clone().annotation(karpenter, "true");
    let fleet = Fleet::of(lab, "scale", nodes, json!({"upgradePolicy": {}})).await?;
    let removal = json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
    lab.patch("Node", "scale-0", json!({"spec": {"taints": removal}})).await?;
    let stall = fleet.stall();
    let forecast = fleet.upgrade().await?;
    ensure!(forecast.waves() == [["scale-1"], ["scale-2"]], "{}", forecast.plan);

    fleet.waits("scale-0", Reason::NodeBeingRemoved).await?;
    let guards =
        |node: &Value| [autoscaler, karpenter].map(|key| node["metadata"]["annotations"][key] == "true");
    lab.node_becomes("scale-1", "has both annotations", |node| guards(node) == [true, true]).await?;
    ensure!(guards(&lab.get("Node", "scale-2").await?) == [false, false], "a queued node is guarded");

    let next = lab.hold_unready(gpu_driver_lab::Pods::drivers().image(&fleet.image(NEW)).on("scale-2"));
    lab.release(stall);
    lab.node_becomes("scale-2", "has both annotations", |node| guards(node) == [true, true]).await?;
    lab.release(next);
    fleet.follows(&forecast).await?;
    ensure!(
        guards(&lab.get("Node", "scale-1").await?) == [false, true],
        "the node's own annotation must stay"
    );
    ensure!(guards(&lab.get("Node", "scale-2").await?) == [false, false], "the annotations are left behind");
    Ok(())
}
