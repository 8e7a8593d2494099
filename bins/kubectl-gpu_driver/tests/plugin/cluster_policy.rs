//! The controls and the plugin on a ClusterPolicy's own driver, and policies that cannot be used.

use anyhow::{Result, ensure};
use gpu_driver_api::Reason;
use gpu_driver_lab::NodeSpec;
use serde_json::json;

use crate::failures::rolls_back_and_retries;
use crate::fixture::{Fixture, HALTED};
use crate::fleet::{Fleet, OLD};

const NEXT: &str = "600.1.1";

#[tokio::test]
async fn a_cluster_policy_has_the_same_controls() -> Result<()> {
    let policy = json!({"canary": {"nodes": 1}, "onFailure": "Rollback", "prePull": true});
    let lab = Fixture::with_values(json!({"driver": {
        "nvidiaDriverCRD": {"enabled": false},
        "repository": "registry.example/cluster-policy", "version": OLD, "upgradePolicy": policy,
    }}))
    .await?;
    let nodes = lab.add_nodes(NodeSpec::new("own").times(2)).await?;
    let fleet = Fleet::existing(&lab, "ClusterPolicy", "cluster-policy", nodes).await?;
    lab.plugin(&["explain", "own-0"])
        .await?
        .says(0, &["clusterpolicy/cluster-policy, because", "nothing"])?;

    rolls_back_and_retries(&fleet, &["clusterpolicy/cluster-policy"], &["retry"]).await?;
    a_policy_that_cannot_be_used_admits_no_node(&fleet).await?;
    pausing_switches_nothing_else(&fleet).await
}

async fn a_policy_that_cannot_be_used_admits_no_node(fleet: &Fleet<'_>) -> Result<()> {
    let lab = fleet.lab;
    lab.plugin(&["pause"]).await?.says(0, &["clusterpolicy/cluster-policy: paused"])?;
    fleet.edit(json!({"version": NEXT, "upgradePolicy": {"canary": null, "prePull": null}})).await?;
    fleet.waits("own-0", Reason::Paused).await?;
    fleet.edit(json!({"upgradePolicy": {"paused": true}})).await?;
    let restarts = fleet.history().await?.driver_deletions.len();

    for (bad, field) in [
        (json!({"maxFailedNodes": -1}), "maxFailedNodes"),
        (json!({"onFailure": "Ignore"}), "onFailure"),
        (json!({"order": "Random"}), "order"),
        (json!({"canary": {"soakSeconds": -1}}), "canary.soakSeconds"),
        (json!({"prePull": "yes"}), "prePull"),
        (json!({"pause": true}), "pause"),
    ] {
        let (spec, field) = (json!({"upgradePolicy": bad}), format!("spec.driver.upgradePolicy.{field}"));
        lab.plan(&fleet.manifest(spec.clone()), &[]).await?.says(1, &[&field])?;
        let refusal = fleet.edit(spec).await.err().map(|error| format!("{error:#}")).unwrap_or_default();
        ensure!(refusal.contains(&field), "the API server did not refuse {field}: {refusal}");
    }

    // These pass the CRD's schema. The last is too large even to be read.
    for (key, bad, field) in [
        (
            "windows",
            json!([{"start": "22:00", "end": "06:00", "timeZone": "Mars/Olympus"}]),
            "windows[0].timeZone",
        ),
        ("windows", json!([{"start": "25:00", "end": "06:00"}]), "windows[0].start"),
        ("canary", json!({"nodes": "some"}), "canary.nodes"),
        ("topology", json!({"key": "not a key"}), "topology.key"),
        ("canary", json!({"nodes": 99_999_999_999_i64}), "canary.nodes"),
    ] {
        let field = format!("spec.driver.upgradePolicy.{field}");
        let spec = json!({"upgradePolicy": {"paused": false, key: bad}});
        lab.plan(&fleet.manifest(spec.clone()), &[]).await?.says(HALTED, &[&field, "0 waves"])?;
        fleet.edit(spec).await?;
        let message = fleet.waits("own-0", Reason::ReconcileFailed).await?;
        ensure!(message.contains(&field), "status does not name {field}: {message}");
        lab.plugin(&["status"]).await?.says(0, &["ReconcileFailed", &field])?;
        fleet.edit(json!({"upgradePolicy": {"paused": true, key: null}})).await?;
    }
    ensure!(fleet.history().await?.driver_deletions.len() == restarts, "a node was upgraded");
    Ok(())
}

/// Without an `upgradePolicy`, a ClusterPolicy upgrades nothing by itself.
async fn pausing_switches_nothing_else(fleet: &Fleet<'_>) -> Result<()> {
    fleet.edit(json!({"upgradePolicy": null})).await?;
    for command in ["pause", "resume"] {
        fleet.lab.plugin(&[command]).await?.says(0, &[command])?;
        fleet.waits("own-0", Reason::AutoUpgradeOff).await?;
    }
    let policy = &fleet.resource().await?["spec"]["driver"]["upgradePolicy"];
    ensure!(policy.is_null(), "the policy is {policy}");
    fleet.edit(json!({"upgradePolicy": {"autoUpgrade": true}})).await?;
    fleet.settles_on(NEXT).await
}
