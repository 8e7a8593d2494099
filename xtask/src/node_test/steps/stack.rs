//! From the chart to a pod that runs `nvidia-smi`, through the real validator and launcher.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys::{DRIVER_USABLE, deploy};
use gpu_driver_lab::is_ready;
use serde_json::{Value, json};

use super::{healing, start_operator, step, values_with_operator_outside, workload};
use crate::image::Profile;
use crate::node_test::archives::{GREEDY_WORKLOAD, image_name};
use crate::node_test::node::{RealNode, container_status, without_times};
use crate::node_test::startup::{PLUGIN, TOOLKIT, VALIDATOR, WAITS_FOR_TOOLKIT};
use crate::node_test::trace::Trace;
use crate::node_test::{DRIVER_VERSIONS as VERSIONS, NODE, Startup};

pub(super) const VALIDATIONS: &str = "/run/nvidia/validations";
/// The ready file that operands wait for, and what ties it to a driver.
const TOOLKIT_READY: &str = "toolkit-ready .toolkit.json";
/// Prints the pattern itself where there is nothing.
const SHOW_GPU: &str = "echo /dev/nvidia* $(which nvidia-smi)";

pub(super) async fn run(node: &RealNode, profile: Profile) -> Result<()> {
    step("the chart's stack comes up, in order", first_install(node, profile)).await?;
    step("a pod that asks for a GPU runs nvidia-smi; another cannot", gpu_pod(node)).await?;
    step("an image with NVIDIA_VISIBLE_DEVICES=all gets no GPU unasked", greedy_image(node)).await?;
    step("the validator is unready while a device node is gone", lost_device(node)).await?;
    node.guest.shell(&format!("tar -cf /tmp/stale.tar -C {VALIDATIONS} {TOOLKIT_READY}")).await?;
    step("after an upgrade under a job, a pod has the new driver", upgrade_under_job(node, profile)).await?;
    step("the validator ends at once on SIGTERM", sigterm(node)).await?;
    step("a stale ready file starts nothing", stale_file(node)).await?;
    step("a killed driver container heals, under a job", healing::killed_driver(node, VERSIONS[1])).await?;
    step("the node comes back from a power cut, in order", healing::reboot(node, VERSIONS[1])).await
}

pub(super) async fn install(node: &RealNode, profile: Profile) -> Result<Startup> {
    Trace::start(&node.guest).await?;
    node.lab.install_chart(values_with_operator_outside(VERSIONS[0])).await?;
    start_operator(node, profile).await?;
    comes_up(node, VERSIONS[0]).await
}

pub(super) async fn upgrade(node: &RealNode, profile: Profile) -> Result<Startup> {
    Trace::start(&node.guest).await?;
    node.lab.upgrade_chart(values_with_operator_outside(VERSIONS[1])).await?;
    // The default driver image is in the operator's environment, so its pod has been replaced.
    start_operator(node, profile).await?;
    node.until("the GPU is withdrawn", async || node.expect_allocatable("0").await).await?;
    comes_up(node, VERSIONS[1]).await
}

async fn comes_up(node: &RealNode, version: &str) -> Result<Startup> {
    node.until("the GPU is allocatable", async || node.expect_allocatable("1").await).await?;
    let allocatable_at = node.guest.now().await?;
    is_whole(node).await?;
    node.expect_loaded(version).await?;
    Startup::measure(node, allocatable_at).await
}

pub(super) async fn is_whole(node: &RealNode) -> Result<()> {
    is_ready_with(node, "1").await
}

pub(super) async fn is_ready_with(node: &RealNode, gpus: &str) -> Result<()> {
    node.until("the stack is ready", async || {
        for app in [TOOLKIT, PLUGIN, VALIDATOR] {
            let pod = node.pod_of(app).await?;
            ensure!(is_ready(&pod), "{app} has {}", pod["status"]);
        }
        let status = policy_status(node).await?;
        ensure!(status["state"] == "ready", "the ClusterPolicy has {status}");
        ensure!(node.object().await?["spec"]["unschedulable"] != true, "the node is cordoned");
        node.expect_allocatable(gpus).await
    })
    .await
}

