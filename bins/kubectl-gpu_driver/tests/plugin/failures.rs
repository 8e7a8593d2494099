//! The controls that limit what a bad driver costs: `maxFailedNodes`, `onFailure` and `prePull`.

use anyhow::{Result, ensure};
use gpu_driver_api::{Reason, keys};
use gpu_driver_lab::{GpuJob, NodeSpec, Pods};
use serde_json::json;

use crate::fixture::{Fixture, HALTED, text};
use crate::fleet::{Fleet, NEW, OLD, window};

#[tokio::test]
async fn a_bad_driver_costs_no_more_than_the_policy_allows() -> Result<()> {
    let lab = Fixture::start().await?;
    tokio::try_join!(
        the_rollout_halts_beyond_max_failed_nodes(&lab),
        one_failed_node_can_be_retried(&lab),
        a_failed_canary_halts_until_the_spec_is_fixed(&lab),
        a_bad_driver_is_rolled_back_until_a_retry(&lab),
        a_rollback_returns_every_touched_node_outside_the_window_too(&lab),
        a_tag_that_does_not_exist_costs_no_node_and_no_job(&lab),
        a_compile_error_is_shown_and_so_is_where_modules_came_from(&lab),
        builders_serve_the_proven_driver_and_the_one_on_trial(&lab),
    )
    .map(drop)
}

async fn a_compile_error_is_shown_and_so_is_where_modules_came_from(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "cached", 1, json!({})).await?;
    let error =
        lab.fail_runs(Pods::all().named("nvidia-driver-pre-pull").on("cached-0"), "nv.c:1:1: error: no");
    fleet.edit(json!({"buildCache": {"enabled": true}, "version": NEW})).await?;
    ensure!(fleet.waits("cached-0", Reason::BuildFailed).await?.contains("nv.c:1:1: error: no"));
    lab.plugin(&["status", "cached", "-w"]).await?.says(HALTED, &["BuildFailed"])?;
    lab.plugin(&["explain", "cached-0"]).await?.says(0, &["before the build cache was turned on"])?;
    lab.release(error);
    fleet.settles_on(NEW).await?;
    lab.plugin(&["explain", "cached-0"]).await?.says(0, &["Modules:", "from the node's cache"]).map(drop)
}

async fn builders_serve_the_proven_driver_and_the_one_on_trial(lab: &Fixture) -> Result<()> {
    let policy = json!({"canary": {"nodes": 1, "manual": true}});
    let spec = json!({"buildCache": {"enabled": true, "share": true}, "upgradePolicy": policy});
    let fleet = Fleet::of(lab, "shared", NodeSpec::new("shared").times(3), spec).await?;
    let serving = async |versions: &[&str]| {
        let check = || async {
            let mut pods = lab.list("Pod", keys::BUILDER).await?;
            pods.retain(|pod| text(&pod["spec"]["nodeName"]).starts_with("shared-"));
            let serves = |version: &&str| {
                let image = fleet.image(version);
                pods.iter().any(|pod| pod["status"]["podIP"].is_string() && pod.to_string().contains(&image))
            };
            ensure!(pods.len() == versions.len() && versions.iter().all(serves), "{}", json!(pods));
            Ok(pods.iter().map(|pod| pod["metadata"]["uid"].clone()).collect::<Vec<_>>())
        };
        lab.eventually(&format!("{versions:?} are served"), check).await
    };
    serving(&[OLD]).await?;
    let forecast = fleet.change(json!({"version": "580.0.1"})).await?;
    ensure!(forecast.waves().concat().len() == 3, "{}", forecast.plan);
    serving(&[OLD, "580.0.1"]).await?;

    fleet.edit(json!({"version": NEW})).await?;
    let on_trial = serving(&[OLD, NEW]).await?;
    fleet.edit(json!({"upgradePolicy": {"canary": null}})).await?;
    fleet.settles_on(NEW).await?;
    ensure!(on_trial.contains(&serving(&[NEW]).await?[0]), "the builder was replaced");
    fleet.edit(json!({"buildCache": null})).await?;
    serving(&[]).await.map(drop)
}

