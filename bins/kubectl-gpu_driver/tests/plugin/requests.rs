//! What a person asks of a rollout, and the trail that it leaves.

use anyhow::{Result, ensure};
use gpu_driver_api::{Reason, keys};
use gpu_driver_lab::{GpuJob, OPERATOR, Operator, OperatorOptions, workspace_binary};
use serde_json::{Value, json};

use crate::fixture::{Fixture, HALTED, items, text};
use crate::fleet::{Fleet, NEW, OLD, window};

async fn start_operator(lab: &Fixture) -> Result<Operator> {
    lab.start_operator(workspace_binary(OPERATOR)?, OperatorOptions::default()).await
}

#[tokio::test]
async fn a_person_steers_rollouts_and_each_leaves_a_trail() -> Result<()> {
    let lab =
        Fixture::without_operator(json!({"driver": {"nvidiaDriverCRD": {"deployDefaultCR": false}}})).await?;
    let operator = start_operator(&lab).await?;
    let (fleet, ..) = tokio::try_join!(
        named_nodes_go_in_a_pause(&lab, &operator),
        an_abort_and_a_revert_go_back_outside_windows(&lab),
        canaries_come_from_the_selected_nodes(&lab),
    )?;

    // What is counted outlasts the operator, and the node that it was counted on.
    operator.terminate().await;
    lab.remove_node("named-2").await?;
    start_operator(&lab).await?;
    fleet.becomes("has lost a node", |status| status["nodes"]["desired"] == 2).await?;
    lab.plugin(&["resume", "named"]).await?.says(0, &["resumed"])?;
    let status = fleet.reaches("Complete").await?;
    let [upgrade, install] = items(&status["history"]) else { anyhow::bail!("its status is {status}") };
    let facts =
        |record: &Value| json!(["from", "to", "outcome", "nodes", "evictions"].map(|key| &record[key]));
    ensure!(facts(upgrade) == json!([OLD, NEW, "Complete", 3, 2]), "{upgrade}");
    ensure!(facts(install) == json!([null, OLD, "Complete", 0, 0]), "{install}");
    ensure!(upgrade["nodeSecondsOutOfService"].as_i64() >= Some(3) && upgrade["finished"].is_string());
    let phases = ["Emptying", "StartingDriver", "Validating"];
    let by_phase: i64 = phases.iter().filter_map(|it| upgrade[format!("nodeSeconds{it}")].as_i64()).sum();
    ensure!(upgrade["nodeSecondsOutOfService"] == by_phase, "{upgrade}");
    lab.plugin(&["history"])
        .await?
        .says(0, &["named:", "OUT OF SERVICE", "STARTING DRIVER", "Aborted", text(&upgrade["id"])])?;
    lab.plugin(&["abort", "named"]).await?.says(1, &["its rollout is complete"])?;

    lab.delete("NVIDIADriver", "named").await?;
    let is_clean = |node: &Value| {
        let metadata = &node["metadata"];
        metadata["labels"][keys::VERSION].is_null() && metadata["annotations"][keys::LAST_UPGRADE].is_null()
    };
    lab.node_becomes("named-0", "has no trail", is_clean).await.map(drop)
}

