//! Which nodes have which driver, and what is left on those that lose it.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_api::keys::{self, nfd};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, Pods};
use serde_json::{Value, json};

use crate::support::*;

fn is_bare(node: &Value) -> bool {
    let labels = [keys::UPGRADE_STATE, keys::OWNER, keys::POOL].map(|key| &node["metadata"]["labels"][key]);
    labels.iter().all(|label| label.is_null())
        && node["metadata"]["annotations"][keys::UPGRADE_ENABLED].is_null()
        && upgrade_traces(node).is_empty()
}

#[tokio::test]
async fn selectors_tolerations_and_taints() -> Result<()> {
    let cluster = Cluster::start().await?;
    let monitor = cluster.monitor().await?;
    tokio::try_join!(
        narrowing_cleans_up_the_dropped_nodes(&cluster),
        placement_edits_restart_nothing(&cluster, "auto", true),
        placement_edits_restart_nothing(&cluster, "manual", false),
        a_fully_tainted_daemon_set_stays(&cluster),
        a_hand_edit_of_a_daemon_set_is_undone(&cluster),
    )?;
    assert_safe(&monitor).await
}

async fn narrowing_cleans_up_the_dropped_nodes(lab: &Lab) -> Result<()> {
    let group = Group::new(
        lab,
        "narrow",
        3,
        json!({"upgradePolicy": {"maxParallelUpgrades": 2, "maxUnavailable": 2}}),
    )
    .await?;
    lab.label_node("narrow-0", json!({"keep": "yes"})).await?;
    lab.label_node("narrow-1", json!({keys::UPGRADE_SKIP: "true"})).await?;
    lab.label_node("narrow-2", json!({keys::UPGRADE_SKIP: "true"})).await?;
    lab.run_jobs_on(&group.nodes).await?;
    let stuck = lab.hold_unready(Pods::drivers().on("narrow-0").image(NEW));
    group.upgrade().await?;
    group.blocked(0, "Restarting", "not ready").await?;

    group.set(json!({"nodeSelector": {"keep": "yes"}})).await?;
    for node in 1..3 {
        lab.label_node(&group.nodes[node], json!({keys::UPGRADE_SKIP: null})).await?;
        group.node_where(node, "has lost every trace of its driver", is_bare).await?;
    }
    ensure!(group.pod_uids().await?.keys().eq(["narrow-0"]));
    let upgrading = group.in_state(0, "pod-restart-required").await?;
    ensure!(upgrading["spec"]["unschedulable"] == true);
    lab.release(stuck);
    group.ready().await?;
    group.released().await
}

async fn placement_edits_restart_nothing(lab: &Lab, name: &str, automatic: bool) -> Result<()> {
    let group = Group::new(lab, name, 2, json!({"upgradePolicy": {"autoUpgrade": automatic}})).await?;
    let (uids, since) = (
        group.pod_uids().await?,
        group.ready().await?["status"]["conditions"][0]["lastTransitionTime"].clone(),
    );
    for node in &group.nodes {
        lab.label_node(node, json!({"alias": name})).await?;
    }
    // A second must pass for a flash of `notReady` to show in the transition time.
    group.stays_untouched(&uids).await?;
    group.set(json!({"nodeSelector": {"group": null, "alias": name}})).await?;
    group.ready().await?;
    group
        .set(json!({"tolerations": [{"key": "dedicated", "operator": "Exists"}], "labels": {"team": "ml"}}))
        .await?;
    group.ready().await?;
    ensure!(
        group.daemon_sets().await?[0]["spec"]["template"]["spec"]["tolerations"][1]["key"] == "dedicated"
    );
    group.stays_untouched(&uids).await?;
    ensure!(
        group.ready().await?["status"]["conditions"][0]["lastTransitionTime"] == since,
        "it was not ready in between"
    );
    if !automatic {
        group.upgrade().await?;
        group.reports("notReady", "DriverNotReady", &["AutoUpgradeOff"]).await?;
        group.stays_untouched(&uids).await?;
        ensure!(group.node(0).await?["metadata"]["labels"][keys::UPGRADE_STATE].is_null());
    }
    Ok(())
}

