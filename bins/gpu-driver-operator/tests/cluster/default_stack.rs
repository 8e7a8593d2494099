//! A driver upgrade, a restart and a change of plugin, with all that the chart deploys by default.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NAMESPACE, NodeSpec, OperatorOptions, Pods, is_ready};
use serde_json::json;

use crate::components::{changed_since, nothing_restarts, pods};
use crate::support::*;

const NODES: [&str; 2] = ["gpu-0", "gpu-1"];
const EXPORTER: &str = "nvidia-dcgm-exporter";

async fn is_whole(lab: &Lab, kind: &str, name: &str, version: &str) -> Result<()> {
    let check = || async {
        for name in NODES {
            let (node, pod) = (lab.get("Node", name).await?, lab.driver_pod(name).await?);
            ensure!(is_ready(&pod) && image(&pod).contains(version), "{name} has {}", image(&pod));
            let state = &node["metadata"]["labels"][keys::UPGRADE_STATE];
            ensure!(state == "upgrade-done" && node["spec"]["unschedulable"] != true, "{name} is {state}");
        }
        let status = lab.get(kind, name).await?["status"].take();
        let lines = items(&status["components"]);
        verify!(status["state"] == "ready" && lines.iter().any(|it| it["ready"] == NODES.len()), "{status}")
    };
    lab.eventually("every node is in service, with its components", check).await
}

async fn rollout_restart(lab: &Lab, daemon_set: &str) -> Result<()> {
    lab.kubectl(&["rollout", "restart", "daemonset", daemon_set, "--namespace", NAMESPACE]).await.map(drop)
}

#[tokio::test]
async fn all_work_on_a_node_with_the_default_stack_passes_the_gate() -> Result<()> {
    let lab = Lab::start().await?;
    let nodes = lab.add_nodes(NodeSpec::new("gpu").times(NODES.len())).await?;
    lab.install_chart(json!({"driver": {"version": OLD}})).await?;
    let _operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    is_whole(&lab, "ClusterPolicy", "cluster-policy", OLD).await?;
    lab.run_jobs_on(&nodes).await?;
    let monitor = lab.monitor().await?;

    lab.patch("NVIDIADriver", "default", json!({"spec": {"version": NEW}})).await?;
    is_whole(&lab, "ClusterPolicy", "cluster-policy", NEW).await?;

    let pause = async |value: Option<&str>| {
        lab.patch("NVIDIADriver", "default", json!({"metadata": {"annotations": {keys::PAUSE: value}}})).await
    };
    let before = pods(&lab).await?;
    pause(Some("true")).await?;
    let shows = async |kind: &str, name: &str, what: &str| {
        let check = || async { verify!(lab.get(kind, name).await?["status"].to_string().contains(what)) };
        lab.eventually(&format!("status has {what:?}"), check).await
    };
    shows("NVIDIADriver", "default", "\"pause\"").await?;
    rollout_restart(&lab, EXPORTER).await?;
    shows("ClusterPolicy", "cluster-policy", "stays until the pause ends").await?;
    nothing_restarts(&lab, &before).await?;
    pause(None).await?;
    let have_restarted = async |app: &str| {
        let check = || async {
            let now = pods(&lab).await?;
            let is_new = |node: &&str| {
                let pod = now.get(&(app.into(), (*node).into()));
                pod.is_some_and(|pod| pod["metadata"]["annotations"][keys::RESTARTED_AT].is_string())
            };
            verify!(NODES.iter().all(is_new))
        };
        lab.eventually(&format!("{app} has restarted"), check).await?;
        is_whole(&lab, "ClusterPolicy", "cluster-policy", NEW).await
    };
    have_restarted(EXPORTER).await?;
    ensure!(changed_since(&lab, &before).await? == [EXPORTER]);

    let driver = text(&lab.driver_pod(NODES[0]).await?["metadata"]["labels"]["app"]).to_owned();
    lab.run_jobs_on(&nodes).await?;
    rollout_restart(&lab, &driver).await?;
    have_restarted(&driver).await?;

    // Until its job has gone, a node keeps the plugin that the job has its GPU from.
    lab.run_jobs_on(&nodes).await?;
    let slow_jobs = lab.hold_terminating(Pods::all().named("job"));
    let before = pods(&lab).await?;
    let spec = json!({"draDriver": {"computeDomains": {"enabled": false}}});
    lab.create(json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "GPUCluster", "metadata": {"name": "gpu-cluster"}, "spec": spec})).await?;
    shows("NVIDIADriver", "default", "Evicting").await?;
    nothing_restarts(&lab, &before).await?;
    lab.release(slow_jobs);
    is_whole(&lab, "GPUCluster", "gpu-cluster", NEW).await?;

    ensure!(monitor.sync().await?.peak_cordoned == 1, "the budget was exceeded");
    assert_safe(&monitor).await
}
