//! A GPUCluster: from the chart to a pod that runs `nvidia-smi` on the GPU of its claim.

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{CLAIM_TEMPLATE, GpuJob};
use serde_json::{Value, json};

use super::{healing, start_operator, step, values_with_operator_outside, workload};
use crate::image::Profile;
use crate::node_test::node::RealNode;
use crate::node_test::{DRIVER_VERSIONS as VERSIONS, NODE};

pub(super) async fn run(node: &RealNode, profile: Profile) -> Result<()> {
    step("the GPUCluster comes up, and its GPU is published", install(node, profile)).await?;
    step("a pod with a claim runs nvidia-smi", nvidia_smi(node, "before-upgrade", VERSIONS[0])).await?;
    step("after an upgrade under a job, a claim has the new driver", upgrade_under_job(node)).await?;
    step("a killed driver container heals, and a new claim works", killed_driver(node)).await
}

async fn install(node: &RealNode, profile: Profile) -> Result<String> {
    // No toolkit does this here, and only containerd 2 has it by default.
    let setting = r#"plugins."io.containerd.grpc.v1.cri".enable_cdi = true"#;
    node.guest
        .shell(&format!("echo '{setting}' >>/etc/containerd/config.toml; kill $(pidof containerd)"))
        .await?;

    let mut values = values_with_operator_outside(VERSIONS[0]);
    values["clusterPolicy"] = json!({"deployCR": false});
    values["gpuCluster"] = json!({"deployCR": true});
    node.lab.install_chart(values).await?;
    start_operator(node, profile).await?;
    node.lab.add_claim_template().await?;
    is_whole(node, VERSIONS[0]).await
}

/// Returns the published device.
async fn is_whole(node: &RealNode, version: &str) -> Result<String> {
    node.settles_on(version, false).await?;
    node.until("the GPUCluster is ready", async || {
        let slices = node.lab.list("ResourceSlice", "").await?;
        let device = &slices.first().context("there is no ResourceSlice")?["spec"]["devices"][0];
        ensure!(device["attributes"]["driverVersion"]["version"] == version, "the device is {device}");
        let status = node.lab.list("GPUCluster", "").await?.pop().context("it has gone")?["status"].take();
        ensure!(status["state"] == "ready", "it has {status}");
        Ok(device.to_string())
    })
    .await
}

fn container(script: &str) -> Value {
    let mut container = workload::container(script, 0);
    container["resources"] = json!({"claims": [{"name": "gpu"}]});
    container
}

async fn nvidia_smi(node: &RealNode, name: &str, version: &str) -> Result<String> {
    let claims = json!([{"name": "gpu", "resourceClaimTemplateName": CLAIM_TEMPLATE}]);
    let spec = json!({"resourceClaims": claims, "containers": [container(&workload::use_gpu())]});
    workload::expect_gpu(node, &workload::run_to_end(node, name, spec).await?, version)
}

async fn upgrade_under_job(node: &RealNode) -> Result<String> {
    let job = workload::start_job(node, GpuJob::scheduled_on(NODE).by_claim(), container(workload::HOLD_GPU))
        .await?;
    node.set_version(VERSIONS[1]).await?;
    is_whole(node, VERSIONS[1]).await?;
    node.is_gone(&job).await?;
    nvidia_smi(node, "after-upgrade", VERSIONS[1]).await
}

async fn killed_driver(node: &RealNode) -> Result<String> {
    let healing = healing::kill_driver(node).await?;
    let output = nvidia_smi(node, "after-kill", VERSIONS[1]).await?;
    is_whole(node, VERSIONS[1]).await?;
    Ok(format!("{healing}\n{output}"))
}
