//! Things that happen in the middle of a rollout.

use anyhow::Result;
use futures::future::try_join_all;
use gpu_driver_api::keys;
use gpu_driver_lab::{Admission, GpuJob, Lab, NodeSpec, Pods, Requests};
use serde_json::json;

use crate::support::*;

const STATES: [&str; 7] = [
    "upgrade-required",
    "wait-for-jobs-required",
    "pod-deletion-required",
    "drain-required",
    "pod-restart-required",
    "validation-required",
    "upgrade-failed",
];

/// A driver whose one node is held in `state` until [`let_go`].
async fn held_in<'a>(lab: &'a Lab, state: &str) -> Result<Group<'a>> {
    let policy = match state {
        "upgrade-required" => json!({"maxUnavailable": 0}),
        "wait-for-jobs-required" => json!({"waitForCompletion": {"podSelector": "held"}}),
        "drain-required" => json!({"drain": {"enable": true, "force": true}}),
        "upgrade-failed" => json!({"podDeletion": {"timeoutSeconds": 1}}),
        _ => json!({}),
    };
    let group = Group::new(lab, state, 1, json!({"upgradePolicy": policy})).await?;
    let node = &group.nodes[0];
    let job = GpuJob::on(node).label("held", "true");
    lab.run_job(if state == "drain-required" { job.bare() } else { job }).await?;
    match state {
        "pod-deletion-required" | "drain-required" | "upgrade-failed" => {
            _ = lab.hold_terminating(Pods::all().on(node).label("held", "true"))
        }
        "pod-restart-required" => _ = lab.hold_unready(Pods::drivers().on(node).image(NEW)),
        "validation-required" => _ = lab.hold_unready(Pods::validators().on(node)),
        _ => {}
    }
    group.upgrade().await?;
    group.in_state(0, state).await?;
    Ok(group)
}

async fn one_in_each_state(cluster: &Cluster) -> Result<Vec<Group<'_>>> {
    cluster.add_validator().await?;
    try_join_all(STATES.map(|state| held_in(cluster, state))).await
}

async fn let_go(lab: &Lab) -> Result<()> {
    lab.release_all();
    for job in lab.list("Pod", "held").await? {
        // It may have gone meanwhile.
        _ = lab.finish_job(&format!("default/{}", text(&job["metadata"]["name"]))).await;
    }
    Ok(())
}

#[tokio::test]
async fn turning_automatic_upgrades_off_strands_no_cordon() -> Result<()> {
    let cluster = Cluster::start().await?;
    let groups = one_in_each_state(&cluster).await?;
    try_join_all(groups.iter().map(|group| group.set(json!({"upgradePolicy": {"autoUpgrade": false}}))))
        .await?;
    // Those whose driver is untouched are given back at once, with their jobs still holding them.
    let (replaced, intact): (Vec<_>, Vec<_>) = groups
        .iter()
        .partition(|group| ["pod-restart-required", "validation-required"].contains(&&*group.name));
    for group in intact {
        group.released().await?;
        group.pods_run(OLD).await?;
    }
    let_go(&cluster).await?;
    for group in replaced {
        group.runs(NEW).await?;
        group.released().await?;
    }
    try_join_all(groups.iter().map(|group| {
        group.node_where(0, "has no state", |node| node["metadata"]["labels"][keys::UPGRADE_STATE].is_null())
    }))
    .await
    .map(drop)
}

#[tokio::test]
async fn admitted_nodes_finish_behind_a_closed_gate() -> Result<()> {
    let cluster = Cluster::start().await?;
    let groups = one_in_each_state(&cluster).await?;
    cluster.delete("ClusterPolicy", "cluster-policy").await?;
    groups[0].set(json!({"upgradePolicy": {"maxUnavailable": 1}})).await?;
    try_join_all(groups.iter().map(|group| group.reports("notReady", "NoConfiguration", &[]))).await?;
    let_go(&cluster).await?;
    for group in &groups[1..] {
        group.pods_run(NEW).await?;
        group.released().await?;
    }
    groups[0].pods_run(OLD).await?;
    groups[0].stays_untouched(&groups[0].pod_uids().await?).await
}

#[tokio::test]
async fn deleting_the_resource_strands_no_cordon() -> Result<()> {
    let cluster = Cluster::start().await?;
    let groups = one_in_each_state(&cluster).await?;
    let monitor = cluster.monitor().await?;
    try_join_all(groups.iter().map(|group| cluster.delete("NVIDIADriver", &group.name))).await?;
    groups[0].blocked(0, "TooManyUnavailable", "").await?;
    groups[0].set(json!({"upgradePolicy": {"maxUnavailable": 1}})).await?;
    let_go(&cluster).await?;
    cluster
        .eventually("all are gone", || async { verify!(cluster.list("NVIDIADriver", "").await?.is_empty()) })
        .await?;
    try_join_all(groups.iter().map(Group::released)).await?;
    assert!(cluster.driver_pods().await?.is_empty());
    assert_safe(&monitor).await
}

#[tokio::test]
async fn another_version_in_any_state_is_the_one_that_lands() -> Result<()> {
    let cluster = Cluster::start().await?;
    let groups = one_in_each_state(&cluster).await?;
    let monitor = cluster.monitor().await?;
    try_join_all(
        groups
            .iter()
            .map(|group| group.set(json!({"version": "610.1", "upgradePolicy": {"maxUnavailable": 1}}))),
    )
    .await?;
    try_join_all(groups.iter().map(|group| group.status("has seen it", |_| true))).await?;
    let_go(&cluster).await?;
    try_join_all(groups.iter().map(|group| group.runs("610.1"))).await?;
    try_join_all(groups.iter().map(Group::released)).await?;
    assert_safe(&monitor).await
}

