//! From the chart to a pod that runs `nvidia-smi`, through the real validator and launcher.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys::{self, deploy};
use gpu_driver_lab::{CONTROL_PLANE_NODE, GpuJob, OPERATOR, OperatorOptions, WORKLOAD_NAMESPACE, is_ready};
use serde_json::{Value, json};

use super::{chart_values, step};
use crate::image::{Profile, compile};
use crate::node_test::disk::image_name;
use crate::node_test::node::{RealNode, container_status, without_times};
use crate::node_test::startup::{PLUGIN, TOOLKIT, VALIDATOR, WAITS_FOR_TOOLKIT};
use crate::node_test::trace::Trace;
use crate::node_test::{DRIVER_VERSIONS as VERSIONS, NODE, Startup};

const VALIDATIONS: &str = "/run/nvidia/validations";
/// The ready file that operands wait for, and what ties it to a driver.
const TOOLKIT_READY: &str = "toolkit-ready .toolkit.json";

pub(super) async fn run(node: &RealNode, profile: Profile) -> Result<()> {
    step("the chart's stack comes up, in order", first_install(node, profile)).await?;
    step("a pod that asks for a GPU runs nvidia-smi; another cannot", gpu_pod(node)).await?;
    step("the validator is unready while a device node is gone", lost_device(node)).await?;
    node.guest.shell(&format!("tar -cf /tmp/stale.tar -C {VALIDATIONS} {TOOLKIT_READY}")).await?;
    step("after an upgrade under a job, a pod has the new driver", upgrade_under_job(node, profile)).await?;
    step("the validator ends at once on SIGTERM", sigterm(node)).await?;
    step("a stale ready file starts nothing", stale_file(node)).await
}

pub(super) async fn install(node: &RealNode, profile: Profile) -> Result<Startup> {
    Trace::start(&node.guest).await?;
    node.lab.install_chart(values(VERSIONS[0])).await?;
    start_operator(node, profile).await?;
    comes_up(node, VERSIONS[0]).await
}

pub(super) async fn upgrade(node: &RealNode, profile: Profile) -> Result<Startup> {
    Trace::start(&node.guest).await?;
    node.lab.upgrade_chart(values(VERSIONS[1])).await?;
    // The default driver image is in the operator's environment, so its pod has been replaced.
    start_operator(node, profile).await?;
    node.until("the GPU is withdrawn", async || node.expect_allocatable("0").await).await?;
    comes_up(node, VERSIONS[1]).await
}

async fn start_operator(node: &RealNode, profile: Profile) -> Result<()> {
    let operator = compile(&[OPERATOR], profile)?.pop().context("cargo built no operator")?;
    node.lab.start_operator(operator, OperatorOptions::default()).await.map(drop)
}

/// The operator runs outside the guest, as it would on a control plane node, and takes none of the guest's time.
fn values(driver_version: &str) -> Value {
    let mut values = chart_values(driver_version);
    values["operator"]["nodeSelector"] = json!({keys::HOSTNAME: CONTROL_PLANE_NODE});
    values
}

async fn comes_up(node: &RealNode, version: &str) -> Result<Startup> {
    node.until("the GPU is allocatable", async || node.expect_allocatable("1").await).await?;
    let allocatable_at = node.guest.now().await?;
    is_whole(node).await?;
    node.expect_loaded(version).await?;
    Startup::measure(node, allocatable_at).await
}

async fn is_whole(node: &RealNode) -> Result<()> {
    node.until("the stack is ready", async || {
        for app in [TOOLKIT, PLUGIN, VALIDATOR] {
            let pod = node.pod_of(app).await?;
            ensure!(is_ready(&pod), "{app} has {}", pod["status"]);
        }
        let status = policy_status(node).await?;
        ensure!(status["state"] == "ready", "the ClusterPolicy has {status}");
        ensure!(node.object().await?["spec"]["unschedulable"] != true, "the node is cordoned");
        node.expect_allocatable("1").await
    })
    .await
}