async fn a_fully_tainted_daemon_set_stays(lab: &Lab) -> Result<()> {
    let nodes = lab
        .add_nodes(
            NodeSpec::new("tainted")
                .label("group", "tainted")
                .taint("example.com/repair", "NoSchedule")
                .times(2),
        )
        .await?;
    lab.create(driver("tainted", json!({"nodeSelector": {"group": "tainted"}}))).await?;
    let group = Group::of(lab, "NVIDIADriver", "tainted", &nodes);
    group.reports("notReady", "DriverNotReady", &["example.com/repair:NoSchedule"]).await?;
    let uids = async || {
        anyhow::Ok(
            group.daemon_sets().await?.iter().map(|set| set["metadata"]["uid"].clone()).collect::<Vec<_>>(),
        )
    };
    let before = uids().await?;
    lab.consistently(QUIET, "the DaemonSet stays", || async {
        verify!(before.len() == 1 && uids().await? == before)
    })
    .await?;
    for node in &nodes {
        lab.patch("Node", node, json!({"spec": {"taints": null}})).await?;
    }
    group.runs(OLD).await?;
    ensure!(uids().await? == before);

    // With no node left it is stale, and its companions go with it.
    for node in &nodes {
        lab.remove_node(node).await?;
    }
    let gone = || async {
        verify!(
            uids().await?.is_empty()
                && lab.find("ClusterRole", "nvidia-gpu-driver-tainted-ubuntu24.04").await?.is_none()
        )
    };
    lab.eventually("the DaemonSet and its companions are gone", gone).await
}

async fn a_hand_edit_of_a_daemon_set_is_undone(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "edited", 1, json!({})).await?;
    let (uids, account) = (group.pod_uids().await?, "nvidia-gpu-driver-edited-ubuntu24.04");
    lab.patch(
        "DaemonSet",
        text(&group.daemon_sets().await?[0]["metadata"]["name"]),
        json!({"spec": {"template": {"spec": {"hostIPC": true}}}}),
    )
    .await?;
    lab.patch("ClusterRole", account, json!({"rules": []})).await?;
    lab.delete("RoleBinding", account).await?;
    let undone = || async {
        ensure!(group.daemon_sets().await?[0]["spec"]["template"]["spec"]["hostIPC"].is_null());
        ensure!(!items(&lab.get("ClusterRole", account).await?["rules"]).is_empty());
        lab.get("RoleBinding", account).await
    };
    lab.eventually("the edits are undone", undone).await?;
    group.stays_untouched(&uids).await
}

#[tokio::test]
async fn nodes_move_between_drivers_drained_and_within_the_budget() -> Result<()> {
    let cluster = Cluster::start().await?;
    let wide_open = json!({"upgradePolicy": {"maxParallelUpgrades": 0, "maxUnavailable": "100%"}});
    let giver = Group::new(&cluster, "giver", 3, wide_open.clone()).await?;
    let receiver = Group::new(
        &cluster,
        "receiver",
        1,
        json!({"version": OLD, "image": "receiver", "upgradePolicy": {"maxUnavailable": "100%"}}),
    )
    .await?;
    cluster.create(driver("fallback", json!({"default": true, "image": "fallback"}))).await?;
    cluster.run_jobs_on(&giver.nodes).await?;
    let monitor = cluster.monitor().await?;

    // The receiver's budget, one at a time, applies; the giver's would allow all three.
    for node in &giver.nodes {
        cluster.label_node(node, json!({"group": "receiver"})).await?;
    }
    let all = Group { nodes: [giver.nodes.clone(), receiver.nodes.clone()].concat(), ..receiver.clone() };
    all.runs("/receiver:").await?;
    cluster
        .eventually("the giver's DaemonSet is gone", || async {
            verify!(giver.daemon_sets().await?.is_empty())
        })
        .await?;

    receiver.set(wide_open).await?;
    cluster.run_jobs_on(&all.nodes).await?;
    cluster.delete("NVIDIADriver", "receiver").await?;
    Group { name: "fallback".into(), ..all.clone() }.runs("/fallback:").await?;
    cluster
        .eventually("the receiver is gone", || async {
            verify!(cluster.find("NVIDIADriver", "receiver").await?.is_none())
        })
        .await?;
    let history = monitor.sync().await?;
    assert_eq!((history.peak_unavailable, history.driver_deletions.len()), (1, 7));
    assert!(
        history.driver_deletions.iter().all(|deletion| deletion.cordoned && deletion.gpu_pods.is_empty())
    );

    // With automatic upgrades off, a node leaves when its jobs have ended or its driver pod is deleted.
    let fallback = Group { name: "fallback".into(), ..all };
    fallback.set(json!({"upgradePolicy": {"autoUpgrade": false}})).await?;
    let jobs = cluster.run_jobs_on(&fallback.nodes[..2]).await?;
    cluster.delete("NVIDIADriver", "fallback").await?;
    fallback.node_where(3, "is idle, and so has left", is_bare).await?;
    fallback.blocked(0, "WaitingForIdle", &jobs[0]).await?;
    cluster.finish_job(&jobs[0]).await?;
    fallback.node_where(0, "has left", is_bare).await?;
    assert_safe(&monitor).await?;
    cluster.delete("Pod", text(&cluster.driver_pod(&fallback.nodes[1]).await?["metadata"]["name"])).await?;
    cluster
        .eventually("the driver is gone", || async {
            verify!(cluster.find("NVIDIADriver", "fallback").await?.is_none())
        })
        .await?;
    assert!(is_running(&cluster, &jobs[1]).await?);
    Ok(())
}

