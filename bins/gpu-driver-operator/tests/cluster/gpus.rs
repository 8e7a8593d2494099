//! A node returns to service only when its GPUs work.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NodeSpec, Pods, Requests};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn a_node_returns_only_with_all_its_gpus_tested_and_healthy() -> Result<()> {
    let cluster = Cluster::start().await?;
    let monitor = cluster.monitor().await?;
    tokio::try_join!(
        a_driver_that_loses_a_gpu_is_rolled_back(&cluster),
        tests_run_in_turn_with_all_gpus(&cluster),
        slices_are_counted_and_claimed(&cluster),
        a_condition_fails_a_soaking_canary(&cluster),
    )?;
    assert_safe(&monitor).await
}

async fn a_driver_that_loses_a_gpu_is_rolled_back(lab: &Lab) -> Result<()> {
    const LOSSY: &str = "595.77.07";
    let marks =
        json!({"labels": {"example.com/monitor": "off"}, "annotations": {"example.com/repair": "off"}});
    let policy = json!({"validation": {"timeoutSeconds": 2}, "whileUpgrading": marks, "onFailure": "Halt"});
    let group = Group::new(lab, "count", 1, json!({"upgradePolicy": policy})).await?;
    lab.patch("Node", "count-0", json!({"metadata": {"annotations": {"example.com/repair": "on"}}})).await?;
    let marks = |node: &Value| {
        json!([
            node["metadata"]["labels"]["example.com/monitor"],
            node["metadata"]["annotations"]["example.com/repair"]
        ])
    };

    lab.lose_gpus(LOSSY, 1);
    group.set(json!({"version": LOSSY})).await?;
    let status = group.blocked(0, "GPUsMissing", "7 of the 8 GPUs").await?["status"].take();
    ensure!(
        status["state"] == "notReady" && text(&status["rollout"]["lastReady"]["image"]).contains(OLD),
        "{status}"
    );
    ensure!(marks(&group.node(0).await?) == json!(["off", "off"]));

    group.set(json!({"upgradePolicy": {"onFailure": null, "whileUpgrading": null}})).await?;
    group.reports("notReady", "RolledBack", &["not all of its 8 GPUs"]).await?;
    group.pods_run(OLD).await?;
    group.released().await?;
    verify!(marks(&group.node(0).await?) == json!([null, "on"]))
}

fn test(name: &str) -> Value {
    json!({"name": name, "image": "registry.example/test", "command": ["run"], "resources": {"limits": {"memory": "1Gi"}}})
}

async fn test_pods(lab: &Lab, name: &str) -> Result<Vec<Value>> {
    lab.list("Pod", &format!("{}={name}", keys::TEST)).await
}

async fn running_test(lab: &Lab, name: &str) -> Result<Value> {
    let read = || async {
        let mut pods = test_pods(lab, name).await?;
        ensure!(pods.len() == 1 && pods[0]["status"]["phase"] == "Running", "{pods:?}");
        Ok(pods.remove(0))
    };
    lab.eventually(&format!("test {name} runs"), read).await
}

