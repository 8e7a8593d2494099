//! The controls that keep nodes from starting: `paused`, `windows` and `canary`.

use anyhow::{Result, ensure};
use gpu_driver_api::{Reason, keys};
use gpu_driver_lab::NodeSpec;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::fixture::{Fixture, HALTED, text};
use crate::fleet::{Fleet, NEW, window};

#[tokio::test]
async fn nodes_start_only_when_the_policy_lets_them() -> Result<()> {
    let lab = Fixture::start().await?;
    tokio::try_join!(
        a_pause_lets_the_node_in_flight_finish_and_no_other_start(&lab),
        nodes_start_only_inside_a_window(&lab),
        canaries_of_each_pool_soak_before_the_rest_start(&lab),
        manual_canaries_wait_for_promotion(&lab),
        a_held_node_stays_cordoned_after_its_upgrade(&lab),
    )?;
    lab.plugin(&["pause"]).await?.says(1, &["several drivers", "held, manual, paused, soak, window"])?;
    lab.plugin(&["status", "--watch"]).await?.says(0, &["held: ready", "window: ready", "2/2 updated"])
}

async fn a_pause_lets_the_node_in_flight_finish_and_no_other_start(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "paused", 2, json!(null)).await?;
    let stall = fleet.stall();
    let forecast = fleet.upgrade().await?;
    fleet.waits("paused-0", Reason::Restarting).await?;
    lab.plugin(&["pause", "paused"]).await?.says(0, &["paused: paused"])?;
    fleet.waits("paused-1", Reason::Paused).await?;
    let shown = ["paused: notReady, Progressing, paused", "[>>>", "paused-0  pod-restart-required", "Paused"];
    lab.plugin(&["status", "nvd/paused"]).await?.says(0, &shown)?;

    lab.release(stall);
    fleet.node_runs("paused-0", NEW).await?;
    fleet.progress_is(Reason::Paused).await?;
    fleet.has_touched_only(&["paused-0"]).await?;
    lab.plan(&fleet.manifest(json!({})), &[])
        .await?
        .says(HALTED, &["paused-1: Paused", "gpu-driver resume"])?;
    lab.plugin(&["pause", "paused"]).await?.says(0, &["already paused"])?;

    lab.plugin(&["resume", "paused"]).await?.says(0, &["resumed"])?;
    lab.plugin(&["status", "paused", "--watch"])
        .await?
        .says(0, &["paused: ready, Complete", "2/2 updated"])?;
    fleet.follows(&forecast).await
}

async fn nodes_start_only_inside_a_window(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "window", 2, json!({"windows": window(3, 5)?})).await?;
    let forecast = fleet.upgrade().await?;
    fleet.waits("window-0", Reason::OutsideWindow).await?;
    let status = fleet.progress_is(Reason::OutsideWindow).await?;
    let next = text(&status["rollout"]["nextWindow"]);
    let minutes = next.parse::<Timestamp>()?.duration_since(Timestamp::now()).as_mins();
    ensure!((175..=180).contains(&minutes), "the next window is given as {next}");
    let first = forecast.wave_of("window-0");
    ensure!(first["after"] == json!(["OutsideWindow"]) && first["starts"] == next, "planned: {first}");
    lab.plugin(&["explain", "window-1"])
        .await?
        .says(0, &["OutsideWindow", &format!("Next window: {next}")])?;
    fleet.has_touched_only(&[]).await?;

    // It opened 22 hours ago, and so at nearly any time of day before a midnight.
    fleet.edit(json!({"upgradePolicy": {"windows": window(-22, 1)?}})).await?;
    fleet.follows(&forecast).await
}

