//! What the operator does to a node between upgrades.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{GpuJob, condition, is_ready};
use serde_json::{Value, json};

use super::stack::is_whole;
use super::{start_operator, step, values_with_operator_outside, workload};
use crate::image::Profile;
use crate::json::text;
use crate::node_test::guest::GPU;
use crate::node_test::images::Image;
use crate::node_test::node::RealNode;
use crate::node_test::{DRIVER_VERSIONS as VERSIONS, NODE};

const XID: &str = "/sys/module/nvidia/parameters/xid";
const WATCHER: &str = "$(grep -ls WATCH_GPUS= /proc/[0-9]*/environ | cut -d / -f 3 | sort -n | head -n 1)";

pub(super) async fn run(node: &RealNode, profile: Profile) -> Result<()> {
    step("the stack comes up, with sandbox workloads on", install(node, profile)).await?;
    step("an XID leads to a condition, a drain, a reset and a GPU pod again", sick_gpu(node)).await?;
    step("the node is drained and rebooted", reboot(node)).await?;
    step("the GPU goes to vfio-pci, stays there under a machine, and comes back", switch(node)).await
}

async fn install(node: &RealNode, profile: Profile) -> Result<String> {
    let mut values = values_with_operator_outside(VERSIONS[0]);
    values["sandboxWorkloads"] = json!({"enabled": true});
    node.lab.install_chart(values).await?;
    start_operator(node, profile).await?;
    is_whole(node).await?;
    node.guest
        .shell(&format!("grep -E 'VmRSS|RssAnon' /proc/{WATCHER}/status | xargs echo the validator has"))
        .await
}

/// Waits until the node is back from the maintenance whose record has `task` in it, and returns that record.
async fn has_had(node: &RealNode, task: &str) -> Result<Value> {
    node.until(&format!("the node is back from {task}"), async || {
        let object = node.object().await?;
        let mut log: Value = text(&object["metadata"]["annotations"][keys::MAINTENANCE_LOG]).parse()?;
        ensure!(
            log[0]["tasks"].to_string().contains(task) && log[0]["outcome"].is_string(),
            "its log is {log}"
        );
        Ok(log[0].take())
    })
    .await
    .and_then(|entry| (entry["outcome"] == "Done").then(|| entry.clone()).with_context(|| entry.to_string()))
}

async fn sick_gpu(node: &RealNode) -> Result<String> {
    let job = workload::start_gpu_job(node, "through-xid").await?;
    node.guest.shell(&format!("echo 48 >{XID}")).await?;
    let raised = Instant::now();
    // The mock reads its failures only as it is loaded.
    if node.images.is_real(Image::Mock) {
        node.guest.shell(&format!("kill {WATCHER}")).await?;
    }
    let is_reported = || async {
        let sickness = condition(&node.object().await?, keys::GPU_UNHEALTHY).clone();
        ensure!(text(&sickness["message"]).contains("XID 48"), "its condition is {sickness}");
        Ok(sickness)
    };
    let sickness = node
        .lab
        .eventually_within(Duration::from_secs(120), "the node has the condition", is_reported)
        .await?;
    let delay = raised.elapsed();
    node.is_untouched(&job).await?;
    if node.images.is_real(Image::Mock) {
        node.guest.shell(&format!("echo 0 >{XID}")).await?;
    }

    node.edit_driver(json!({"upgradePolicy": {"repair": {"maxAttempts": 1}}})).await?;
    let entry = has_had(node, "Reset").await?;
    node.is_gone(&job).await?;
    node.expect(&format!("cat {XID}"), "0").await?;
    is_whole(node).await?;
    let output = workload::nvidia_smi(node, "after-reset", VERSIONS[0]).await?;
    ensure!(condition(&node.object().await?, keys::GPU_UNHEALTHY).is_null(), "it still has the condition");
    Ok(format!("after {delay:.1?}: {}\n{entry}\n{output}", text(&sickness["message"])))
}

async fn reboot(node: &RealNode) -> Result<String> {
    let job = workload::start_gpu_job(node, "through-reboot").await?;
    let boot = node.guest.shell("cat /proc/sys/kernel/random/boot_id").await?;
    node.lab.annotate_node(NODE, json!({keys::REBOOT: boot})).await?;
    node.guest.follow_reboot().await?;
    node.is_gone(&job).await?;
    let entry = has_had(node, "reboot").await?;
    ensure!(node.object().await?["status"]["nodeInfo"]["bootID"] != boot, "it has its old boot ID");
    // At once: the node must not have been released on what its pods' status said before the reboot.
    Ok(format!("{entry}\n{}", workload::nvidia_smi(node, "after-reboot", VERSIONS[0]).await?))
}

async fn switch(node: &RealNode) -> Result<String> {
    const RESOURCE: &str = "nvidia.com/STAND_IN";
    let bound_driver = format!("basename $(readlink /sys/bus/pci/devices/{GPU}/driver)");
    node.lab.label_node(NODE, json!({keys::WORKLOAD: "vm-passthrough"})).await?;
    let there = has_had(node, "vm-passthrough").await?;
    node.expect(&bound_driver, "vfio-pci").await?;
    node.guest.shell("test ! -e /sys/module/nvidia").await?;

    node.lab.patch_status("Node", NODE, json!({"capacity": {RESOURCE: "1"}})).await?;
    let mut container = workload::container("exec sleep 86400", 0);
    container["resources"] = json!({"limits": {RESOURCE: 1}});
    let machine = GpuJob::scheduled_on(NODE).named("machine").spec_field("containers", json!([container]));
    let machine = node.lab.run_job(machine.spec_field("terminationGracePeriodSeconds", json!(1))).await?;
    node.lab.label_node(NODE, json!({keys::WORKLOAD: "container"})).await?;
    let manager = node.pod_of("nvidia-vfio-manager").await?["metadata"].take();
    // The kernel makes this link anew with each binding.
    let binding = format!("stat -c %i /sys/bus/pci/devices/{GPU}/driver");
    let before = node.guest.shell(&binding).await?;
    node.lab.delete("Pod", text(&manager["name"])).await?;
    node.until("the VFIO manager has a new pod", async || {
        let pod = node.pod_of("nvidia-vfio-manager").await?;
        ensure!(pod["metadata"]["uid"] != manager["uid"] && is_ready(&pod), "it has {}", pod["status"]);
        Ok(())
    })
    .await?;
    node.expect(&binding, &before).await?;
    node.expect(&bound_driver, "vfio-pci").await?;
    ensure!(is_ready(&node.lab.get("Pod", &machine).await?), "the machine has stopped");

    workload::end_job(node, &machine).await?;
    let back = has_had(node, "container").await?;
    node.expect(&bound_driver, "nvidia").await?;
    is_whole(node).await?;
    Ok(format!("{there}\n{back}\n{}", workload::nvidia_smi(node, "after-switch", VERSIONS[0]).await?))
}
