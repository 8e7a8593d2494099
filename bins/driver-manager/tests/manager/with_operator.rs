//! The manager and the real operator on one cluster.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_host::{Change, Host, HostDriver};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OPERATOR, OperatorOptions, Pods, is_ready, workspace_binary};
use serde_json::{Value, json};

const NODES: [&str; 2] = ["gpu-0", "gpu-1"];

#[tokio::test]
async fn manager_and_operator_cooperate() -> Result<()> {
    let lab = Lab::start().await?;
    lab.add_nodes(NODES.map(NodeSpec::new)).await?;
    lab.install_chart(
        json!({"deployComponents": false, "operator": {"upgradeCRD": false}, "driver": {"version": "1.0"}}),
    )
    .await?;
    let _operator = lab.start_operator(workspace_binary(OPERATOR)?, OperatorOptions::default()).await?;
    settles(&lab, NODES[0], "1.0").await?;
    settles(&lab, NODES[1], "1.0").await?;

    busy_driver_waits_its_turn_and_heals(&lab).await.context("a busy driver")?;
    operator_takes_the_managers_cordon_over(&lab).await.context("the manager's cordon")?;
    host_driver_is_looked_for_again_after_a_reboot(&lab).await.context("a host driver")
}

async fn busy_driver_waits_its_turn_and_heals(lab: &Lab) -> Result<()> {
    let [first, busy] = NODES;
    let job = lab.run_job(GpuJob::on(busy)).await?;
    let monitor = lab.monitor().await?;

    // Once the new driver is proven, a deleted pod gives way to that one's.
    lab.label_node(busy, json!({keys::UPGRADE_SKIP: "true"})).await?;
    change_driver(lab, json!({"version": "2.0"})).await?;
    settles(lab, first, "2.0").await?;
    lab.eventually("the trial has ended", || async {
        let daemon_set = lab.list("DaemonSet", "app.kubernetes.io/component=nvidia-driver").await?.remove(0);
        ensure!(daemon_set["status"]["observedGeneration"] == daemon_set["metadata"]["generation"]);
        ensure!(daemon_set["spec"]["template"]["metadata"]["annotations"][keys::TRIAL].is_null());
        Ok(())
    })
    .await?;

    // The first node takes the only slot and keeps it.
    lab.run_job(GpuJob::on(first)).await?;
    let slow_job = lab.hold_terminating(Pods::all().on(first).named("job"));
    lab.patch("Node", first, json!({"metadata": {"annotations": {keys::UPGRADE_REQUESTED: "true"}}})).await?;
    until(lab, first, "is cordoned", |node| node["spec"]["unschedulable"] == true).await?;
    lab.label_node(busy, json!({keys::UPGRADE_SKIP: null})).await?;

    delete_driver_pod(lab, busy).await?;
    until(lab, busy, "asks for a slot", |node| annotation(node, keys::SAFE_LOAD).is_some()).await?;
    let is_spared = || async {
        ensure!(is_ready(&lab.get("Pod", &job).await?));
        // The old pod's preStop hook removes the markers.
        ensure!(lab.host(busy).changes().iter().all(|change| *change == Change::MarkersRemoved));
        Ok(())
    };
    lab.consistently(Duration::from_secs(1), "the job and its driver are spared", is_spared).await?;

    lab.release(slow_job);
    settles(lab, first, "2.0").await?;
    settles(lab, busy, "2.0").await?;
    ensure!(lab.find("Pod", &job).await?.is_none());
    ensure!(monitor.sync().await?.peak_cordoned == 1, "the budget was exceeded");
    Ok(())
}

