//! Upgrades that cannot go on say why, and go on by themselves once the cause is gone.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{GpuJob, Lab, Pods, condition};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_blocked_eviction_names_the_pod_evicts_nothing_and_retries() -> Result<()> {
    let cluster = Cluster::start().await?;
    let monitor = cluster.monitor().await?;
    tokio::try_join!(
        blocked_by(&cluster, "bare", GpuJob::bare, "UnmanagedPod"),
        blocked_by(&cluster, "scratch", GpuJob::empty_dir, "EmptyDirPod"),
        a_disruption_budget(&cluster),
        a_daemon_set_pod(&cluster),
        a_pod_that_does_not_end(&cluster),
        a_drain_takes_over(&cluster),
    )?;
    assert_safe(&monitor).await
}

/// Starts an upgrade on a node with one harmless job, and returns once `blocker` has stopped it. Only a disruption
/// budget is put to the test, and so fails the node.
async fn fail(group: &Group<'_>, blocker: &str, reason: &str) -> Result<()> {
    let bystander =
        group.lab.run_job(GpuJob::on(&group.nodes[0]).named(&format!("{}-bystander", group.name))).await?;
    group.upgrade().await?;
    group
        .in_state(0, if reason == "DisruptionBudget" { "upgrade-failed" } else { "upgrade-required" })
        .await?;
    group.blocked(0, reason, blocker).await?;
    verify!(is_running(group.lab, &bystander).await?, "a pod was evicted from a node that cannot be emptied")
}

async fn heals(group: &Group<'_>) -> Result<()> {
    group.runs(NEW).await?;
    group.released().await
}

async fn blocked_by(lab: &Lab, name: &str, quirk: fn(GpuJob) -> GpuJob, reason: &str) -> Result<()> {
    let group = Group::new(lab, name, 1, json!({})).await?;
    let blocker = lab.run_job(quirk(GpuJob::on(&group.nodes[0]))).await?;
    fail(&group, &blocker, reason).await?;
    lab.delete("Pod", &blocker).await?;
    heals(&group).await
}

async fn a_disruption_budget(lab: &Lab) -> Result<()> {
    let group =
        Group::new(lab, "budget", 1, json!({"upgradePolicy": {"podDeletion": {"timeoutSeconds": 1}}}))
            .await?;
    let blocker = lab.run_job(GpuJob::on("budget-0").label("app", "serving")).await?;
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "serving"}}});
    lab.create(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "serving", "namespace": "default"}, "spec": spec})).await?;
    fail(&group, &format!("{blocker} is protected by PodDisruptionBudget serving"), "DisruptionBudget")
        .await?;
    lab.patch("PodDisruptionBudget", "default/serving", json!({"spec": {"minAvailable": 0}})).await?;
    heals(&group).await
}

async fn a_daemon_set_pod(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "daemon", 1, json!({})).await?;
    lab.add_operand("burn-in", "example.com/burn-in").await?;
    let container = json!({"name": "burn", "image": "registry.example/burn", "resources": {"limits": {"nvidia.com/gpu": 1}}});
    lab.patch("DaemonSet", "burn-in", json!({"spec": {"template": {"spec": {"containers": [container]}}}}))
        .await?;
    lab.label_node("daemon-0", json!({"example.com/burn-in": "true"})).await?;
    let holds_gpu = |pod: &serde_json::Value| gpu_driver_lab::is_ready(pod) && image(pod).ends_with("burn");
    lab.eventually("it runs", || async {
        verify!(lab.list("Pod", "app=burn-in").await?.iter().any(holds_gpu))
    })
    .await?;
    fail(&group, "gpu-operator/burn-in-", "DaemonSetPod").await?;
    lab.label_node("daemon-0", json!({"example.com/burn-in": null})).await?;
    heals(&group).await
}

async fn a_pod_that_does_not_end(lab: &Lab) -> Result<()> {
    let group =
        Group::new(lab, "slow", 1, json!({"upgradePolicy": {"podDeletion": {"timeoutSeconds": 1}}})).await?;
    let (job, stuck) =
        (lab.run_job(GpuJob::on("slow-0")).await?, lab.hold_terminating(Pods::all().named("job-slow")));
    group.upgrade().await?;
    group.blocked(0, "EvictionTimedOut", &job).await?;
    group.pods_run(OLD).await?;
    lab.release(stuck);
    heals(&group).await
}