async fn canaries_of_each_pool_soak_before_the_rest_start(lab: &Fixture) -> Result<()> {
    let mut nodes = NodeSpec::new("soak").times(3);
    nodes.push(NodeSpec::new("soak-3").os("rhel", "9.6"));
    let policy = json!({"canary": {"nodes": "25%", "soakSeconds": 3600}, "maxParallelUpgrades": 0, "maxUnavailable": "100%"});
    let fleet = Fleet::of(lab, "soak", nodes, json!({"upgradePolicy": policy})).await?;
    let forecast = fleet.upgrade().await?;
    ensure!(forecast.waves() == [["soak-0", "soak-3"], ["soak-1", "soak-2"]], "{}", forecast.plan);
    let starts = |node| text(&forecast.wave_of(node)["starts"]).parse::<Timestamp>();
    ensure!(starts("soak-1")?.duration_since(starts("soak-0")?).as_secs() > 3600, "{}", forecast.plan);
    ensure!(forecast.nodes["soak-3"]["canary"] == true && forecast.nodes["soak-1"]["canary"] == false);

    let status = fleet.reaches("Soaking").await?;
    ensure!(status["rollout"]["canaries"] == json!(["soak-0", "soak-3"]), "{status}");
    fleet.progress_is(Reason::WaitingForCanary).await?;
    fleet.explains("soak-1", Reason::WaitingForCanary).await?;
    lab.plugin(&["promote", "soak"]).await?.says(1, &["does not set canary.manual"])?;
    fleet.has_touched_only(&["soak-0", "soak-3"]).await?;

    // A soak that ends in a moment, by the clock alone.
    let began: Timestamp = text(&status["rollout"]["soakingSince"]).parse()?;
    let soak = SignedDuration::from_secs(Timestamp::now().duration_since(began).as_secs() + 3);
    fleet.edit(json!({"upgradePolicy": {"canary": {"soakSeconds": soak.as_secs()}}})).await?;
    fleet.node_runs("soak-1", NEW).await?;
    ensure!(Timestamp::now() >= began + soak, "the rest started before the soak was over");
    fleet.follows(&forecast).await
}

async fn manual_canaries_wait_for_promotion(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "manual", 2, json!({"canary": {"manual": true}})).await?;
    lab.plugin(&["promote", "manual"]).await?.says(0, &["no canaries wait"])?;
    let forecast = fleet.upgrade().await?;
    let second = forecast.wave_of("manual-1");
    ensure!(second["after"].to_string().contains("AwaitingPromotion"), "planned: {second}");
    fleet.waits("manual-1", Reason::AwaitingPromotion).await?;
    fleet.has_touched_only(&["manual-0"]).await?;
    lab.plugin(&["promote", "manual"]).await?.says(0, &["promoted"])?;
    fleet.follows(&forecast).await?;

    // The consent was for that rollout only.
    fleet.edit(json!({"version": "600.1.1"})).await?;
    fleet.waits("manual-1", Reason::AwaitingPromotion).await?;
    lab.plugin(&["promote", "manual"]).await?.says(0, &["promoted"])?;
    fleet.settles_on("600.1.1").await
}

async fn a_held_node_stays_cordoned_after_its_upgrade(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "held", 3, json!({"maxUnavailable": 3})).await?;
    let stall = fleet.stall();
    fleet.edit(json!({"version": NEW})).await?;
    fleet.waits("held-0", Reason::Restarting).await?;
    ensure!(lab.explain("held-0").await?["cordonedBy"] == "operator");
    for node in ["held-0", "held-1"] {
        lab.plugin(&["hold", node]).await?.says(0, &["stays cordoned"])?;
    }
    ensure!(lab.explain("held-0").await?["cordonedBy"] == "administrator");
    ensure!(lab.plugin(&["hold", "held-0", "-o", "json"]).await?.json()?["changed"] == false);

    lab.release(stall);
    fleet.settles_on(NEW).await?;
    for (name, cordoned) in [("held-0", true), ("held-1", true), ("held-2", false)] {
        let node = lab.get("Node", name).await?;
        ensure!((node["spec"]["unschedulable"] == true) == cordoned, "{name} is {}", node["spec"]);
        ensure!(node["metadata"]["annotations"][keys::OPERATOR_CORDON].is_null());
    }

    // With no operator at work on it, driver-manager's cordon is the one to claim.
    lab.add_node(
        NodeSpec::new("other")
            .cordoned()
            .annotation(keys::MANAGER_CORDON, "false")
            .label(keys::deploy::VFIO_MANAGER, "true"),
    )
    .await?;
    lab.plugin(&["hold", "other"]).await?.says(0, &["held"])?;
    let node = lab.get("Node", "other").await?;
    ensure!(
        node["spec"]["unschedulable"] == true
            && node["metadata"]["annotations"][keys::MANAGER_CORDON] != "false"
    );
    Ok(())
}