async fn named_nodes_go_in_a_pause<'a>(lab: &'a Fixture, operator: &Operator) -> Result<Fleet<'a>> {
    let fleet = Fleet::new(lab, "named", 3, json!({})).await?;
    for node in ["named-1", "named-2"] {
        lab.run_job(GpuJob::on(node)).await?;
    }
    lab.plugin(&["pause", "named", "--for", "soon"]).await?.says(2, &["such as"])?;
    lab.plugin(&["pause", "named", "--for", "2d"]).await?.says(0, &["paused until"])?;
    fleet.edit(json!({"version": NEW})).await?;
    fleet.waits("named-0", Reason::Paused).await?;
    ensure!(fleet.resource().await?["spec"]["upgradePolicy"]["paused"].is_null());

    lab.plugin(&["upgrade", "named-0", "nobody"]).await?.says(1, &["there is no node"])?;
    lab.plugin(&["upgrade", "named-2"]).await?.says(0, &["named-2: next"])?;
    fleet.node_runs("named-2", NEW).await?;
    let status = fleet.becomes("has counted it", |status| status["history"][0]["nodes"] == 1).await?;
    fleet.has_touched_only(&["named-2"]).await?;
    let shown = lab.plugin(&["status", "named"]).await?;
    ensure!(!shown.out.contains("Time left"), "a pause has no estimate: {shown:?}");
    shown.says(0, &["Paused until"])?;

    for (node, version) in [("named-0", OLD), ("named-2", NEW)] {
        lab.node_becomes(node, "has its version", |it| it["metadata"]["labels"][keys::VERSION] == version)
            .await?;
    }
    let series = |version| format!("gpu_driver_nodes_by_version{{driver=\"named\",version=\"{version}\"}}");
    ensure!([operator.metric(&series(OLD)).await?, operator.metric(&series(NEW)).await?] == [2.0, 1.0]);
    let id = text(&status["rollout"]["id"]);
    let said = format!("upgrade-done (driver {OLD} to {NEW}, rollout {id}, evicted default/");
    lab.eventually("an Event has the versions and the pod", || async {
        let events = lab.kubectl(&["get", "events", "-n", "default"]).await?;
        ensure!(events.contains(&said), "{events}");
        Ok(())
    })
    .await?;
    let log = operator.log();
    ensure!(log.lines().any(|line| [OLD, NEW, id, "default/"].iter().all(|word| line.contains(word))));
    Ok(fleet)
}

async fn an_abort_and_a_revert_go_back_outside_windows(lab: &Fixture) -> Result<()> {
    let policy = json!({"windows": window(3, 5)?, "canary": {"manual": true}});
    let fleet = Fleet::new(lab, "back", 2, policy).await?;
    let annotate = |key: &str, value: &str| {
        lab.patch("NVIDIADriver", "back", json!({"metadata": {"annotations": {key: value}}}))
    };
    fleet.edit(json!({"version": NEW})).await?;
    annotate(keys::EXPEDITE, "hurry").await?;
    fleet.becomes("reports the value", |status| text(&status["notActedOn"][0]).contains("\"hurry\"")).await?;
    fleet.waits("back-0", Reason::OutsideWindow).await?;
    lab.plugin(&["expedite", "back", "--for", "1h"]).await?.says(0, &["expedited until"])?;
    fleet.reaches("AwaitingPromotion").await?;
    lab.plugin(&["pause", "back"]).await?.says(0, &["paused"])?;
    lab.plugin(&["abort", "back"]).await?.says(0, &["aborted", &fleet.image(OLD)])?;
    fleet.becomes("is back", |status| status["history"][0]["finished"].is_string()).await?;
    fleet.settles_on(OLD).await?;
    lab.plugin(&["status", "back", "--watch"]).await?.says(HALTED, &["the rollout was aborted"])?;

    // The next attempt is neither expedited nor aborted.
    lab.plugin(&["retry", "--driver", "back"]).await?.says(0, &["rolled out again"])?;
    fleet.waits("back-0", Reason::OutsideWindow).await?;
    annotate(keys::EXPEDITE, NEW).await?;
    fleet.reaches("AwaitingPromotion").await?;
    let forecast = fleet.change(json!({"version": OLD})).await?;
    ensure!(forecast.waves() == [["back-0"]] && items(&forecast.wave_of("back-0")["after"]).is_empty());
    let status = fleet.reaches("Complete").await?;
    let outcomes: Vec<_> = items(&status["history"]).iter().map(|it| text(&it["outcome"])).collect();
    ensure!(outcomes == ["Complete", "Superseded", "Aborted", "Complete"], "{status}");
    fleet.settles_on(OLD).await?;
    fleet.has_touched_only(&["back-0"]).await
}

async fn canaries_come_from_the_selected_nodes(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "picked", 2, json!({"canary": {"nodeSelector": {"tier": "test"}}})).await?;
    fleet.edit(json!({"version": NEW})).await?;
    fleet.waits("picked-0", Reason::NoCanary).await?;
    lab.plan(&fleet.manifest(json!({})), &[]).await?.says(HALTED, &["NoCanary"])?;
    lab.patch("Node", "picked-1", json!({"metadata": {"labels": {"tier": "test"}}})).await?;
    fleet.settles_on(NEW).await?;
    ensure!(fleet.history().await?.ever_cordoned == ["picked-1", "picked-0"]);
    Ok(())
}
