//! The driver's life with no component deployed: driver-manager, and upgrades.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_lab::CONTROL_PLANE_NODE;
use serde_json::json;

use super::{chart_values, step};
use crate::node_test::archives::driver_image;
use crate::node_test::guest::GPU;
use crate::node_test::node::RealNode;
use crate::node_test::{DRIVER_VERSIONS as VERSIONS, NODE};

pub(super) async fn run(node: &RealNode) -> Result<()> {
    step("first install reaches ready; nouveau is unloaded", first_install(node)).await?;
    step("an upgrade evicts the job, replaces the modules and uncordons", upgrade(node)).await?;
    step("a deleted driver pod leaves modules and job untouched", same_configuration(node)).await?;
    step("a busy driver heals itself", busy_driver(node)).await?;
    step("a driver that unloads itself leaves nothing stale", idle_driver(node)).await?;
    step("an image without the digest path restarts only after a drain", no_digest_path(node)).await?;
    step("a holder is named; vfio-pci lets go; an administrator's cordon stays", cordoned_upgrade(node))
        .await?;
    step("a driver on the host is left alone", host_driver(node)).await
}

async fn first_install(node: &RealNode) -> Result<String> {
    node.guest.shell("insmod /modules/nouveau.ko").await?;
    // The operator is to run on the guest too.
    node.lab.remove_node(CONTROL_PLANE_NODE).await?;
    // No device plugin offers it.
    let gpus = json!({"nvidia.com/gpu": "1"});
    node.lab.patch_status("Node", NODE, json!({"capacity": gpus, "allocatable": gpus})).await?;
    let mut values = chart_values(VERSIONS[0]);
    values["driver"]["nvidiaDriverCRD"] = json!({"enabled": true});
    values["toolkit"] = json!({"enabled": false});
    values["devicePlugin"] = json!({"enabled": false});
    node.lab.install_chart(values).await?;
    node.scale_operator(1).await?;
    node.settles_on(VERSIONS[0], false).await?;
    node.guest.shell("test ! -e /sys/module/nouveau").await?;

    let operator = "/proc/$(pidof gpu-driver-operator)";
    node.expect(&format!("stat -c %u {operator}"), "65532").await?;
    node.expect(&format!("awk '$2 == \"/\" {{ print substr($4, 1, 2) }}' {operator}/mounts"), "ro").await?;
    Ok(format!("the operator runs as user 65532 on a read-only root\n{}", node.manager_log().await?))
}

async fn upgrade(node: &RealNode) -> Result<String> {
    node.add_device_plugin().await?;
    let job = node.start_job("first-job").await?;
    node.set_version(VERSIONS[1]).await?;
    node.settles_on(VERSIONS[1], false).await?;
    node.is_gone(&job).await?;
    node.expect_handover("in use", "loaded").await?;
    Ok(format!("{}\n/sys/module/nvidia/version: {}", node.manager_log().await?, VERSIONS[1]))
}

async fn same_configuration(node: &RealNode) -> Result<String> {
    let job = node.start_job("second-job").await?;
    // The kernel makes this directory anew with each load.
    let identity = "stat -c %i /sys/module/nvidia";
    let before = node.guest.shell(identity).await?;
    node.replace_driver_pod().await?;
    node.settles_on(VERSIONS[1], false).await?;
    node.expect(identity, &before).await?;
    node.expect_handover("in use", "kept").await?;
    node.is_untouched(&job).await?;
    node.manager_log().await
}

/// The driver pod is deleted by hand after a version change, before the operator has admitted the node.
/// The operator is kept away for a while, so that the waiting manager can be examined.
async fn busy_driver(node: &RealNode) -> Result<String> {
    let job = "default/second-job";
    node.lab.label_node(NODE, json!({keys::UPGRADE_SKIP: "true"})).await?;
    node.set_version(VERSIONS[2]).await?;
    node.until("the DaemonSet has the new version", async || {
        ensure!(json!(node.lab.list("DaemonSet", "").await?).to_string().contains(VERSIONS[2]), "not yet");
        Ok(())
    })
    .await?;
    node.scale_operator(0).await?;
    node.lab.label_node(NODE, json!({keys::UPGRADE_SKIP: null})).await?;

    // The new driver is on trial, so Kubernetes by itself brings the proven one back.
    node.replace_driver_pod().await?;
    node.until("the proven driver is ready again", async || {
        let pod = node.lab.driver_pod(NODE).await?;
        let is_proven = pod["spec"]["containers"][0]["image"] == driver_image(VERSIONS[1]);
        ensure!(is_proven && gpu_driver_lab::is_ready(&pod), "the pod is {pod}");
        Ok(())
    })
    .await?;
    node.is_untouched(job).await?;

    // With its digest lost, the next pod must load the modules afresh, and finds them busy.
    node.guest.shell("echo unknown >/run/nvidia/nvidia-driver.state").await?;
    node.replace_driver_pod().await?;

    let is_asking = async || {
        ensure!(node.object().await?["metadata"]["annotations"][keys::SAFE_LOAD].is_string());
        Ok(())
    };
    node.until("the manager asks for a slot", is_asking).await?;
    let preflight = preflight_check(node).await?;
    ensure!(preflight.contains(&format!("holds /dev/nvidia-uvm in pod {job}")), "{preflight}");

    node.guest.shell("kill -TERM $(pidof driver-manager)").await?;
    node.manager_fails_with("stopped by a signal").await?;
    node.until("the next run asks again", is_asking).await?;
    node.expect_loaded(VERSIONS[1]).await?;
    node.is_untouched(job).await?;

    node.scale_operator(1).await?;
    node.settles_on(VERSIONS[2], false).await?;
    node.is_gone(job).await?;
    Ok(format!("preflight_check, while waiting:\n{preflight}\nthe log:\n{}", node.manager_log().await?))
}