async fn operator_takes_the_managers_cordon_over(lab: &Lab) -> Result<()> {
    let node = NODES[0];
    lab.label_node(NODES[1], json!({keys::UPGRADE_SKIP: "true"})).await?;
    lab.run_job(GpuJob::on(node)).await?;
    let slow_job = lab.hold_terminating(Pods::all().named("job"));
    change_driver(lab, json!({"version": "3.0", "upgradePolicy": {"autoUpgrade": false}})).await?;
    until(lab, node, "is left to the manager", |node| annotation(node, keys::UPGRADE_ENABLED).is_none())
        .await?;
    let has_new_version = || async {
        ensure!(json!(lab.list("DaemonSet", "").await?).to_string().contains("driver:3.0"));
        Ok(())
    };
    lab.eventually("the DaemonSet has the new version", has_new_version).await?;
    delete_driver_pod(lab, node).await?;
    until(lab, node, "has the manager's cordon", |node| {
        annotation(node, keys::MANAGER_CORDON) == Some("false")
    })
    .await?;

    change_driver(lab, json!({"upgradePolicy": {"autoUpgrade": true}})).await?;
    until(lab, node, "is the operator's", |node| annotation(node, keys::UPGRADE_ENABLED).is_some()).await?;
    lab.annotate_node(node, json!({keys::UPGRADE_REQUESTED: "true"})).await?;
    until(lab, node, "has only the operator's cordon", |node| {
        annotation(node, keys::OPERATOR_CORDON) == Some("false")
            && annotation(node, keys::MANAGER_CORDON).is_none()
    })
    .await?;

    // The manager finishes, and must not reopen the node under the operator.
    let slow_driver = lab.hold_unready(Pods::drivers().on(node));
    lab.release(slow_job);
    let has_started = || async {
        ensure!(lab.driver_pod(node).await?["status"]["phase"] == "Running");
        Ok(())
    };
    lab.eventually("the manager has finished", has_started).await?;
    ensure!(lab.get("Node", node).await?["spec"]["unschedulable"] == true, "the manager lifted the cordon");
    lab.release(slow_driver);
    settles(lab, node, "3.0").await
}

async fn host_driver_is_looked_for_again_after_a_reboot(lab: &Lab) -> Result<()> {
    let node = NODES[0];
    lab.host(node).set_host_driver(HostDriver::Working("580.1".into()));
    delete_driver_pod(lab, node).await?;
    until(lab, node, "is marked", |node| node["metadata"]["labels"][deploy::DRIVER] == deploy::PRE_INSTALLED)
        .await?;
    let has_no_pod = || async {
        ensure!(lab.driver_pods().await?.iter().all(|pod| pod["spec"]["nodeName"] != node));
        Ok(())
    };
    lab.eventually("the driver pod has made way", has_no_pod).await?;

    lab.host(node).set_host_driver(HostDriver::Absent);
    lab.reboot(NodeSpec::new(node)).await?;
    settles(lab, node, "3.0").await
}

fn annotation<'a>(node: &'a Value, key: &str) -> Option<&'a str> {
    node["metadata"]["annotations"][key].as_str()
}

async fn until(lab: &Lab, node: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Result<()> {
    let check = || async {
        let node = lab.get("Node", node).await?;
        ensure!(
            holds(&node),
            "{} {} {}",
            node["metadata"]["labels"],
            node["metadata"]["annotations"],
            node["spec"]
        );
        Ok(())
    };
    lab.eventually(&format!("{node} {what}"), check).await
}

/// Waits until this version is loaded and the node is open again, with no record left.
async fn settles(lab: &Lab, node: &str, version: &str) -> Result<()> {
    let is_loaded = || async {
        let pod = lab.driver_pod(node).await?;
        let (container, digest) = (pod["spec"]["containers"][0].to_string(), lab.host(node).loaded_digest()?);
        ensure!(is_ready(&pod) && container.contains(&format!("driver:{version}")), "{}", pod["status"]);
        ensure!(digest.is_some_and(|digest| container.contains(&digest)), "another driver is loaded");
        Ok(())
    };
    lab.eventually(&format!("{node} runs {version}"), is_loaded).await?;
    until(lab, node, "is open again", |node| {
        let leftovers = [keys::MANAGER_CORDON, keys::OPERATOR_CORDON, keys::SAFE_LOAD];
        node["metadata"]["labels"][keys::UPGRADE_STATE] == "upgrade-done"
            && node["spec"]["unschedulable"] != true
            && leftovers.iter().all(|key| annotation(node, key).is_none())
    })
    .await
}

async fn change_driver(lab: &Lab, spec: Value) -> Result<()> {
    let driver = lab.list("NVIDIADriver", "").await?.pop().context("there is no NVIDIADriver")?;
    let name = driver["metadata"]["name"].as_str().unwrap_or_default();
    lab.patch("NVIDIADriver", name, json!({"spec": spec})).await.map(drop)
}

async fn delete_driver_pod(lab: &Lab, node: &str) -> Result<()> {
    lab.delete("Pod", lab.driver_pod(node).await?["metadata"]["name"].as_str().unwrap_or_default()).await
}