async fn a_drain_takes_over(lab: &Lab) -> Result<()> {
    let group =
        Group::new(lab, "drain", 1, json!({"upgradePolicy": {"drain": {"enable": true, "force": true}}}))
            .await?;
    let job = |name: &str| GpuJob::on("drain-0").named(name);
    let mut pods = Vec::new();
    for job in [
        job("bare").bare(),
        job("plain").without_gpu(),
        job("exempt").without_gpu().label(keys::DRAIN_SKIP, "true"),
    ] {
        pods.push(lab.run_job(job).await?);
    }
    group.upgrade().await?;
    heals(&group).await?;
    for (pod, stays) in pods.iter().zip([false, false, true]) {
        ensure!(is_running(lab, pod).await? == stays, "{pod}");
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_driver_fails_one_node_and_a_fix_frees_it() -> Result<()> {
    let cluster = Cluster::start().await?;
    cluster.fail_pulls(":missing");
    cluster.crash_loop(":crashing", 11);
    cluster.crash_loop(":limping", 2);
    tokio::try_join!(
        bad_version(&cluster, "missing", 2, "ImagePullFailed", OLD),
        bad_version(&cluster, "crashing", 0, "DriverCrashLooping", NEW),
        bad_version(&cluster, "limping", 2, "RestartTimedOut", NEW),
        validation_fails(&cluster),
        a_wrong_first_install_is_corrected_without_slots(&cluster),
    )?;
    Ok(())
}

async fn bad_version(lab: &Lab, version: &str, timeout: u32, reason: &str, fix: &str) -> Result<()> {
    let group = Group::new(
        lab,
        version,
        3,
        json!({"upgradePolicy": {"maxUnavailable": "100%", "restartTimeoutSeconds": timeout, "onFailure": "Halt", "prePull": false}}),
    )
    .await?;
    let others = Group { nodes: group.nodes[1..].to_vec(), ..group.clone() };
    let uids = others.pod_uids().await?;
    group.set(json!({"version": version})).await?;
    group.in_state(0, "upgrade-failed").await?;
    group.blocked(0, reason, "container nvidia-driver-ctr").await?;
    group
        .status("has halted", |resource| {
            condition(resource, "Progressing")["reason"] == "Halted"
                && condition(resource, "Stalled")["status"] == "True"
                && resource["status"]["nodes"]["failed"] == 1
        })
        .await?;
    others.stays_untouched(&uids).await?;

    group.set(json!({"version": fix, "upgradePolicy": {"restartTimeoutSeconds": 0}})).await?;
    group.runs(fix).await?;
    ensure!(
        (others.pod_uids().await? == uids) == (fix == OLD),
        "a revert must leave the untouched nodes alone"
    );
    group.released().await
}

async fn validation_fails(lab: &Lab) -> Result<()> {
    let group = Group::new(
        lab,
        "checked",
        1,
        json!({"upgradePolicy": {"validation": {"podSelector": "app=checker", "timeoutSeconds": 1}, "onFailure": "Halt"}}),
    )
    .await?;
    lab.add_operand("checker", "example.com/checker").await?;
    let failing = lab.hold_unready(Pods::all().label("app", "checker"));
    // A checker that failed before the upgrade too would not count against it.
    let starting = lab.hold_unready(Pods::drivers().on("checked-0").image(NEW));
    group.upgrade().await?;
    group.in_state(0, "pod-restart-required").await?;
    lab.label_node("checked-0", json!({"example.com/checker": "true"})).await?;
    lab.release(starting);
    group.blocked(0, "ValidationFailed", "gpu-operator/checker-").await?;
    // Neither a typo elsewhere in the policy nor one in the selector itself may let it pass.
    group.set(json!({"upgradePolicy": {"maxUnavailable": "abc"}})).await?;
    group.blocked(0, "ValidationFailed", "gpu-operator/checker-").await?;
    group
        .set(json!({"upgradePolicy": {"maxUnavailable": 1, "validation": {"podSelector": "app=a b"}}}))
        .await?;
    group.blocked(0, "ReconcileFailed", "validation.podSelector").await?;
    group.set(json!({"upgradePolicy": {"validation": {"podSelector": "app=checker"}}})).await?;
    lab.consistently(QUIET, "it stays cordoned", || async {
        verify!(group.node(0).await?["spec"]["unschedulable"] == true)
    })
    .await?;
    lab.release(failing);
    heals(&group).await
}

async fn a_wrong_first_install_is_corrected_without_slots(lab: &Lab) -> Result<()> {
    let group =
        Group::create(lab, "first", 2, json!({"version": "missing", "upgradePolicy": {"maxUnavailable": 0}}))
            .await?;
    group.blocked(1, "ImagePullFailed", "driver:missing").await?;
    let crashing = Group::create(lab, "never", 1, json!({"version": "crashing"})).await?;
    ensure!(
        condition(&crashing.blocked(0, "DriverCrashLooping", "").await?, "Progressing")["status"] == "False"
    );
    group.upgrade().await?;
    heals(&group).await
}