/// As `kubectl exec` would run it, in the waiting init container.
async fn preflight_check(node: &RealNode) -> Result<String> {
    let container = "$(grep -o '[0-9a-f]*$' /proc/$(pidof driver-manager)/cgroup)";
    let runc = "runc --root /run/containerd/runc/k8s.io";
    node.guest.shell(&format!("{runc} exec {container} driver-manager preflight_check")).await
}

/// The new image stores no digest, so any that is there afterwards describes a driver that has gone.
async fn idle_driver(node: &RealNode) -> Result<String> {
    let bystander = node.replace_plugin_with_bystander().await?;
    node.set_version(VERSIONS[3]).await?;
    node.settles_on(VERSIONS[3], false).await?;
    node.expect_handover("unloaded", "loaded").await?;
    node.is_gone(&bystander).await.context("an operand still runs on the old driver's files")?;
    node.guest.shell("test ! -s /run/nvidia/nvidia-driver.state").await.context("the old digest is left")?;
    node.manager_log().await
}

/// Restarted under the job, this image would find its modules in use and crash.
async fn no_digest_path(node: &RealNode) -> Result<String> {
    let job = node.start_job("third-job").await?;
    let old = node.lab.driver_pod(NODE).await?;
    node.edit_driver(json!({"resources": {"requests": {"cpu": "10m"}}})).await?;
    node.until_driver_pod_is_not(&old["metadata"]["uid"]).await?;
    node.settles_on(VERSIONS[3], false).await?;
    node.is_gone(&job).await?;
    node.expect_handover("unloaded", "loaded").await?;
    node.manager_log().await
}

async fn cordoned_upgrade(node: &RealNode) -> Result<String> {
    let device = format!("/sys/bus/pci/devices/{GPU}");
    node.guest.shell(&format!("echo {GPU} >{device}/driver/unbind")).await?;
    node.guest
        .shell(&format!("echo vfio-pci >{device}/driver_override; echo {GPU} >/sys/bus/pci/drivers_probe"))
        .await?;
    let bound_driver = format!("basename $(readlink {device}/driver)");
    node.expect(&bound_driver, "vfio-pci").await?;
    node.guest.shell("add-device nvidia-modeset").await?;
    let holder = node.guest.shell("sleep 86400 3</dev/nvidia-modeset >/dev/null 2>&1 & echo $!").await?;
    node.lab.set_cordoned(NODE, true).await?;

    node.set_version(VERSIONS[0]).await?;
    let message =
        node.manager_fails_with(&format!("process {holder} (sleep) holds /dev/nvidia-modeset")).await?;
    node.expect_loaded(VERSIONS[3]).await?;
    node.guest.shell(&format!("kill {holder}")).await?;
    node.settles_on(VERSIONS[0], true).await?;
    node.expect(&bound_driver, "nvidia").await?;
    node.expect(&format!("cat {device}/driver_override"), "(null)").await?;
    let log = node.manager_log().await?;

    // A restart with the same configuration keeps that cordon too.
    node.replace_driver_pod().await?;
    node.settles_on(VERSIONS[0], true).await?;
    Ok(format!("termination message: {message}\n{log}\nthe node is still cordoned"))
}

async fn host_driver(node: &RealNode) -> Result<String> {
    let files = "usr/bin/nvidia-smi usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1";
    node.guest.shell(&format!("tar -chC /run/nvidia/driver {files} | tar -xC /")).await?;
    node.guest.shell("add-device nvidiactl nvidia0 && nvidia-smi").await?;
    // As the host's persistence daemon would, this keeps the modules loaded when the pod stops.
    node.guest.shell("sleep 86400 3</dev/nvidiactl >/dev/null 2>&1 &").await?;
    node.replace_driver_pod().await?;
    node.until("the driver pod has made way", async || {
        let label = node.object().await?["metadata"]["labels"][deploy::DRIVER].take();
        ensure!(
            label == deploy::PRE_INSTALLED && node.lab.driver_pods().await?.is_empty(),
            "the label is {label}"
        );
        Ok(())
    })
    .await?;
    node.expect_loaded(VERSIONS[0]).await?;
    ensure!(node.object().await?["spec"]["unschedulable"] == true, "the administrator's cordon is gone");
    Ok(format!("{}={}; the node is still cordoned", deploy::DRIVER, deploy::PRE_INSTALLED))
}