async fn policy_status(node: &RealNode) -> Result<Value> {
    Ok(node.lab.list("ClusterPolicy", "").await?.pop().context("there is no ClusterPolicy")?["status"].take())
}

/// No component's pod came before the runtime could start it. That holds only for a node that joins:
/// driver-manager lets the components back all at once.
async fn expect_no_sandbox_error(node: &RealNode) -> Result<()> {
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
    let output = nvidia_smi(node, "before-upgrade", VERSIONS[0]).await?;
    let without = run_to_end(node, "no-gpu", 0).await?;
    ensure!(without.contains("nvidia-smi: not found"), "a pod without a GPU prints {without:?}");
    Ok(output)
}

async fn nvidia_smi(node: &RealNode, name: &str, version: &str) -> Result<String> {
    let output = run_to_end(node, name, 1).await?;
    ensure!(output.starts_with(&format!("Driver Version: {version}\n")), "the pod prints {output:?}");
    Ok(output)
}

/// A pod as a user writes it: unprivileged, with no RuntimeClass, and placed by the scheduler.
async fn run_to_end(node: &RealNode, name: &str, gpus: u8) -> Result<String> {
    let spec = json!({"restartPolicy": "Never", "containers": [workload("nvidia-smi", gpus)]});
    let metadata = json!({"name": name, "namespace": WORKLOAD_NAMESPACE});
    node.lab.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await?;
    let has_ended = async || {
        let pod = node.lab.get("Pod", &format!("{WORKLOAD_NAMESPACE}/{name}")).await?;
        ensure!(matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed")), "{}", pod["status"]);
        Ok(pod)
    };
    let pod = node.until(&format!("{name} has ended"), has_ended).await?;
    node.log(&pod, "main").await.with_context(|| pod["status"].to_string())
}

/// Its image has nothing of the driver.
fn workload(script: &str, gpus: u8) -> Value {
    json!({
        "name": "main", "image": image_name("workload"), "command": ["sh", "-c", script],
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
    })
}

async fn lost_device(node: &RealNode) -> Result<String> {
    let (device, uid) = ("/dev/nvidia0", node.pod_of(VALIDATOR).await?["metadata"]["uid"].take());
    node.guest.shell(&format!("rm /run/nvidia/driver{device}")).await?;
    let is_named = async || {
        let (pod, status) = (node.pod_of(VALIDATOR).await?, policy_status(node).await?);
        let container = container_status(&pod, VALIDATOR);
        let cause = container["lastState"]["terminated"]["message"].as_str().unwrap_or_default();
        let is_waiting = container["state"]["running"].is_object() && !is_ready(&pod);
        ensure!(is_waiting && cause.contains(device), "the validator has {container}");
        ensure!(status["blockers"].to_string().contains(device), "the ClusterPolicy has {status}");
        Ok(format!("the pod: {}\nthe ClusterPolicy: {}", cause.trim(), status["blockers"]))
    };
    let cause = node.until("the validator is unready, and the cause is named", is_named).await?;

    node.guest.shell("chroot /run/nvidia/driver add-device nvidia0").await?;
    is_whole(node).await?;
    ensure!(node.pod_of(VALIDATOR).await?["metadata"]["uid"] == uid, "it took a new pod");
    Ok(cause)
}

async fn upgrade_under_job(node: &RealNode, profile: Profile) -> Result<String> {
    let containers = json!([workload("exec 3</dev/nvidia-uvm; exec sleep 86400", 1)]);
    let job = GpuJob::on(NODE).spec_field("terminationGracePeriodSeconds", json!(1));
    let job = node.lab.run_job(job.spec_field("containers", containers)).await?;
    node.until("the job holds the device", async || node.expect_job_holds_device().await).await?;

    let startup = upgrade(node, profile).await?;
    node.is_gone(&job).await?;
    expect_no_restart(node).await?;
    Ok(format!("{}\n{startup}", nvidia_smi(node, "after-upgrade", VERSIONS[1]).await?))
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