async fn tests_run_in_turn_with_all_gpus(lab: &Lab) -> Result<()> {
    let validation = json!({"tests": [test("diag"), test("nccl")]});
    let group = Group::new(
        lab,
        "tested",
        1,
        json!({"upgradePolicy": {"validation": validation, "onFailure": "Halt"}}),
    )
    .await?;
    let running = lab.hold_unready(Pods::all().label(keys::TEST, "diag"));
    let log = format!("{}\nbus bandwidth too low", "all_reduce\n".repeat(100));
    let failing = lab.fail_runs(Pods::all().label(keys::TEST, "nccl"), &log);
    let is_test = format!(
        "has(object.metadata.labels) && '{0}' in object.metadata.labels && object.metadata.labels['{0}'] == 'nccl'",
        keys::TEST
    );
    let refusal = lab.refuse(Requests::new(&["CREATE"], &["pods"]).when(&is_test), "no tests here").await?;
    let pods = group.pod_uids().await?;
    group.upgrade().await?;
    group.blocked(0, "PodRefused", "a pod of test nccl is not admitted").await?;
    group.stays_untouched(&pods).await?;
    lab.lift(refusal).await?;

    let pod = running_test(lab, "diag").await?;
    ensure!(pod["spec"]["nodeName"] == "tested-0" && group.node(0).await?["spec"]["unschedulable"] == true);
    ensure!(
        pod["spec"]["containers"][0]["resources"]["limits"]
            == json!({"memory": "1Gi", "nvidia.com/gpu": "8"})
    );
    group.blocked(0, "Testing", "test diag").await?;
    ensure!(test_pods(lab, "nccl").await?.is_empty());
    lab.release(running);
    group.blocked(0, "TestFailed", "all_reduce bus bandwidth too low").await?;
    // Status may tell of it first, and a retry counts only for a failure that the node has on record.
    group.in_state(0, "upgrade-failed").await?;

    lab.release(failing);
    lab.patch(group.kind, &group.name, json!({"metadata": {"annotations": {keys::RETRY: "again"}}})).await?;
    group.runs(NEW).await?;
    group.released().await?;
    verify!(test_pods(lab, "diag").await?.is_empty() && test_pods(lab, "nccl").await?.is_empty())
}

async fn slices_are_counted_and_claimed(lab: &Lab) -> Result<()> {
    if !lab.has_dra() {
        return Ok(());
    }
    lab.add_node(NodeSpec::new("dra-0").gpus(0).label(keys::nfd::GPU[0], "true").label("group", "dra"))
        .await?;
    lab.publish_gpus("dra-0", 4).await?;
    let policy = json!({"validation": {"tests": [test("claims")]}});
    lab.create(driver("dra", json!({"nodeSelector": {"group": "dra"}, "upgradePolicy": policy}))).await?;
    let group = Group::of(lab, "NVIDIADriver", "dra", &["dra-0".into()]);
    group.runs(OLD).await?;

    let starting = lab.hold_unready(Pods::drivers().on("dra-0").image(NEW));
    let running = lab.hold_unready(Pods::all().label(keys::TEST, "claims"));
    group.upgrade().await?;
    group.in_state(0, "pod-restart-required").await?;
    lab.publish_gpus("dra-0", 3).await?;
    lab.release(starting);
    group.blocked(0, "Validating", "3 of the 4 GPUs").await?;
    lab.publish_gpus("dra-0", 4).await?;

    let pod = running_test(lab, "claims").await?;
    let claim = lab
        .get("ResourceClaim", text(&pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"]))
        .await?;
    ensure!(items(&claim["status"]["allocation"]["devices"]["results"]).len() == 4, "{claim}");
    lab.release(running);
    group.runs(NEW).await?;
    group.released().await
}

async fn a_condition_fails_a_soaking_canary(lab: &Lab) -> Result<()> {
    let policy = json!({"canary": {"soakSeconds": 3600}, "validation": {"unhealthyConditions": ["GpuXidError"]}, "onFailure": "Halt"});
    let group = Group::new(lab, "soak", 2, json!({"upgradePolicy": policy})).await?;
    let set_condition = async |status: &str| {
        let condition =
            json!({"type": "GpuXidError", "status": status, "lastTransitionTime": jiff::Timestamp::now()});
        let patch = json!({"status": {"conditions": [condition]}}).to_string();
        lab.kubectl(&["patch", "node", "soak-0", "--subresource=status", "--patch", &patch]).await
    };
    let in_phase =
        async |phase: &str| group.status(phase, |it| it["status"]["rollout"]["phase"] == phase).await;
    group.upgrade().await?;
    in_phase("Soaking").await?;

    set_condition("True").await?;
    group.blocked(0, "NodeUnhealthy", "GpuXidError").await?;
    in_phase("Halted").await?;
    ensure!(group.in_state(0, "upgrade-failed").await?["spec"]["unschedulable"] == true);
    set_condition("False").await?;
    in_phase("Soaking").await?;
    verify!(upgrade_traces(&group.node(0).await?).is_empty())
}