#[tokio::test]
async fn trouble_with_one_node_affects_only_that_node() -> Result<()> {
    let cluster = Cluster::start().await?;
    let monitor = cluster.monitor().await?;
    tokio::try_join!(
        a_node_is_deleted_and_another_joins(&cluster),
        a_node_goes_not_ready(&cluster),
        a_node_is_uncordoned_by_hand(&cluster),
        an_administrator_claims_the_cordon(&cluster),
        a_node_reboots_into_a_new_kernel(&cluster),
        a_node_cannot_be_written(&cluster),
        a_receiver_that_cannot_be_set_up_gets_no_node(&cluster),
    )?;
    // The pods of the deleted node went with it, in no order.
    let history = monitor.sync().await?;
    assert!(history.drivers_replaced_under_jobs().iter().all(|deletion| deletion.node == "deleted-0"));
    verify!(history.nodes_with_two_drivers.is_empty())
}

/// Two nodes, the first of which waits for a job in mid-upgrade.
async fn midway<'a>(
    lab: &'a Lab,
    name: &str,
    spec: serde_json::Value,
) -> Result<(Group<'a>, Group<'a>, String)> {
    let policy =
        json!({"upgradePolicy": {"maxUnavailable": 2, "waitForCompletion": {"podSelector": "long"}}});
    let group = Group::new(lab, name, 2, merged(policy, spec)).await?;
    let job = lab.run_job(GpuJob::on(&group.nodes[0]).label("long", "true")).await?;
    group.upgrade().await?;
    group.in_state(0, "wait-for-jobs-required").await?;
    Ok((group.clone(), Group { nodes: group.nodes[1..].to_vec(), ..group }, job))
}

async fn a_node_is_deleted_and_another_joins(lab: &Lab) -> Result<()> {
    let (_, other, _) = midway(lab, "deleted", json!({})).await?;
    let joined = Group {
        nodes: lab.add_nodes([NodeSpec::new("joined").label("group", "deleted")]).await?,
        ..other.clone()
    };
    joined.pods_run(NEW).await?;
    lab.remove_node("deleted-0").await?;
    other.runs(NEW).await.map(drop)
}

async fn a_node_goes_not_ready(lab: &Lab) -> Result<()> {
    let (group, other, job) = midway(lab, "down", json!({})).await?;
    lab.set_ready("down-0", false).await?;
    other.pods_run(NEW).await?;
    group.blocked(0, "NodeNotReady", "").await?;
    lab.set_ready("down-0", true).await?;
    lab.finish_job(&job).await?;
    group.runs(NEW).await.and(group.released().await)
}

async fn a_node_is_uncordoned_by_hand(lab: &Lab) -> Result<()> {
    let (group, _, job) = midway(lab, "opened", json!({})).await?;
    lab.set_cordoned("opened-0", false).await?;
    group.node_where(0, "is cordoned again", |node| node["spec"]["unschedulable"] == true).await?;
    lab.finish_job(&job).await?;
    group.runs(NEW).await.and(group.released().await)
}

async fn an_administrator_claims_the_cordon(lab: &Lab) -> Result<()> {
    let (group, _, job) = midway(lab, "claimed", json!({})).await?;
    lab.annotate_node("claimed-0", json!({keys::OPERATOR_CORDON: "true"})).await?;
    lab.finish_job(&job).await?;
    group.runs(NEW).await?;
    verify!(upgrade_traces(&group.in_state(0, "upgrade-done").await?) == ["a cordon"])
}

async fn a_node_reboots_into_a_new_kernel(lab: &Lab) -> Result<()> {
    let (group, _, job) = midway(lab, "rebooted", json!({"usePrecompiled": true})).await?;
    let stuck = lab.hold_unready(Pods::drivers().on("rebooted-0").image(NEW));
    lab.finish_job(&job).await?;
    group.blocked(0, "Restarting", "not ready").await?;
    lab.reboot(NodeSpec::new("rebooted-0").kernel("6.11.0-9-generic")).await?;
    lab.release(stuck);
    Group { nodes: vec!["rebooted-0".into()], ..group.clone() }.runs("595.91.07-6.11.0-9-generic").await?;
    group.released().await
}

/// Has admission refuse every write of one object.
async fn refuse(lab: &Lab, resource: &str, name: &str) -> Result<Admission> {
    let writes = Requests::new(&["CREATE", "UPDATE"], &[resource]).when(&format!("request.name == '{name}'"));
    lab.refuse(writes, "under audit").await
}

async fn a_receiver_that_cannot_be_set_up_gets_no_node(lab: &Lab) -> Result<()> {
    let account = "nvidia-gpu-driver-refused-ubuntu24.04";
    let policy = refuse(lab, "serviceaccounts", account).await?;
    let giver = Group::new(lab, "giving", 1, json!({})).await?;
    let (uids, receiver) = (giver.pod_uids().await?, Group { name: "refused".into(), ..giver.clone() });
    lab.create(driver("refused", json!({"version": NEW, "nodeSelector": {"group": "refused"}}))).await?;
    lab.label_node("giving-0", json!({"group": "refused"})).await?;
    receiver.reports("notReady", "ReconcileFailed", &[account, "under audit"]).await?;
    giver.stays_untouched(&uids).await?;
    lab.lift(policy).await?;
    receiver.runs(NEW).await.map(drop)
}

/// An admission policy refuses every change to the first node.
async fn a_node_cannot_be_written(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "locked", 2, json!({})).await?;
    let policy = refuse(lab, "nodes", "locked-0").await?;
    group.upgrade().await?;
    Group { nodes: vec!["locked-1".into()], ..group.clone() }.pods_run(NEW).await?;
    group.blocked(0, "WriteFailed", "under audit").await?;
    lab.lift(policy).await?;
    group.runs(NEW).await.map(drop)
}
