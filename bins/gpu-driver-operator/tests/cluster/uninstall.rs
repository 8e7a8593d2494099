//! Leaving the cluster as it was found.

use anyhow::Result;
use gpu_driver_api::keys;
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OperatorOptions};
use serde_json::{Value, json};

use crate::support::*;

fn marks(node: &Value) -> Value {
    json!({"labels": node["metadata"]["labels"], "annotations": node["metadata"]["annotations"], "spec": node["spec"]})
}

#[tokio::test]
async fn uninstalling_in_mid_rollout_evicts_nothing_and_leaves_nothing() -> Result<()> {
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
    mine.runs(NEW).await.map(drop)
}
