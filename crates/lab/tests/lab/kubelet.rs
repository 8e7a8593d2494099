//! The simulated kubelet and the monitor, on the real control plane.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, Pods, is_ready};
use serde_json::{Value, json};

async fn apply_driver(lab: &Lab, version: &str) -> Result<()> {
    let labels = json!({"app.kubernetes.io/component": "nvidia-driver"});
    let env = json!([{"name": "DRIVER_CONFIG_DIGEST", "value": version}]);
    let pod = json!({
        "initContainers": [{"name": "prepare", "image": "prepare:v1", "env": env}],
        "containers": [{"name": "driver", "image": format!("driver:{version}")}],
    });
    let daemon_set = lab.apply(json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "driver"},
        "spec": {
            "selector": {"matchLabels": labels}, "updateStrategy": {"type": "OnDelete"},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }));
    let generation = daemon_set.await?["metadata"]["generation"].take();
    lab.eventually("the DaemonSet controller has seen the change", || async {
        ensure!(lab.get("DaemonSet", "driver").await?["status"]["observedGeneration"] == generation);
        Ok(())
    })
    .await
}

async fn driver_where(lab: &Lab, node: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    lab.eventually(what, || async {
        let pod = lab.driver_pod(node).await?;
        ensure!(holds(&pod), "{}", pod["status"]);
        Ok(pod)
    })
    .await
}

fn container(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap_or_default()
}

async fn replace_driver(lab: &Lab, node: &str) -> Result<Value> {
    let old = driver_where(lab, node, "the driver is ready", is_ready).await?;
    lab.delete("Pod", name(&old)).await?;
    driver_where(lab, node, "it is replaced", |pod| is_ready(pod) && name(pod) != name(&old)).await
}

#[tokio::test]
async fn faults_reach_existing_pods_and_end_when_released() -> Result<()> {
    let lab = Lab::builder().without_crds().start().await?;
    lab.add_nodes(NodeSpec::new("gpu").times(2)).await?;
    let unpullable = lab.fail_pulls("driver:1");
    apply_driver(&lab, "1").await?;
    let waits_in = |reason| move |pod: &Value| container(pod)["state"]["waiting"]["reason"] == reason;
    let pod = driver_where(&lab, "gpu-0", "the pull fails", waits_in("ImagePullBackOff")).await?;
    assert_eq!(pod["status"]["phase"], "Pending");
    lab.release(unpullable);
    driver_where(&lab, "gpu-0", "the pull works", is_ready).await?;

    let crash = lab.crash_loop("driver:1", 11);
    let pod = driver_where(&lab, "gpu-0", "it crashes", waits_in("CrashLoopBackOff")).await?;
    assert_eq!(container(&pod)["restartCount"], 11);
    lab.hold_unready(Pods::drivers().on("gpu-0"));
    lab.release(crash);
    driver_where(&lab, "gpu-1", "the other node recovers", is_ready).await?;
    let pod = driver_where(&lab, "gpu-0", "it runs", |pod| container(pod)["started"] == true).await?;
    assert!(!is_ready(&pod));
    lab.release_all();

    lab.reboot(NodeSpec::new("gpu-0").kernel("6.9.0")).await?;
    driver_where(&lab, "gpu-0", "it restarts", |pod| is_ready(pod) && container(pod)["restartCount"] == 1)
        .await?;
    let node = lab.get("Node", "gpu-0").await?;
    assert_eq!(node["metadata"]["labels"]["feature.node.kubernetes.io/kernel-version.full"], "6.9.0");
    assert_eq!(node["status"]["nodeInfo"]["kernelVersion"], "6.9.0");
    lab.heartbeat("gpu-0").await?;
    assert!(is_ready(&lab.get("Node", "gpu-0").await?));

    let once =
        lab.run_job(GpuJob::on("gpu-0").named("once").spec_field("restartPolicy", json!("Never"))).await?;
    assert_eq!(lab.get("Pod", &once).await?["status"]["phase"], "Succeeded");

    let jobs = [lab.run_job(GpuJob::on("gpu-0")).await?, lab.run_job(GpuJob::on("gpu-1")).await?];
    lab.hold_terminating(Pods::all().named("job-gpu-0"));
    lab.set_ready("gpu-1", false).await?;
    for job in &jobs {
        lab.delete("Pod", job).await?;
    }
    let jobs_left = async |count: usize| {
        let mut pods = lab.list("Pod", "").await?;
        pods.retain(|pod| name(pod).starts_with("job-"));
        ensure!(pods.len() == count, "{} are left", pods.len());
        Ok(())
    };
    lab.consistently(Duration::from_secs(1), "both jobs are terminating", || jobs_left(2)).await?;
    lab.release_all();
    lab.eventually("the held job goes", || jobs_left(1)).await?;
    lab.remove_node("gpu-1").await?;
    lab.eventually("the removed node's job goes", || jobs_left(0)).await
}

