//! A GPUCluster's components, and the order in which they go.

use anyhow::{Result, ensure};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OperatorOptions, Pods};
use serde_json::{Value, json};

use crate::components::{changed_since, has_blocker, is_gone, line, nothing_restarts, pods};
use crate::support::*;

const PLUGIN: &str = "nvidia-dra-driver-kubelet-plugin";
const CONTROLLER: &str = "nvidia-dra-driver-controller";

#[tokio::test]
async fn a_gpu_clusters_components_are_deployed_changed_and_go_after_the_claims() -> Result<()> {
    let lab = Lab::start().await?;
    if !lab.has_dra() {
        return Ok(());
    }
    let node = |name| NodeSpec::new(name).needs_plugin();
    let nodes = lab.add_nodes([node("a"), node("b"), node("mig").mig_only()]).await?;
    let values = json!({"clusterPolicy": {"deployCR": false}, "gpuCluster": {"deployCR": true}});
    lab.install_chart(values).await?;
    let _operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    let cluster = Group::of(&lab, "GPUCluster", "gpu-cluster", &nodes);

    let resource = cluster.ready().await?;
    let counts =
        ["draDriver", "validator", "dcgmExporter"].map(|name| line(&resource, name)["ready"].clone());
    ensure!(counts == [3, 3, 2], "a node without a whole GPU gets no exporter: {}", resource["status"]);

    let before = pods(&lab).await?;
    cluster.set(json!({"daemonsets": {"labels": {"team": "ml"}}})).await?;
    cluster.ready().await?;
    nothing_restarts(&lab, &before).await?;

    a_bad_plugin_reaches_one_node(&cluster).await?;
    cluster.set(json!({"draDriver": {"computeDomains": {"enabled": false}}})).await?;
    is_gone(&lab, "Deployment", CONTROLLER).await?;
    is_gone(&lab, "DeviceClass", "compute-domain-daemon.nvidia.com").await?;
    cluster.ready().await?;
    claims_go_before_the_plugin(&cluster).await?;

    // The lab's pods with claims cannot end once the plugin has gone.
    lab.create(json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "GPUCluster", "metadata": {"name": "gpu-cluster"}, "spec": {}})).await?;
    cluster.ready().await?;
    lab.uninstall_chart().await?;
    let all_gone = || async { verify!(lab.list("Pod", "app=nvidia-operator-validator").await?.is_empty()) };
    lab.eventually("no validator is stuck", all_gone).await
}

async fn a_bad_plugin_reaches_one_node(cluster: &Group<'_>) -> Result<()> {
    let lab = cluster.lab;
    let good = cluster.ready().await?["spec"]["draDriver"]["version"].take();
    let _broken = lab.fail_pulls("dra-driver-nvidia-gpu:bad");
    cluster.set(json!({"draDriver": {"version": "bad"}})).await?;
    cluster.status("names the node", |it| has_blocker(it, "a", "draDriver", "ImagePullFailed")).await?;
    let before = pods(lab).await?;
    let only_on_a = || async {
        let resource = lab.get("GPUCluster", "gpu-cluster").await?;
        ensure!(line(&resource, "draDriver")["ready"] == 2, "{}", resource["status"]);
        verify!(!changed_since(lab, &before).await?.iter().any(|app| app == PLUGIN))
    };
    lab.consistently(QUIET, "the other nodes keep their plugin", only_on_a).await?;
    cluster.set(json!({"draDriver": {"version": good}})).await?;
    cluster.ready().await.map(drop)
}

/// In the foreground, as Argo CD prunes, where the garbage collector would take everything at once.
async fn claims_go_before_the_plugin(cluster: &Group<'_>) -> Result<()> {
    let lab = cluster.lab;
    lab.add_claim_template().await?;
    let job = lab.run_job(GpuJob::scheduled_on("a").by_claim()).await?;
    let notebook = lab.run_job(GpuJob::scheduled_on("b").by_claim().named("notebook").bare()).await?;
    let cleanup = ["cleanup", "--namespace=gpu-operator"];
    let refusal = lab.run_program(BINARY, &cleanup).await.err().map(|error| format!("{error:#}"));
    ensure!(refusal.as_ref().is_some_and(|it| it.contains("holds a ResourceClaim")), "{refusal:?}");
    let slow_job = lab.hold_terminating(Pods::all().named("job-a"));
    lab.kubectl(&["delete", "gpucluster", "gpu-cluster", "--cascade=foreground", "--wait=false"]).await?;

    let names_both = |it: &Value| {
        ["a", "b"].iter().all(|node| has_blocker(it, node, "draDriver", "ClaimsHeld"))
            && it["status"]["blockers"].to_string().contains("notebook has no controller")
    };
    cluster.status("waits for both pods", names_both).await?;
    is_gone(lab, "DaemonSet", "nvidia-dra-validator").await?;
    let is_evicted =
        || async { verify!(!lab.get("Pod", &job).await?["metadata"]["deletionTimestamp"].is_null()) };
    lab.eventually("the job is evicted", is_evicted).await?;
    lab.release(slow_job);
    is_gone(lab, "Pod", &job).await?;
    let plugin_stays = || async {
        ensure!(lab.get("DaemonSet", PLUGIN).await?["metadata"]["deletionTimestamp"].is_null());
        lab.get("ServiceAccount", "nvidia-dra-driver-kubeletplugin").await?;
        verify!(is_running(lab, &notebook).await?)
    };
    lab.consistently(QUIET, "the plugin stays for the notebook", plugin_stays).await?;

    lab.delete("Pod", &notebook).await?;
    is_gone(lab, "GPUCluster", "gpu-cluster").await?;
    is_gone(lab, "DaemonSet", PLUGIN).await?;
    is_gone(lab, "ClusterRole", "nvidia-dra-driver-kubeletplugin").await
}