async fn the_rollout_halts_beyond_max_failed_nodes(lab: &Fixture) -> Result<()> {
    let policy = json!({"maxFailedNodes": 1, "maxUnavailable": 4, "order": "Name", "podDeletion": {"timeoutSeconds": 1}});
    let fleet = Fleet::new(lab, "limit", 4, policy).await?;
    lab.apply(json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "limit", "namespace": "default"},
        "spec": {"minAvailable": 2, "selector": {"matchLabels": {"app": "limit"}}},
    }))
    .await?;
    let mut protected = Vec::new();
    for node in ["limit-0", "limit-2"] {
        protected.push(lab.run_job(GpuJob::on(node).label("app", "limit")).await?);
    }
    let forecast = fleet.upgrade().await?;
    ensure!(forecast.waves().concat() == ["limit-0", "limit-1", "limit-2"], "{}", forecast.plan);
    ensure!(forecast.nodes["limit-3"]["blockedBy"]["reason"] == "Halted", "{}", forecast.plan);

    // The first failure gave its slot to the next node; the second is one too many.
    fleet.waits("limit-3", Reason::Halted).await?;
    ensure!(fleet.waits("limit-2", Reason::DisruptionBudget).await?.contains(&protected[1]));
    fleet.follows(&forecast).await?;
    let shown = ["limit: notReady, Halted", "2 nodes have failed, and maxFailedNodes is 1", "upgrade-failed"];
    lab.plugin(&["status", "limit", "-w"]).await?.says(HALTED, &shown)?;

    // Failed nodes still count as unavailable.
    fleet.edit(json!({"upgradePolicy": {"maxFailedNodes": 2, "maxUnavailable": 2}})).await?;
    fleet.waits("limit-3", Reason::TooManyUnavailable).await?;
    for job in &protected {
        lab.delete("Pod", job).await?;
    }
    fleet.settles_on(NEW).await
}

async fn one_failed_node_can_be_retried(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "single", 2, json!({"onFailure": "Halt"})).await?;
    let crash = lab.crash_loop(&fleet.image(NEW), 11);
    fleet.edit(json!({"version": NEW})).await?;
    fleet.waits("single-0", Reason::DriverCrashLooping).await?;
    lab.plugin(&["retry", "single-1"]).await?.says(1, &["single-1 has not failed"])?;
    lab.plugin(&["retry", "single"]).await?.says(1, &["no node \"single\"", "retry --driver single"])?;

    // Only a new pod helps this node.
    let broken = lab.driver_pod("single-0").await?;
    lab.hold_unready(Pods::drivers().named(text(&broken["metadata"]["name"])));
    lab.release(crash);
    lab.plugin(&["retry", "single-0"]).await?.says(0, &["starts again"])?;
    fleet.settles_on(NEW).await?;
    ensure!(lab.get("Node", "single-0").await?["spec"]["unschedulable"] != true);
    Ok(())
}

async fn a_failed_canary_halts_until_the_spec_is_fixed(lab: &Fixture) -> Result<()> {
    let policy =
        json!({"canary": {}, "onFailure": "Halt", "maxParallelUpgrades": 0, "maxUnavailable": "100%"});
    let fleet = Fleet::new(lab, "halt", 2, policy).await?;
    lab.crash_loop(&fleet.image(NEW), 11);
    fleet.edit(json!({"version": NEW})).await?;
    fleet.waits("halt-1", Reason::Halted).await?;
    lab.plugin(&["explain", "halt-0"])
        .await?
        .says(0, &["(canary)", "DriverCrashLooping", "canary halt-0 has failed"])?;
    fleet.has_touched_only(&["halt-0"]).await?;

    let forecast = fleet.change(json!({"version": "600.1.1"})).await?;
    lab.plugin(&["status", "halt", "--watch"]).await?.says(0, &["halt: ready"])?;
    fleet.follows(&forecast).await
}

