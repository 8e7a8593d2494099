//! The examples of `docs/rollouts.md`, applied as they stand there.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::Reason;
use gpu_driver_lab::{NodeSpec, parse_yaml, workspace_root};
use serde_json::json;

use crate::fixture::{Fixture, items};
use crate::fleet::{Fleet, NEW, OLD};

#[tokio::test]
async fn the_documented_examples_work() -> Result<()> {
    let lab = Fixture::start().await?;
    tokio::try_join!(training(&lab), inference(&lab)).map(drop)
}

/// Applies the first YAML block under a heading, and returns it.
async fn apply(lab: &Fixture, heading: &str) -> Result<String> {
    let page = std::fs::read_to_string(workspace_root().join("docs/rollouts.md"))?;
    let block = || page.split_once(heading)?.1.split_once("```yaml\n")?.1.split_once("```");
    let (example, _) = block().with_context(|| format!("there is no example under {heading}"))?;
    for object in parse_yaml(example)? {
        lab.create(object).await?;
    }
    Ok(example.into())
}

async fn training(lab: &Fixture) -> Result<()> {
    let racks = ["a", "b"]
        .iter()
        .flat_map(|rack| NodeSpec::new(format!("train-{rack}")).label("example.com/rack", rack).times(2));
    let nodes = lab.add_nodes(racks.map(|node| node.label("example.com/pool", "training"))).await?;
    let example = apply(lab, "## Example: a training cluster").await?;
    let fleet = Fleet::existing(lab, "NVIDIADriver", "training", nodes).await?;

    let forecast = fleet.forecast(&example.replace(OLD, NEW)).await?;
    let upgraded = |node: &serde_json::Value| node["effect"] == "drain" && node["prePull"] == true;
    ensure!(forecast.nodes.values().all(upgraded), "{}", forecast.plan);
    ensure!(
        items(&forecast.wave_of("train-b-0")["after"]).contains(&json!("AwaitingPromotion")),
        "{}",
        forecast.plan
    );

    // The test cannot wait for the weekend or the soak.
    fleet
        .edit(json!({"version": NEW, "upgradePolicy": {"windows": null, "canary": {"soakSeconds": 0}}}))
        .await?;
    fleet.waits("train-b-0", Reason::AwaitingPromotion).await?;
    lab.plugin(&["promote", "training"]).await?.says(0, &["promoted"])?;
    fleet.settles_on(NEW).await
}

async fn inference(lab: &Fixture) -> Result<()> {
    let node = NodeSpec::new("serve")
        .label("example.com/pool", "inference")
        .taint("example.com/gpu-driver-starting", "NoSchedule");
    let nodes = lab.add_nodes(node.times(3)).await?;
    let example = apply(lab, "## Example: an autoscaled inference cluster").await?;
    let fleet = Fleet::existing(lab, "NVIDIADriver", "inference", nodes).await?;
    lab.node_becomes("serve-2", "has lost its startup taint", |node| {
        items(&node["spec"]["taints"]).is_empty()
    })
    .await?;

    let forecast = fleet.forecast(&example.replace(OLD, NEW)).await?;
    fleet.edit(json!({"version": NEW})).await?;
    fleet.reaches("Soaking").await?;
    fleet.has_touched_only(&["serve-0"]).await?;
    fleet.edit(json!({"upgradePolicy": {"canary": {"soakSeconds": 1}}})).await?;
    fleet.follows(&forecast).await
}