#[tokio::test]
async fn the_monitor_sees_what_an_operator_must_not_do() -> Result<()> {
    let lab = Lab::builder().without_crds().start().await?;
    let nodes = lab.add_nodes(NodeSpec::new("gpu").realistic().times(3)).await?;
    let jobs = lab.run_jobs_on(&nodes).await?;
    apply_driver(&lab, "1").await?;
    let monitor = lab.monitor().await?;

    replace_driver(&lab, "gpu-0").await?;
    driver_where(&lab, "gpu-1", "the driver is ready", is_ready).await?;
    driver_where(&lab, "gpu-2", "the driver is ready", is_ready).await?;
    apply_driver(&lab, "2").await?;
    lab.set_cordoned("gpu-2", true).await?;
    lab.set_cordoned("gpu-1", true).await?;
    lab.label_node("gpu-1", json!({"nvidia.com/gpu-driver-upgrade-state": "pod-restart-required"})).await?;
    lab.finish_job(&jobs[1]).await?;
    replace_driver(&lab, "gpu-1").await?;
    replace_driver(&lab, "gpu-2").await?;
    lab.set_cordoned("gpu-1", false).await?;
    lab.run_job(
        GpuJob::on("gpu-0").named("second").label("app.kubernetes.io/component", "nvidia-vgpu-host-manager"),
    )
    .await?;

    let history = monitor.sync().await?;
    assert_eq!((history.peak_cordoned, history.peak_in_progress), (2, 1));
    assert_eq!(history.ever_cordoned, ["gpu-2", "gpu-1"]);
    assert_eq!(Vec::from_iter(&history.ever_uncordoned), ["gpu-1"]);
    assert_eq!(history.states["gpu-1"], ["", "pod-restart-required"]);
    assert_eq!(history.driver_deletions.len(), 3);
    let harmful: Vec<_> = history.drivers_replaced_under_jobs().iter().map(|gone| &gone.node).collect();
    assert_eq!(harmful, ["gpu-2"], "gpu-0 kept its digest and gpu-1's job had finished");
    assert_eq!(Vec::from_iter(&history.nodes_with_two_drivers), ["gpu-0"]);
    Ok(())
}

#[tokio::test]
async fn the_cluster_survives_a_frozen_and_a_restarted_api_server() -> Result<()> {
    let lab = Lab::builder().without_crds().start().await?;
    lab.add_node(NodeSpec::new("gpu")).await?;
    lab.freeze_api_server();
    assert!(tokio::time::timeout(Duration::from_millis(500), lab.get("Node", "gpu")).await.is_err());
    lab.thaw_api_server();
    apply_driver(&lab, "1").await?;

    lab.restart_api_server().await?;
    replace_driver(&lab, "gpu").await?;
    assert!(lab.kubectl(&["get", "pods"]).await?.contains("Running"));
    Ok(())
}