#[tokio::test]
async fn discovery_reboots_overlaps_and_leftovers() -> Result<()> {
    let cluster = Cluster::start().await?;
    tokio::try_join!(
        discovery_labels_vanish_and_return(&cluster),
        a_node_labelled_by_hand_works(&cluster),
        a_reboot_into_another_kernel_moves_at_once(&cluster),
        only_a_reboot_into_another_os_moves_at_once(&cluster),
        an_overlap_affects_one_node(&cluster),
        what_a_dead_manager_left_is_repaired(&cluster),
        switching_operands_off_drains_first(&cluster),
        switching_the_driver_off_drains_first(&cluster),
    )?;
    Ok(())
}

async fn discovery_labels_vanish_and_return(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "vanish", 1, json!({"nodeSelector": {nfd::OS_ID: "ubuntu"}})).await?;
    let (uids, labels) = (group.pod_uids().await?, group.node(0).await?["metadata"]["labels"].clone());
    let discovered =
        || labels.as_object().into_iter().flatten().filter(|(key, _)| key.starts_with(nfd::PREFIX));
    lab.label_node("vanish-0", discovered().map(|(key, _)| (key.clone(), Value::Null)).collect()).await?;
    group.stays_untouched(&uids).await?;
    group.upgrade().await?;
    let uids = group.runs(NEW).await.and(group.pod_uids().await)?;
    lab.label_node("vanish-0", discovered().map(|(key, value)| (key.clone(), value.clone())).collect())
        .await?;
    group.stays_untouched(&uids).await
}

async fn a_node_labelled_by_hand_works(lab: &Lab) -> Result<()> {
    let nodes = lab
        .add_nodes([NodeSpec::new("by-hand").os("ubuntu", "22.04").hand_labelled().label("group", "by-hand")])
        .await?;
    lab.add_node(NodeSpec::new("exotic").os("flatcar", "4081.2.0").hand_labelled().label("group", "by-hand"))
        .await?;
    lab.create(driver("by-hand", json!({"nodeSelector": {"group": "by-hand"}}))).await?;
    let group = Group::of(lab, "NVIDIADriver", "by-hand", &nodes);
    group.pods_run("580.65.06-ubuntu22.04").await?;
    group.reports("notReady", "DriverNotReady", &["exotic", "UnknownOS"]).await?;

    group.set(json!({"osTag": "custom1"})).await?;
    let resource =
        Group { nodes: vec!["by-hand".into(), "exotic".into()], ..group }.runs("580.65.06-custom1").await?;
    verify!(
        items(&resource["status"]["pools"])
            .iter()
            .map(|pool| &pool["image"])
            .eq(["registry.example/nvidia/driver:580.65.06-custom1"; 2].iter())
    )
}

async fn a_reboot_into_another_kernel_moves_at_once(lab: &Lab) -> Result<()> {
    // No slot will ever be free, so only a move that needs none can happen.
    let group =
        Group::new(lab, "kernel", 2, json!({"usePrecompiled": true, "upgradePolicy": {"maxUnavailable": 0}}))
            .await?;
    let other = Group { nodes: vec!["kernel-1".into()], ..group.clone() };
    let uids = other.pod_uids().await?;
    // A label alone is no reboot.
    let kernel = group.node(1).await?["metadata"]["labels"][nfd::KERNEL].clone();
    lab.label_node("kernel-1", json!({nfd::KERNEL: "6.11.0-9-generic"})).await?;
    group.blocked(1, "TooManyUnavailable", "").await?;
    lab.label_node("kernel-1", json!({nfd::KERNEL: kernel})).await?;
    lab.reboot(NodeSpec::new("kernel-0").kernel("6.11.0-9-generic")).await?;
    Group { nodes: vec!["kernel-0".into()], ..group.clone() }
        .runs("580.65.06-6.11.0-9-generic-ubuntu24.04")
        .await?;
    verify!(other.pod_uids().await? == uids && group.daemon_sets().await?.len() == 2)
}

