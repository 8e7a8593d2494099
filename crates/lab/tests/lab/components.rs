//! The order in which components start on a simulated node, and what the node then offers.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, Pods, is_ready};
use serde_json::{Value, json};

const TOOLKIT: &str = "nvidia-container-toolkit-daemonset";
const PLUGIN: &str = "nvidia-device-plugin-daemonset";
const VALIDATOR: &str = "nvidia-operator-validator";
const DRA_PLUGIN: &str = "nvidia-dra-driver-kubelet-plugin";

#[tokio::test]
async fn components_start_in_order_and_gpus_follow_their_plugins() -> Result<()> {
    let lab = Lab::builder().without_crds().without_manager().start().await?;
    lab.set_stop_delay(Duration::ZERO);
    a_device_plugin_offers_gpus(&lab).await?;
    if lab.has_dra() {
        a_dra_plugin_publishes_gpus_and_lets_claims_end(&lab).await?;
    }
    Ok(())
}

async fn add_pod(lab: &Lab, node: &str, app: &str, init: &[&str]) -> Result<String> {
    let container = |name: &&str| json!({"name": name, "image": format!("registry.example/{name}:v1")});
    let init: Value = init.iter().map(container).collect();
    let name = format!("{app}-{node}");
    let spec = json!({"nodeName": node, "initContainers": init, "containers": [container(&app)]});
    let metadata = json!({"name": name, "labels": {"app": app}});
    lab.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await?;
    Ok(name)
}

/// Waits until the pod is `ready`, `unready`, or runs the init container of this name.
async fn until(lab: &Lab, pod: &str, expected: &str) -> Result<()> {
    lab.eventually(&format!("{pod} is at {expected}"), || async {
        let pod = lab.get("Pod", pod).await?;
        let mut init = pod["status"]["initContainerStatuses"].as_array().into_iter().flatten();
        let found = match init.find(|container| container["state"]["running"].is_object()) {
            Some(container) => container["name"].as_str(),
            None if is_ready(&pod) => Some("ready"),
            None => (pod["status"]["phase"] == "Running").then_some("unready"),
        };
        ensure!(found == Some(expected), "{}", pod["status"]);
        Ok(())
    })
    .await
}

async fn until_allocatable(lab: &Lab, count: u32) -> Result<()> {
    lab.eventually(&format!("{count} GPUs are allocatable"), || async {
        ensure!(lab.allocatable_gpus("gpu").await? == count);
        Ok(())
    })
    .await
}

async fn a_device_plugin_offers_gpus(lab: &Lab) -> Result<()> {
    lab.add_node(NodeSpec::new("gpu").needs_plugin()).await?;
    let slow_toolkit = lab.hold_unready(Pods::toolkits());
    let broken_plugin = lab.crash_loop(PLUGIN, 3);
    let toolkit = add_pod(lab, "gpu", TOOLKIT, &["driver-validation"]).await?;
    let plugin = add_pod(lab, "gpu", PLUGIN, &["toolkit-validation"]).await?;
    let checks = ["driver-validation", "toolkit-validation", "plugin-validation"];
    let validator = add_pod(lab, "gpu", VALIDATOR, &checks).await?;
    until(lab, &toolkit, "driver-validation").await?;
    until(lab, &validator, "driver-validation").await?;

    let driver = add_pod(lab, "gpu", "driver", &["k8s-driver-manager"]).await?;
    until(lab, &toolkit, "unready").await?;
    until(lab, &validator, "toolkit-validation").await?;
    until(lab, &plugin, "toolkit-validation").await?;

    lab.release(slow_toolkit);
    until(lab, &validator, "plugin-validation").await?;
    assert_eq!(lab.allocatable_gpus("gpu").await?, 0);

    lab.release(broken_plugin);
    until(lab, &validator, "ready").await?;
    lab.run_job(GpuJob::scheduled_on("gpu")).await?;

    // Only the validator looks at the driver again.
    lab.delete("Pod", &driver).await?;
    until(lab, &validator, "unready").await?;
    until(lab, &plugin, "ready").await?;
    until_allocatable(lab, 8).await?;
    lab.delete("Pod", &plugin).await?;
    until_allocatable(lab, 0).await
}

async fn a_dra_plugin_publishes_gpus_and_lets_claims_end(lab: &Lab) -> Result<()> {
    let expression = "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'";
    lab.create(json!({
        "apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "gpu.nvidia.com"},
        "spec": {"selectors": [{"cel": {"expression": expression}}]},
    }))
    .await?;
    lab.add_claim_template().await?;
    let node = |name| NodeSpec::new(name).needs_plugin().host_driver("580.1").gpus(1);
    lab.add_nodes([node("dra"), node("mig").mig_only()]).await?;
    let published = |expected: &'static [&str]| {
        lab.eventually("the slices follow the plugins", move || async move {
            let slices = lab.list("ResourceSlice", "").await?;
            let kind = |slice: &Value| slice["spec"]["devices"][0]["attributes"]["type"]["string"].clone();
            let kinds: Vec<_> = slices.iter().map(kind).collect();
            ensure!(kinds == expected, "{kinds:?}");
            Ok(())
        })
    };
    add_pod(lab, "mig", DRA_PLUGIN, &["driver-validation"]).await?;
    add_pod(lab, "dra", DRA_PLUGIN, &["driver-validation"]).await?;
    published(&["gpu", "mig"]).await?;
    let job = lab.run_job(GpuJob::scheduled_on("dra").by_claim()).await?;

    let outage = lab.hold_unready(Pods::dra_plugins().on("dra"));
    published(&["mig"]).await?;
    lab.delete("Pod", &job).await?;
    lab.consistently(Duration::from_millis(500), "the pod with a claim stays", || async {
        ensure!(lab.get("Pod", &job).await?["status"]["phase"] == "Running");
        Ok(())
    })
    .await?;
    lab.release(outage);
    lab.eventually("its claim is gone", || async {
        ensure!(lab.list("ResourceClaim", "").await?.is_empty());
        Ok(())
    })
    .await
}