async fn policy_status(node: &RealNode) -> Result<Value> {
    Ok(node.lab.list("ClusterPolicy", "").await?.pop().context("there is no ClusterPolicy")?["status"].take())
}

/// No component's pod has ever come before the runtime could start it.
pub(super) async fn expect_no_sandbox_error(node: &RealNode) -> Result<()> {
    for event in node.lab.list("Event", "").await? {
        let message = event["message"].as_str().unwrap_or_default();
        ensure!(!message.contains("no runtime for"), "{}: {message}", event["involvedObject"]["name"]);
    }
    Ok(())
}

async fn expect_no_restart(node: &RealNode) -> Result<()> {
    for app in [TOOLKIT, PLUGIN, VALIDATOR] {
        let status = node.pod_of(app).await?["status"].take();
        let lists = [&status["initContainerStatuses"], &status["containerStatuses"]];
        let mut containers = lists.into_iter().filter_map(Value::as_array).flatten();
        ensure!(containers.all(|container| container["restartCount"] == 0), "{app} has {status}");
    }
    Ok(())
}

async fn first_install(node: &RealNode, profile: Profile) -> Result<String> {
    let startup = install(node, profile).await?;
    expect_no_sandbox_error(node).await?;
    expect_no_restart(node).await?;
    node.expect("readlink /dev/char/195:255", "/run/nvidia/driver/dev/nvidiactl").await?;
    let roots = node.guest.shell(&format!("xargs <{VALIDATIONS}/driver-ready")).await?;
    let checks = node.log(&node.pod_of(VALIDATOR).await?, "cuda-validation").await?;
    Ok(format!("driver-ready: {roots}\n{}\n{startup}", without_times(&checks)))
}

async fn gpu_pod(node: &RealNode) -> Result<String> {
    let output = workload::nvidia_smi(node, "before-upgrade", VERSIONS[0]).await?;
    expect_no_gpu(node, "no-gpu", json!({"containers": [workload::container(SHOW_GPU, 0)]})).await?;
    Ok(output)
}

async fn expect_no_gpu(node: &RealNode, name: &str, spec: Value) -> Result<()> {
    let output = workload::run_to_end(node, name, spec).await?;
    ensure!(output == "/dev/nvidia*", "{name} has asked for no GPU, and has {output:?}");
    Ok(())
}

/// Only NVIDIA's runtime reads the variable. The privileged pod shows that it is there to be read.
async fn greedy_image(node: &RealNode) -> Result<String> {
    let spec = |script: &str, class: Option<&str>, privileged: bool| {
        let mut container = workload::container(script, 0);
        container["image"] = image_name(GREEDY_WORKLOAD).into();
        container["securityContext"] = json!({"privileged": privileged});
        json!({"runtimeClassName": class, "containers": [container]})
    };
    expect_no_gpu(node, "greedy", spec(SHOW_GPU, None, false)).await?;
    expect_no_gpu(node, "greedy-with-class", spec(SHOW_GPU, Some("nvidia"), false)).await?;
    let privileged = spec(&workload::use_gpu(), Some("nvidia"), true);
    workload::expect_gpu(node, &workload::run_to_end(node, "privileged", privileged).await?, VERSIONS[0])?;
    Ok("with the RuntimeClass or without; a privileged pod does get it".into())
}