async fn only_a_reboot_into_another_os_moves_at_once(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "os", 1, json!({"upgradePolicy": {"maxUnavailable": 0}})).await?;
    lab.reboot(NodeSpec::new("os-0")).await?;
    let noted = |node: &Value| {
        node["metadata"]["annotations"][keys::POOL_BOOT_ID] == node["status"]["nodeInfo"]["bootID"]
    };
    group.node_where(0, "has its reboot noted", noted).await?;
    lab.label_node("os-0", json!({nfd::OS_VERSION: "26.04"})).await?;
    group.blocked(0, "TooManyUnavailable", "").await?;
    lab.reboot(NodeSpec::new("os-0").os("ubuntu", "26.04")).await?;
    group.runs("-ubuntu26.04").await.map(drop)
}

async fn an_overlap_affects_one_node(lab: &Lab) -> Result<()> {
    let first = Group::new(lab, "first", 2, json!({})).await?;
    let second = Group::new(
        lab,
        "second",
        1,
        json!({"nodeSelector": {"group": null}, "nodeAffinity": affinity("second")}),
    )
    .await?;
    lab.label_node("first-0", json!({"claimed": "second"})).await?;
    for group in [&first, &second] {
        group.reports("notReady", "ConflictingNodeSelector", &["first-0", "[first second]"]).await?;
        group.upgrade().await?;
        group.pods_run(NEW).await?;
    }
    ensure!(first.node(0).await?["metadata"]["labels"][keys::OWNER] == "first");
    lab.label_node("first-0", json!({"claimed": null})).await?;
    first.ready().await.and(second.ready().await).map(drop)
}

fn affinity(name: &str) -> Value {
    let terms = ["group", "claimed"]
        .map(|key| json!({"matchExpressions": [{"key": key, "operator": "In", "values": [name]}]}));
    json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}})
}

async fn what_a_dead_manager_left_is_repaired(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "left", 1, json!({})).await?;
    lab.add_node(NodeSpec::new("no-driver")).await?;
    let group = Group { nodes: vec!["left-0".into(), "no-driver".into()], ..group };
    let metadata = json!({"labels": {keys::deploy::DEVICE_PLUGIN: keys::deploy::PAUSED}, "annotations": {keys::MANAGER_CORDON: "false"}});
    for node in &group.nodes {
        lab.patch("Node", node, json!({"metadata": metadata, "spec": {"unschedulable": true}})).await?;
    }
    let repaired = || async {
        for node in lab
            .worker_nodes()
            .await?
            .iter()
            .filter(|node| group.nodes.iter().any(|name| node["metadata"]["name"] == **name))
        {
            ensure!(
                node["metadata"]["labels"][keys::deploy::DEVICE_PLUGIN] == "true"
                    && upgrade_traces(node).is_empty()
            );
        }
        Ok(())
    };
    lab.eventually_within(Duration::from_secs(60), "both nodes are repaired", repaired).await
}

async fn switching_operands_off_drains_first(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "off", 1, json!({})).await?;
    let job = lab.run_job(GpuJob::on("off-0").bare()).await?;
    lab.label_node("off-0", json!({keys::deploy::OPERANDS: "false"})).await?;
    group.blocked(0, "UnmanagedPod", &job).await?;
    group.pods_run(OLD).await?;
    lab.finish_job(&job).await?;
    let node = group
        .node_where(0, "has no deploy label", |node| {
            node["metadata"]["labels"][keys::deploy::DRIVER].is_null()
        })
        .await?;
    ensure!(node["metadata"]["labels"][keys::OWNER] == "off" && group.pod_uids().await?.is_empty());
    group.released().await?;
    lab.label_node("off-0", json!({keys::deploy::OPERANDS: null})).await?;
    group.runs(OLD).await.map(drop)
}

async fn switching_the_driver_off_drains_first(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "driver-off", 1, json!({})).await?;
    let job = lab.run_job(GpuJob::on("driver-off-0").bare()).await?;
    lab.label_node("driver-off-0", json!({keys::deploy::DRIVER: "false"})).await?;
    group.blocked(0, "UnmanagedPod", &job).await?;
    group.pods_run(OLD).await?;
    lab.finish_job(&job).await?;
    group.node_where(0, "has left its pool", |node| node["metadata"]["labels"][keys::POOL].is_null()).await?;
    ensure!(group.pod_uids().await?.is_empty());
    group.released().await?;
    lab.label_node("driver-off-0", json!({keys::deploy::DRIVER: null})).await?;
    group.runs(OLD).await.map(drop)
}
