//! Pods as users write them: unprivileged, placed by the scheduler, from an image that has nothing of the driver.

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{GpuJob, WORKLOAD_NAMESPACE};
use serde_json::{Value, json};

use crate::node_test::NODE;
use crate::node_test::archives::{WORKLOAD, image_name};
use crate::node_test::images::Image;
use crate::node_test::node::RealNode;

pub(super) const DEVICES: &str =
    "/dev/nvidia0 /dev/nvidiactl /dev/nvidia-modeset /dev/nvidia-uvm /dev/nvidia-uvm-tools";
pub(super) const HOLD_GPU: &str = "exec 3</dev/nvidia-uvm; exec sleep 86400";

/// The mock NVML opens no device, so this does.
pub(super) fn use_gpu() -> String {
    format!("set -e; for device in {DEVICES}; do : <$device; done; nvidia-smi; nvidia-smi -L")
}

pub(super) fn container(script: &str, gpus: u8) -> Value {
    json!({
        "name": "main", "image": image_name(WORKLOAD), "command": ["sh", "-c", script],
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
    })
}

/// With no RuntimeClass.
pub(super) async fn nvidia_smi(node: &RealNode, name: &str, version: &str) -> Result<String> {
    let output = run_to_end(node, name, json!({"containers": [container(&use_gpu(), 1)]})).await?;
    expect_gpu(node, &output, version)
}

/// Returns the lines of [`use_gpu`] that show it.
pub(super) fn expect_gpu(node: &RealNode, output: &str, version: &str) -> Result<String> {
    let line = |part: &str| {
        let line = output.lines().find(|line| line.contains(part));
        line.with_context(|| format!("the pod prints no {part:?}, but:\n{output}"))
    };
    let (banner, gpu) = (line(&format!("Driver Version: {version}"))?, line("GPU 0: Stand-in")?);
    ensure!(
        banner.contains("NVIDIA-SMI")
            == (node.images.is_real(Image::Mock) && node.suite.takes_real_nvidia_smi()),
        "another nvidia-smi: {banner}"
    );
    ensure!(!output.contains("GPU 1:"), "the pod has more than one GPU:\n{output}");
    Ok(format!("{banner}\n{gpu}"))
}

/// It gets one try. Returns what it printed.
pub(super) async fn run_to_end(node: &RealNode, name: &str, mut spec: Value) -> Result<String> {
    spec["restartPolicy"] = "Never".into();
    let metadata = json!({"name": name, "namespace": WORKLOAD_NAMESPACE});
    node.lab.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await?;
    let path = format!("{WORKLOAD_NAMESPACE}/{name}");
    let has_ended = async || {
        let pod = node.lab.get("Pod", &path).await?;
        ensure!(matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed")), "{}", pod["status"]);
        Ok(pod)
    };
    let pod = node.until(&format!("{name} has ended"), has_ended).await?;
    let output = node.log(&pod, "main").await.with_context(|| pod["status"].to_string())?;
    ensure!(pod["status"]["phase"] == "Succeeded", "{name} prints {output:?}, and has {}", pod["status"]);
    Ok(output)
}

/// Starts a job that holds the GPU open, and returns its pod.
pub(super) async fn start_job(node: &RealNode, job: GpuJob, container: Value) -> Result<String> {
    let job = job.spec_field("terminationGracePeriodSeconds", json!(1));
    let job = node.lab.run_job(job.spec_field("containers", json!([container]))).await?;
    node.until("the job holds the device", async || node.expect_job_holds_device().await).await?;
    Ok(job)
}

pub(super) async fn start_gpu_job(node: &RealNode, name: &str) -> Result<String> {
    start_job(node, GpuJob::on(NODE).named(name), container(HOLD_GPU, 1)).await
}

pub(super) async fn end_job(node: &RealNode, job: &str) -> Result<()> {
    node.lab.delete("Pod", job).await?;
    node.until("the job has gone", async || node.is_gone(job).await).await
}