async fn lost_device(node: &RealNode) -> Result<String> {
    let (device, uid) = ("/dev/nvidia0", node.pod_of(VALIDATOR).await?["metadata"]["uid"].take());
    node.guest.shell(&format!("cd /run/nvidia/driver && mv .{device} dev/lost")).await?;
    let is_named = async || {
        let (pod, status) = (node.pod_of(VALIDATOR).await?, policy_status(node).await?);
        let container = container_status(&pod, VALIDATOR);
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        let condition = conditions.find(|condition| condition["type"] == DRIVER_USABLE);
        let cause = condition.and_then(|condition| condition["message"].as_str()).unwrap_or_default();
        let is_waiting = container["state"]["running"].is_object() && !is_ready(&pod);
        ensure!(is_waiting && cause.contains(device), "the validator has {}", pod["status"]);
        ensure!(status["blockers"].to_string().contains(device), "the ClusterPolicy has {status}");
        Ok(format!("the pod: {}\nthe ClusterPolicy: {}", cause.trim(), status["blockers"]))
    };
    let cause = node.until("the validator is unready, and the cause is named", is_named).await?;

    node.guest.shell(&format!("cd /run/nvidia/driver && mv dev/lost .{device}")).await?;
    is_whole(node).await?;
    ensure!(node.pod_of(VALIDATOR).await?["metadata"]["uid"] == uid, "it took a new pod");
    Ok(cause)
}

async fn upgrade_under_job(node: &RealNode, profile: Profile) -> Result<String> {
    let job = workload::start_gpu_job(node, "through-upgrade").await?;
    let startup = upgrade(node, profile).await?;
    node.is_gone(&job).await?;
    let output = workload::nvidia_smi(node, "after-upgrade", VERSIONS[1]).await?;
    expect_no_sandbox_error(node).await?;
    expect_no_restart(node).await?;
    Ok(format!("{output}\n{startup}"))
}

/// Leaves the node without a validator.
async fn sigterm(node: &RealNode) -> Result<String> {
    let pod = node.pod_of(VALIDATOR).await?;
    node.lab.label_node(NODE, json!({deploy::OPERATOR_VALIDATOR: "false"})).await?;
    obeys_sigterm(node, &pod, VALIDATOR).await
}

/// A process that outlasts its grace period is killed, and never calls `exit`.
async fn obeys_sigterm(node: &RealNode, pod: &Value, container: &str) -> Result<String> {
    let name = pod["metadata"]["name"].as_str().unwrap_or_default();
    node.until(&format!("{name} has gone"), async || node.is_gone(name).await).await?;
    let trace = Trace::read(&node.guest).await?;
    let process = trace.main_process(pod, container)?;
    let signalled = process.terminated.with_context(|| format!("{container} got no SIGTERM"))?;
    let (ended, _) = process.exit.with_context(|| format!("{container} had to be killed"))?;
    Ok(format!("{container} ended {} ms after SIGTERM", ended.duration_since(signalled).as_millis()))
}

/// With no validator to correct them, the files of the driver before the upgrade are put back.
async fn stale_file(node: &RealNode) -> Result<String> {
    node.guest.shell(&format!("tar -xf /tmp/stale.tar -C {VALIDATIONS}")).await?;
    let old = node.pod_of(PLUGIN).await?["metadata"].take();
    node.lab.delete("Pod", old["name"].as_str().unwrap_or_default()).await?;
    let is_waiting = async || {
        let pod = node.pod_of(PLUGIN).await?;
        let is_running = container_status(&pod, WAITS_FOR_TOOLKIT)["state"]["running"].is_object();
        ensure!(pod["metadata"]["uid"] != old["uid"] && is_running, "it has {}", pod["status"]);
        let log = node.log(&pod, WAITS_FOR_TOOLKIT).await?;
        ensure!(log.contains("the driver was replaced"), "it logs {log:?}");
        node.expect_allocatable("0").await?;
        Ok((pod, without_times(&log)))
    };
    let (pod, log) = node.until("the new plugin pod waits", is_waiting).await?;
    node.guest.shell(&format!("test -e {VALIDATIONS}/toolkit-ready && ! pidof nvidia-device-plugin")).await?;

    node.lab.delete("Pod", pod["metadata"]["name"].as_str().unwrap_or_default()).await?;
    let ending = obeys_sigterm(node, &pod, WAITS_FOR_TOOLKIT).await?;
    node.lab.label_node(NODE, json!({deploy::OPERATOR_VALIDATOR: "true"})).await?;
    is_whole(node).await?;
    Ok(format!("{log}\n{ending}\nwith a validator again, the plugin starts"))
}
