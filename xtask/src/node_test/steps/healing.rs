//! What a node must come back from with nobody's help.

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::is_ready;
use jiff::SignedDuration;
use serde_json::Value;

use super::stack::{VALIDATIONS, expect_no_sandbox_error, is_whole};
use super::workload::{self, DEVICES};
use crate::node_test::NODE;
use crate::node_test::node::{RealNode, container_status};

const DRIVER_CONTAINER: &str = "nvidia-driver-ctr";
/// From a ready driver to its device nodes, on an emulated CPU.
const HEALING_TIME: SignedDuration = SignedDuration::from_secs(15);

/// The job keeps the modules loaded, and so only the driver's root is new, with its `/dev`.
pub(super) async fn killed_driver(node: &RealNode, version: &str) -> Result<String> {
    let job = workload::start_gpu_job(node, "through-kill").await?;
    let healing = kill_driver(node).await?;
    node.is_untouched(&job).await?;
    workload::end_job(node, &job).await?;
    let output = workload::nvidia_smi(node, "after-kill", version).await?;
    is_whole(node).await?;
    Ok(format!("{healing}\n{output}"))
}

/// Returns once the device nodes are back.
pub(super) async fn kill_driver(node: &RealNode) -> Result<String> {
    // The kernel makes this directory anew with each load.
    let identity = "stat -c %i /sys/module/nvidia";
    let (module, old) = (node.guest.shell(identity).await?, node.lab.driver_pod(NODE).await?);
    let killed = node.guest.now().await?;
    node.guest.shell("kill -KILL $(cat /run/nvidia/nvidia-driver.pid)").await?;
    let pod = until_driver_restarts(node, &old).await?;
    ensure!(pod["metadata"]["uid"] == old["metadata"]["uid"], "the driver has a new pod");
    node.expect(identity, &module).await?;

    let ready = node.guest.modified(&format!("{VALIDATIONS}/.driver-ctr-ready")).await?;
    let are_back = async || {
        let mut last = ready;
        for device in DEVICES.split(' ') {
            let made = node.guest.modified(&format!("/run/nvidia/driver{device}")).await?;
            ensure!(made > killed, "{device} is that of the old container");
            last = last.max(made);
        }
        Ok(last)
    };
    let delay = node.until("the device nodes are back", are_back).await?.duration_since(ready);
    ensure!(delay <= HEALING_TIME, "the device nodes came {delay:#} after the driver");
    Ok(format!(
        "the driver was ready {:.1} s after the kill, and its device nodes {:.1} s after that",
        ready.duration_since(killed).as_secs_f64(),
        delay.as_secs_f64()
    ))
}

pub(super) async fn reboot(node: &RealNode, version: &str) -> Result<String> {
    let old = node.lab.driver_pod(NODE).await?;
    node.guest.reboot().await?;
    // Until the kubelet has reported, all is as ready as it was.
    until_driver_restarts(node, &old).await?;
    let is_validated = format!("test -e {VALIDATIONS}/plugin-ready");
    node.until("the validator has passed again", async || node.guest.shell(&is_validated).await).await?;
    is_whole(node).await?;
    node.expect_loaded(version).await?;
    let output = workload::nvidia_smi(node, "after-reboot", version).await?;
    expect_no_sandbox_error(node).await.context("after the reboot")?;
    Ok(output)
}

async fn until_driver_restarts(node: &RealNode, old: &Value) -> Result<Value> {
    node.until("a new driver container is ready", async || {
        let pod = node.lab.driver_pod(NODE).await?;
        let [before, now] = [old, &pod].map(|pod| container_status(pod, DRIVER_CONTAINER));
        let is_new = now["containerID"] != before["containerID"];
        ensure!(is_new && now["ready"] == true && is_ready(&pod), "the pod has {}", pod["status"]);
        Ok(pod)
    })
    .await
}
