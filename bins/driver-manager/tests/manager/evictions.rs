//! Which pods driver-manager evicts when the operator does not.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{OPENS_GPU, Pods, WORKLOAD_NAMESPACE};
use gpu_driver_manager::Outcome;
use serde_json::{Value, json};

use crate::fixture::{Case, scenarios};

scenarios![
    shared_gpus_are_known,
    others_are_spared_for_a_protected_pod,
    returning_pod_holds_up_no_drain,
    named_daemon_set_is_restarted,
];

fn asking_for(resource: &str) -> Value {
    json!([{"name": "main", "image": "main", "resources": {"limits": {resource: 1}}}])
}

/// Adds a Deployment or DaemonSet with the name of the node, whose pod runs there whatever its taints.
async fn add_workload(case: &Case<'_>, kind: &str, labels: Value) -> Result<Value> {
    let spec = json!({
        "nodeSelector": {keys::HOSTNAME: case.name}, "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "main", "image": "main"}],
    });
    let workload = json!({
        "apiVersion": "apps/v1", "kind": kind, "metadata": {"name": case.name, "namespace": WORKLOAD_NAMESPACE},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    });
    case.lab.apply(workload).await?;
    case.running_pod(&case.name).await
}

async fn shared_gpus_are_known(mut case: Case<'_>) -> Result<()> {
    case.set("GPU_POD_RESOURCES", "a.example/vgpu");
    case.annotate(keys::DRIVER_USERS, Some(r#"{"resources": ["b.example/*"]}"#)).await?;
    let reservation = case.job("reservation").bare().label("app", "kai-resource-reservation");
    let mut gpu_pods = vec![case.lab.run_job(reservation).await?];
    for (name, resource) in
        [("volcano", "volcano.sh/vgpu-number"), ("a", "a.example/vgpu"), ("b", "b.example/gpu")]
    {
        gpu_pods.push(case.lab.run_job(case.job(name).spec_field("containers", asking_for(resource))).await?);
    }
    let fraction = case.lab.run_job(case.job("fraction").without_gpu()).await?;
    case.lab.patch("Pod", &fraction, json!({"metadata": {"annotations": {"gpu-fraction": "0.5"}}})).await?;
    gpu_pods.push(fraction);
    let other =
        case.lab.run_job(case.job("nic").spec_field("containers", asking_for("c.example/nic"))).await?;

    case.succeeds_with(Outcome::Uninstalled).await?;
    for pod in gpu_pods {
        ensure!(!case.has_pod(&pod).await?, "{pod} is still there");
    }
    ensure!(case.has_pod(&other).await?);
    Ok(())
}

async fn others_are_spared_for_a_protected_pod(mut case: Case<'_>) -> Result<()> {
    let protected = case.protected_job().await?;
    let other = case.lab.run_job(case.job("other")).await?;
    case.set("DRAIN_TIMEOUT_SECONDS", "2s");
    case.fails_with(&[&protected, "disruption budget"]).await?;
    ensure!(case.has_pod(&other).await?);

    case.lab.delete("PodDisruptionBudget", &protected).await?;
    case.set("DRAIN_TIMEOUT_SECONDS", "0");
    case.succeeds_with(Outcome::Uninstalled).await
}

async fn returning_pod_holds_up_no_drain(mut case: Case<'_>) -> Result<()> {
    add_workload(&case, "Deployment", json!({"app": case.name})).await?;
    case.lab.run_job(case.job("hidden").without_gpu().label(OPENS_GPU, "job")).await?;
    case.set("ENABLE_GPU_POD_EVICTION", "false");
    case.set("ENABLE_AUTO_DRAIN", "true");
    let slow = case.lab.hold_terminating(Pods::all().on(&case.name).named("hidden"));
    let come_back = async {
        case.until("the drain begins", |state| state["cordoned"] == true).await?;
        let evicted = || async { case.took(&["record and cordon", "evict", "evict"]) };
        case.lab.eventually("both pods are evicted", evicted).await?;
        case.running_pod(&case.name).await?;
        case.lab.release(slow);
        Ok(())
    };
    tokio::try_join!(case.succeeds_with(Outcome::Uninstalled), come_back)?;
    case.took(&["record and cordon", "evict", "evict", "pause", "restore", "unrecord and uncordon"])
}

async fn named_daemon_set_is_restarted(mut case: Case<'_>) -> Result<()> {
    let pod = add_workload(&case, "DaemonSet", json!({"app": case.name, OPENS_GPU: "component"})).await?;
    let daemon_set = format!("{WORKLOAD_NAMESPACE}/{}", case.name);
    let name = pod["metadata"]["name"].as_str().context("no name")?;
    case.fails_with(&[name, &format!("add {daemon_set} to podDeletion.daemonSets")]).await?;
    case.took(&[])?;

    case.set("RESTART_DAEMONSETS", &daemon_set);
    case.succeeds_with(Outcome::Uninstalled).await?;
    ensure!(case.running_pod(&case.name).await?["metadata"]["uid"] != pod["metadata"]["uid"]);
    Ok(())
}
