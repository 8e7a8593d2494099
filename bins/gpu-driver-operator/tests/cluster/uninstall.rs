//! Leaving the cluster as it was found.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OPERATOR, OperatorOptions, chart_folder};
use serde_json::{Value, json};

use crate::support::*;

fn marks(node: &Value) -> Value {
    json!({"labels": node["metadata"]["labels"], "annotations": node["metadata"]["annotations"], "spec": node["spec"]})
}

/// Does what the refusal advises.
async fn set_gpu_pods(lab: &Lab, action: &str) -> Result<()> {
    let status: Value = serde_json::from_str(&lab.helm(&["status", OPERATOR, "--output=json"]).await?)?;
    ensure!(status["info"]["status"] == "deployed", "the release is {}", status["info"]);
    let (chart, value) = (chart_folder(), format!("--set=uninstall.gpuPods={action}"));
    let flags = ["--reuse-values", "--disable-openapi-validation", "--no-hooks", &value];
    lab.helm(&[&["upgrade", OPERATOR, &chart.to_string_lossy()], &flags[..]].concat()).await.map(drop)
}

/// The jobs are on the nodes of the chart's driver, and last on a node of a driver that stays.
async fn it_is_refused(cluster: &Cluster, jobs: &[String]) -> Result<()> {
    let state = async || {
        let nodes: Vec<_> = cluster.worker_nodes().await?.iter().map(marks).collect();
        let finalizers = cluster.get("NVIDIADriver", "default").await?["metadata"]["finalizers"].take();
        anyhow::Ok((nodes, finalizers, cluster.get("Deployment", OPERATOR).await?["spec"].take()))
    };
    let before = state().await?;
    let refusal = format!("{:#}", cluster.uninstall_chart().await.err().context("it was not refused")?);
    let named: Vec<_> = jobs.iter().map(|job| refusal.contains(job)).collect();
    ensure!(named == [true, true, true, false] && refusal.contains("uninstall.gpuPods"), "{refusal}");
    let hook = cluster.get("Job", "gpu-driver-operator-cleanup").await?;
    let final_status = &hook["spec"]["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"][0];
    ensure!(hook["status"].to_string().contains(&format!("exit status: {final_status}")), "{hook}");
    assert_eq!(state().await?, before);
    verify!(cluster.operator.exit_status().is_none(), "the operator was stopped")
}

#[tokio::test]
async fn uninstalling_under_jobs_is_refused_unless_it_is_to_go_ahead_or_to_drain() -> Result<()> {
    let lab = Lab::start().await?;
    let specs = [
        NodeSpec::new("a"),
        NodeSpec::new("b").cordoned(),
        NodeSpec::new("c").hand_labelled(),
        NodeSpec::new("mine").label("group", "mine"),
    ];
    let nodes = lab.add_nodes(specs).await?;
    let untaken = crate::takeover::foreign_fleet(
        &lab,
        "untaken",
        vec![NodeSpec::new("untaken").label(keys::GPU_PRESENT, "true")],
    )
    .await?;
    untaken.set(json!({"secretEnv": "missing"})).await?;
    let found: Vec<_> = lab.worker_nodes().await?.iter().map(marks).collect();
    lab.create(driver("mine", json!({"nodeSelector": {"group": "mine"}}))).await?;
    let policy =
        json!({"maxParallelUpgrades": 2, "maxUnavailable": 2, "waitForCompletion": {"podSelector": "long"}});
    let cluster =
        Cluster::on(lab, drivers_only(json!({"driver": {"version": OLD, "upgradePolicy": policy}}))).await?;
    let (charts, mine) = (
        Group::of(&cluster, "NVIDIADriver", "default", &nodes[..3]),
        Group::of(&cluster, "NVIDIADriver", "mine", &nodes[3..]),
    );
    charts.runs(OLD).await?;
    mine.runs(OLD).await?;
    let mut jobs = Vec::new();
    for node in &nodes {
        jobs.push(cluster.run_job(GpuJob::on(node).label("long", "true")).await?);
    }
    it_is_refused(&cluster, &jobs).await?;
    set_gpu_pods(&cluster, "Ignore").await?;
    charts.upgrade().await?;
    charts.in_state(1, "wait-for-jobs-required").await?;
    let uids = mine.pod_uids().await?;

    cluster.uninstall_chart().await?;
    // The last node's driver could not be taken over, and needs its labels.
    assert_eq!(cluster.worker_nodes().await?.iter().map(marks).collect::<Vec<_>>()[..4], found[..4]);
    assert_eq!(cluster.get("Node", "untaken").await?["metadata"]["labels"][keys::OWNER], "untaken");
    cluster
        .eventually("the chart's driver is gone", || async {
            verify!(cluster.driver_pods().await?.len() == 2)
        })
        .await?;
    for job in &jobs {
        assert!(is_running(&cluster, job).await?, "{job}");
    }
    assert!(cluster.get("NVIDIADriver", "mine").await?["metadata"]["finalizers"].is_null());

    // A driver that the chart did not create runs on, and a new installation picks it up as it is.
    cluster.install_chart(no_default_driver()).await?;
    cluster.start_operator(BINARY, OperatorOptions::default()).await?;
    mine.in_state(0, "upgrade-done").await?;
    mine.stays_untouched(&uids).await?;
    mine.upgrade().await?;
    mine.runs(NEW).await?;
    for job in &jobs[..3] {
        cluster.finish_job(job).await?;
    }
    it_drains(&cluster, &charts).await
}

async fn it_drains(lab: &Lab, charts: &Group<'_>) -> Result<()> {
    let policy = json!({"maxParallelUpgrades": 0, "maxUnavailable": "100%"});
    let values =
        json!({"uninstall": {"gpuPods": "Drain"}, "driver": {"version": OLD, "upgradePolicy": policy}});
    lab.upgrade_chart(drivers_only(values)).await?;
    // The new values give the operator a new pod.
    lab.start_operator(BINARY, OperatorOptions::default()).await?;
    charts.runs(OLD).await?;
    let drained = lab.run_job(GpuJob::on("a").named("drained")).await?;
    let spared = lab.run_job(GpuJob::on("mine").named("spared")).await?;
    let monitor = lab.monitor().await?;

    lab.uninstall_chart().await?;
    ensure!(lab.find("Pod", &drained).await?.is_none() && is_running(lab, &spared).await?);
    ensure!(charts.pod_uids().await?.is_empty() && upgrade_traces(&charts.node(0).await?).is_empty());
    assert_safe(&monitor).await
}
