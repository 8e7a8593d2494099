//! Watches go silent or are forbidden, and etcd goes back in time.

use anyhow::{Result, ensure};
use gpu_driver_lab::{Lab, OperatorOptions, Proxy};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn no_node_starts_or_fails_on_a_stale_view() -> Result<()> {
    let lab = Lab::start().await?;
    lab.install_chart(no_default_driver()).await?;
    let proxy = lab.proxy().await?;
    let _operator = lab.start_operator(BINARY, OperatorOptions::default().through(&proxy)).await?;
    unseen_cordons_count_against_the_budget(&lab, &proxy).await?;
    a_good_driver_is_not_failed_unseen(&lab, &proxy).await
}

async fn unseen_cordons_count_against_the_budget(lab: &Lab, proxy: &Proxy) -> Result<()> {
    let policy = json!({"upgradePolicy": {"maxParallelUpgrades": 0, "maxUnavailable": 1}});
    let group = Group::new(lab, "budget", 3, policy).await?;
    // Proof that the view is current lasts for a second.
    group.stays_untouched(&group.pod_uids().await?).await?;
    let monitor = lab.monitor().await?;
    proxy.silence_open_watches("nodes");
    lab.set_cordoned(&group.nodes[2], true).await?;
    group.upgrade().await?;
    warning(lab, "Namespace", "the watch of nodes has gone silent").await?;
    group.blocked(0, "TooManyUnavailable", "").await?;
    lab.set_cordoned(&group.nodes[2], false).await?;
    group.runs(NEW).await?;
    verify!(monitor.sync().await?.peak_unavailable == 1)
}

async fn a_good_driver_is_not_failed_unseen(lab: &Lab, proxy: &Proxy) -> Result<()> {
    let policy = json!({"upgradePolicy": {"restartTimeoutSeconds": 8, "onFailure": "Rollback"}});
    let group = Group::new(lab, "good", 1, policy).await?;
    let monitor = lab.monitor().await?;
    let slow_start = lab.hold_unready(gpu_driver_lab::Pods::drivers().on(&group.nodes[0]).image(NEW));
    group.upgrade().await?;
    lab.eventually("the new pod exists", || async {
        verify!(image(&lab.driver_pod(&group.nodes[0]).await?).contains(NEW))
    })
    .await?;
    proxy.silence_open_watches("pods");
    lab.release(slow_start);
    group.runs(NEW).await?;
    let states = &monitor.sync().await?.states[&group.nodes[0]];
    verify!(!states.iter().any(|state| state == "upgrade-failed"), "{states:?}")
}

#[tokio::test]
async fn a_restored_etcd_is_followed_and_a_lost_permission_is_told() -> Result<()> {
    let cluster = Cluster::start().await?;
    let policy = json!({"upgradePolicy": {"maxParallelUpgrades": 0, "maxUnavailable": 1}});
    let group = Group::new(&cluster, "restored", 3, policy).await?;
    cluster.set_cordoned(&group.nodes[2], true).await?;
    let snapshot = cluster.snapshot_etcd()?;
    cluster.set_cordoned(&group.nodes[2], false).await?;
    for round in 0..100 {
        cluster.label_node(&group.nodes[0], json!({"round": round.to_string()})).await?;
    }

    // The operator last saw the third node in service, at a version that the cluster has not reached again.
    cluster.restore_etcd(&snapshot).await?;
    let monitor = cluster.monitor().await?;
    group.upgrade().await?;
    group.blocked(0, "TooManyUnavailable", "").await?;
    cluster.set_cordoned(&group.nodes[2], false).await?;
    group.runs(NEW).await?;
    ensure!(monitor.sync().await?.peak_unavailable == 1);

    let mut role = cluster.get("ClusterRole", "gpu-driver-operator").await?;
    for rule in
        role["rules"].as_array_mut().into_iter().flatten().filter(|rule| rule["resources"] == json!(["pods"]))
    {
        rule["verbs"] = json!(["get", "watch"]);
    }
    cluster.patch("ClusterRole", "gpu-driver-operator", json!({"rules": role["rules"]})).await?;
    group.set(json!({"version": OLD})).await?;
    group.blocked(0, "StaleView", "cannot list pods").await?;
    verify!(image(&cluster.driver_pod(&group.nodes[0]).await?).contains(NEW))
}
