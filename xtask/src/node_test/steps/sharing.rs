//! The components that have no stand-in, under a ClusterPolicy: feature discovery, time-slicing and the MIG manager.

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{GpuJob, is_ready};
use serde_json::{Value, json};

use super::stack::{expect_no_sandbox_error, is_ready_with};
use super::{discovery, start_operator, step, values_with_operator_outside, workload};
use crate::image::Profile;
use crate::node_test::images::Image;
use crate::node_test::node::{RealNode, container_status};
use crate::node_test::startup::PLUGIN;
use crate::node_test::{DRIVER_VERSIONS as VERSIONS, NODE};

const DISCOVERY: &str = "gpu-feature-discovery";
const MIG_MANAGER: &str = "nvidia-mig-manager";
const MIG_CAPABLE: &str = "nvidia.com/mig.capable";
const MIG_LAYOUT: &str = "nvidia.com/mig.config";

pub(super) async fn run(node: &RealNode, profile: Profile) -> Result<()> {
    discovery::add_crds(node).await?;
    if node.images.is_real(Image::NodeFeatureDiscovery) {
        step("Node Feature Discovery finds the GPU", discovery::install(node)).await?;
    }
    step("the stack comes up with a configuration for the plugin", install(node, profile)).await?;
    step("GPU feature discovery describes the GPU", gpu_labels(node)).await?;
    step("after a label, two pods share the GPU by time-slicing", time_slicing(node)).await?;
    if node.images.is_real(Image::MigManager) {
        step("the MIG manager starts, and applies only a layout that is asked for", mig_manager(node))
            .await?;
    }
    Ok(())
}

async fn install(node: &RealNode, profile: Profile) -> Result<String> {
    let mut values = values_with_operator_outside(VERSIONS[0]);
    values["gfd"]["enabled"] = true.into();
    values["migManager"]["enabled"] = node.images.is_real(Image::MigManager).into();
    let resources = json!([{"name": "nvidia.com/gpu", "replicas": 4}]);
    let sliced = json!({"version": "v1", "sharing": {"timeSlicing": {"resources": resources}}});
    let data = json!({"whole": "version: v1", "sliced": sliced.to_string()});
    values["devicePlugin"]["config"] =
        json!({"create": true, "name": "sharing", "default": "whole", "data": data});
    node.lab.install_chart(values).await?;
    start_operator(node, profile).await?;
    is_ready_with(node, "1").await?;
    expect_no_sandbox_error(node).await?;
    workload::nvidia_smi(node, "whole", VERSIONS[0]).await
}

async fn gpu_labels(node: &RealNode) -> Result<String> {
    let labels = discovery::until_published(node, "nvidia.com/gpu.product", "Stand-in").await?;
    ensure!(labels["nvidia.com/cuda.driver-version.full"] == VERSIONS[0], "it has {labels}");
    expect_first_run(&node.pod_of(DISCOVERY).await?, DISCOVERY)?;
    let shown = ["gpu.product", "gpu.count", "gpu.memory", "cuda.driver-version.full", "mig.capable"];
    Ok(shown.map(|key| format!("{key}: {}", labels[format!("nvidia.com/{key}")])).join(", "))
}

async fn time_slicing(node: &RealNode) -> Result<String> {
    let plugin = node.pod_of(PLUGIN).await?["metadata"]["uid"].take();
    node.lab.label_node(NODE, json!({"nvidia.com/device-plugin.config": "sliced"})).await?;
    is_ready_with(node, "4").await?;
    ensure!(node.pod_of(PLUGIN).await?["metadata"]["uid"] == plugin, "it took a new plugin pod");
    discovery::until_published(node, "nvidia.com/gpu.sharing-strategy", "time-slicing").await?;

    let holder = workload::container(workload::HOLD_GPU, 1);
    let job = workload::start_job(node, GpuJob::scheduled_on(NODE), holder).await?;
    let output = workload::nvidia_smi(node, "second-slice", VERSIONS[0]).await?;
    node.is_untouched(&job).await?;
    workload::end_job(node, &job).await?;
    Ok(format!("4 allocatable; beside a running job:\n{output}"))
}

async fn mig_manager(node: &RealNode) -> Result<String> {
    discovery::until_published(node, MIG_CAPABLE, "true").await?;
    node.until("the MIG manager waits for a layout", async || {
        let pod = node.pod_of(MIG_MANAGER).await?;
        ensure!(is_ready(&pod), "it has {}", pod["status"]);
        let log = node.log(&pod, MIG_MANAGER).await?;
        ensure!(log.contains("Waiting for change"), "it logs {log}");
        Ok(())
    })
    .await?;
    let labels = node.object().await?["metadata"]["labels"].take();
    ensure!(labels[MIG_LAYOUT].is_null(), "nobody asked for the layout {}", labels[MIG_LAYOUT]);

    // The mock cannot partition, and this layout is the one that it has.
    node.lab.label_node(NODE, json!({MIG_LAYOUT: "all-disabled"})).await?;
    discovery::until_labelled(node, "nvidia.com/mig.config.state", "success").await?;
    is_ready_with(node, "4").await?;
    let pod = node.pod_of(MIG_MANAGER).await?;
    expect_first_run(&pod, MIG_MANAGER)?;
    let is_done = async || {
        let log = node.log(&pod, MIG_MANAGER).await?;
        let outcome = log.lines().find(|line| line.contains("Successfully updated")).map(String::from);
        Ok((outcome.with_context(|| format!("it logs {log}"))?, log))
    };
    let (outcome, log) = node.until("the MIG manager says that it is done", is_done).await?;
    ensure!(!log.contains("forbidden"), "a request was refused:\n{log}");
    Ok(outcome)
}

fn expect_first_run(pod: &Value, container: &str) -> Result<()> {
    let status = container_status(pod, container);
    ensure!(status["restartCount"] == 0 && status["ready"] == true, "{container} has {status}");
    Ok(())
}
