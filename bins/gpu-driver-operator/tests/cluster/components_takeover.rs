//! Adopting the components that NVIDIA's operator is running.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NodeSpec, OperatorOptions, is_ready, reference_folder};
use serde_json::{Value, json};

use crate::components::{changed_since, is_gone, line, nothing_restarts, pods};
use crate::support::*;

/// Recreates what NVIDIA's operator made of one case, with a driver on the hosts. Returns its resource.
async fn restore<'a>(lab: &'a Lab, case: &str) -> Result<Group<'a>> {
    let file = reference_folder()?.join(format!("{case}.json"));
    let case: Value = serde_json::from_str(&std::fs::read_to_string(file)?)?;
    let mut resource = case["resources"][0].clone();
    resource["metadata"]["uid"].take();
    let kind = if resource["kind"] == "GPUCluster" { "GPUCluster" } else { "ClusterPolicy" };
    if kind == "GPUCluster" {
        resource["metadata"]["finalizers"] = json!([keys::REFERENCE_FINALIZER]);
        lab.patch("Namespace", "gpu-operator", json!({"metadata": {"labels": {keys::ADMIN_ACCESS: "true"}}}))
            .await?;
    } else {
        resource["spec"]["driver"] = json!({"enabled": false});
        resource["spec"]["vgpuManager"] = json!({"enabled": false});
    }
    let resource = lab.create(resource).await?;
    let name = text(&resource["metadata"]["name"]);
    lab.patch_status(kind, name, json!({"state": "ready"})).await?;

    for (name, data) in case["configMaps"].as_object().into_iter().flatten() {
        lab.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}))
            .await?;
    }
    // The recorded admission policy has no expressions, and the lab has no Prometheus.
    let left_out = ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding", "ServiceMonitor"];
    let objects = items(&case["objects"]).iter().filter(|it| !left_out.contains(&text(&it["kind"])));
    let is_component = |name: &Value| name != "nvidia-vgpu-manager-daemonset";
    let daemon_sets = items(&case["daemonSets"]).iter().filter(|it| is_component(&it["metadata"]["name"]));
    for mut object in objects.chain(daemon_sets).cloned() {
        object["metadata"]["ownerReferences"][0]["uid"] = resource["metadata"]["uid"].clone();
        lab.create(object).await?;
    }
    let mut nodes = Vec::new();
    for node in items(&case["nodes"]) {
        let labels = node["labels"].as_object().into_iter().flatten();
        let spec = NodeSpec::new(text(&node["name"])).runtime(text(&node["containerRuntimeVersion"]));
        let spec = labels.fold(spec, |spec, (key, value)| spec.label(key, text(value)));
        nodes.extend(lab.add_nodes([spec.needs_plugin().host_driver(OLD)]).await?);
    }
    let expected: usize = items(&case["nodes"])
        .iter()
        .flat_map(|node| items(&node["daemonSets"]))
        .filter(|it| is_component(it))
        .count();
    let all_run = || async {
        let pods = pods(lab).await?;
        let of_daemon_sets =
            pods.values().filter(|pod| pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet");
        verify!(of_daemon_sets.count() == expected && pods.values().all(is_ready), "{:?}", pods.keys())
    };
    lab.eventually("NVIDIA's components run", all_run).await?;
    Ok(Group::of(lab, kind, name, &nodes))
}

async fn adopts(lab: &Lab, resource: &Group<'_>) -> Result<gpu_driver_lab::Operator> {
    let before = pods(lab).await?;
    let operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    resource.ready().await?;
    let all_ours = || async {
        let all = lab.list("DaemonSet", "").await?;
        verify!(all.iter().all(|it| it["metadata"]["labels"][keys::MANAGED.0] == keys::MANAGED.1))
    };
    lab.eventually("every DaemonSet is adopted", all_ours).await?;
    nothing_restarts(lab, &before).await?;

    resource
        .set(json!({"dcgmExporter": {"version": "newer"}, "daemonsets": {"updateStrategy": "RollingUpdate"}}))
        .await?;
    let updated = resource.ready().await?;
    ensure!(line(&updated, "dcgmExporter")["updated"].as_i64() > Some(0));
    let changed = changed_since(lab, &before).await?;
    ensure!(changed.len() == 1 && changed[0].starts_with("nvidia-dcgm-exporter"), "{changed:?}");
    Ok(operator)
}

#[tokio::test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
async fn nvidias_components_are_adopted_in_silence_and_then_managed() -> Result<()> {
    let lab = Lab::start().await?;
    lab.install_chart(no_resources()).await?;
    let policy = restore(&lab, "stack/clusterpolicy-options").await?;
    adopts(&lab, &policy).await?.terminate().await;
    if !lab.has_dra() {
        return Ok(());
    }
    lab.delete("ClusterPolicy", "cluster-policy").await?;
    for node in &policy.nodes {
        lab.remove_node(node).await?;
    }
    lab.eventually("its pods are gone", || async { verify!(lab.list("DaemonSet", "").await?.is_empty()) })
        .await?;
    for pod in lab.list("Pod", "app").await? {
        lab.kubectl(&["delete", "pod", text(&pod["metadata"]["name"]), "--force", "--ignore-not-found"])
            .await?;
    }

    let cluster = restore(&lab, "stack/gpucluster-options").await?;
    let _operator = adopts(&lab, &cluster).await?;
    ensure!(cluster.ready().await?["metadata"]["finalizers"] == json!([keys::FINALIZER]));
    lab.delete("GPUCluster", "gpu-cluster").await?;
    is_gone(&lab, "GPUCluster", "gpu-cluster").await
}

#[tokio::test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
async fn nvidias_components_for_machines_are_adopted_in_silence() -> Result<()> {
    for case in ["sandbox/clusterpolicy-kubevirt", "sandbox/clusterpolicy-kata"] {
        let lab = Lab::builder().without_manager().start().await?;
        lab.install_chart(no_resources()).await?;
        let policy = restore(&lab, case).await?;
        adopts(&lab, &policy).await?.terminate().await;
    }
    Ok(())
}