/// Shows a failed canary going back, and the rollout going through once it is retried.
pub(crate) async fn rolls_back_and_retries(fleet: &Fleet<'_>, name: &[&str], retry: &[&str]) -> Result<()> {
    let (lab, canary) = (fleet.lab, fleet.nodes[0].as_str());
    let jobs = lab.run_jobs_on(&fleet.nodes).await?;
    let crash = lab.crash_loop(&fleet.image(NEW), 11);
    fleet.edit(json!({"version": NEW})).await?;
    let generation = fleet.resource().await?["metadata"]["generation"].take();

    let status = fleet.reaches("RolledBack").await?;
    ensure!(
        status["state"] == "notReady" && text(&status["rollout"]["message"]).contains(canary),
        "{status}"
    );
    fleet.settles_on(OLD).await?;
    fleet.progress_is(Reason::RolledBack).await?;
    lab.plugin(&[&["status", "--watch"], name].concat())
        .await?
        .says(HALTED, &["RolledBack", OLD, "gpu-driver retry"])?;
    ensure!(lab.explain(&fleet.nodes[1]).await?["driverProblem"]["reason"] == "RolledBack");
    lab.plan(&fleet.manifest(json!({"version": NEW})), &[])
        .await?
        .says(HALTED, &["unchanged", "RolledBack"])?;
    fleet.has_touched_only(&[canary]).await?;
    ensure!(fleet.jobs().await? == jobs[1..].iter().cloned().collect(), "only the canary's job may go");
    ensure!(fleet.resource().await?["metadata"]["generation"] == generation, "the spec was edited");

    lab.release(crash);
    lab.plugin(retry).await?.says(0, &["rolled out again"])?;
    lab.plugin(&[&["status", "--watch"], name].concat()).await?.says(0, &["ready, Complete"])?;
    fleet.settles_on(NEW).await?;
    lab.plugin(retry).await?.says(0, &["nothing has failed"])
}

async fn a_bad_driver_is_rolled_back_until_a_retry(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "back", 2, json!({})).await?;
    rolls_back_and_retries(&fleet, &["back"], &["retry", "--driver", "back"]).await
}

async fn a_rollback_returns_every_touched_node_outside_the_window_too(lab: &Fixture) -> Result<()> {
    let policy = json!({"onFailure": "Rollback", "maxFailedNodes": 0, "windows": window(-1, 2)?});
    let fleet = Fleet::new(lab, "late", 3, policy).await?;
    lab.hold_unready(Pods::drivers().image(&fleet.image(NEW)).on("late-1"));
    fleet.edit(json!({"version": NEW})).await?;
    fleet.waits("late-1", Reason::Restarting).await?;
    fleet.node_runs("late-0", NEW).await?;

    fleet.edit(json!({"upgradePolicy": {"windows": window(3, 5)?}})).await?;
    fleet.waits("late-2", Reason::OutsideWindow).await?;
    let crash = lab.crash_loop(&fleet.image(NEW), 11);
    fleet.reaches("RolledBack").await?;
    fleet.settles_on(OLD).await?;
    fleet.has_touched_only(&["late-0", "late-1"]).await?;

    // Another spec ends the rollback.
    lab.release(crash);
    fleet.edit(json!({"version": "600.1.1", "upgradePolicy": {"windows": null}})).await?;
    fleet.settles_on("600.1.1").await
}

async fn a_tag_that_does_not_exist_costs_no_node_and_no_job(lab: &Fixture) -> Result<()> {
    let fleet = Fleet::new(lab, "pull", 2, json!({})).await?;
    let jobs = lab.run_jobs_on(&fleet.nodes).await?;
    lab.fail_pulls(&fleet.image("9.9.9"));
    fleet.edit(json!({"version": "9.9.9"})).await?;
    let message = fleet.waits("pull-0", Reason::ImagePullFailed).await?;
    ensure!(message.contains("9.9.9"), "status does not give the pull error: {message}");
    lab.plugin(&["status", "pull", "--watch"]).await?.says(3, &[])?;
    fleet.has_touched_only(&[]).await?;
    ensure!(fleet.jobs().await? == jobs.into_iter().collect());

    let forecast = fleet.upgrade().await?;
    ensure!(forecast.nodes.values().all(|node| node["prePull"] == true), "{}", forecast.plan);
    fleet.settles_on(NEW).await?;
    fleet.has_touched_only(&["pull-0", "pull-1"]).await?;
    lab.eventually("the pre-pull pods are gone", || async {
        ensure!(lab.list("Pod", keys::PRE_PULL).await?.is_empty(), "some are left");
        Ok(())
    })
    .await
}
