//! The chart with an old values file, on an API server that guards the critical priority classes as GKE's does.

use anyhow::{Result, ensure};
use gpu_driver_lab::{Lab, NAMESPACE};
use serde_json::json;

#[tokio::test]
async fn leftover_values_install_and_critical_pods_are_admitted() -> Result<()> {
    let classes = ["system-node-critical", "system-cluster-critical"];
    let limited = json!({"resource": "pods", "matchScopes": [{"scopeName": "PriorityClass", "operator": "In", "values": classes}]});
    let version = "apiserver.config.k8s.io/v1";
    let quota =
        json!({"apiVersion": version, "kind": "ResourceQuotaConfiguration", "limitedResources": [limited]});
    let plugins = json!([{"name": "ResourceQuota", "configuration": quota}]);
    let admission = tempfile::NamedTempFile::new()?;
    std::fs::write(
        &admission,
        json!({"apiVersion": version, "kind": "AdmissionConfiguration", "plugins": plugins}).to_string(),
    )?;
    let flag = format!("--admission-control-config-file={}", admission.path().display());
    let lab = Lab::builder().api_server_arg(&flag).start().await?;

    let pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "critical", "namespace": NAMESPACE},
        "spec": {"priorityClassName": classes[0], "containers": [{"name": "a", "image": "a"}]},
    });
    lab.eventually("the pod is refused for want of a quota", || async {
        let answer = format!("{:?}", lab.create(pod.clone()).await);
        ensure!(answer.contains("insufficient quota"), "{answer}");
        Ok(())
    })
    .await?;

    let old = json!({"old": 1});
    let mut values = json!({
        "operator": {"upgradeCRD": false, "logging": old},
        "daemonsets": {"rollingUpdate": old, "tolerations": [{"operator": "Exists", "old": 1}]},
        "vgpuManager": {"kernelModuleConfig": old, "resources": old},
        "driver": {
            "repoConfig": {"configMapName": "mirror", "destinationDir": "/etc/apt/sources.list.d"},
            "rdma": old, "startupProbe": old, "certConfig": old, "licensingConfig": old, "virtualTopology": old,
            "env": [{"name": "A", "value": "b", "old": 1}],
            "upgradePolicy": {"old": 1, "drain": old, "gpuPodDeletion": old, "waitForCompletion": old},
        },
    });
    let notes = lab.install_chart(values.clone()).await?;
    ensure!(notes.contains("  - driver.repoConfig.destinationDir\n"), "{notes}");
    assert_eq!(notes.matches(".old\n").count(), values.to_string().matches("\"old\"").count(), "{notes}");
    assert_eq!(lab.get("NVIDIADriver", "default").await?["spec"]["repoConfig"], json!({"name": "mirror"}));
    lab.eventually("the pod is admitted", || lab.create(pod.clone())).await?;

    values["driver"]["nvidiaDriverCRD"] = json!({"enabled": false});
    lab.upgrade_chart(values).await.map(drop)
}
