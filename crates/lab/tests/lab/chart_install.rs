//! The chart on the real API server, with no operator running.

use anyhow::{Result, ensure};
use gpu_driver_lab::{Lab, OPERATOR, chart_folder, reference_folder};
use serde_json::{Value, json};

use crate::chart_components::{for_both_kinds, junk};
use crate::chart_values::policy_additions;

async fn generations(lab: &Lab) -> Result<Vec<Value>> {
    let mut generations = Vec::new();
    for (kind, name) in [
        ("Deployment", OPERATOR),
        ("PodDisruptionBudget", OPERATOR),
        ("ClusterPolicy", "cluster-policy"),
        ("GPUCluster", "gpu-cluster"),
        ("NVIDIADriver", "default"),
    ] {
        generations.push(lab.get(kind, name).await?["metadata"]["generation"].take());
    }
    Ok(generations)
}

#[tokio::test]
async fn it_installs_on_an_empty_cluster_shows_no_drift_and_uninstalls() -> Result<()> {
    let lab = Lab::builder().without_crds().start().await?;
    let values = json!({
        "operator": {"replicas": 2}, "gpuCluster": {"deployCR": true}, "hostPaths": {"rootFS": "/host"},
        "gds": {"enabled": true}, "gdrcopy": {"enabled": true},
        "driver": {"osTag": "rhel9", "startupTaint": "example.com/no-driver", "upgradePolicy": policy_additions()},
    });
    lab.install_chart(values.clone()).await?;
    assert_eq!(lab.get("NVIDIADriver", "default").await?["spec"]["upgradePolicy"]["onFailure"], "Rollback");

    let installed = generations(&lab).await?;
    lab.upgrade_chart(values.clone()).await?;
    assert_eq!(generations(&lab).await?, installed);
    let manifest = lab.folder().join("manifest.yaml").to_string_lossy().into_owned();
    std::fs::write(&manifest, lab.helm(&["get", "manifest", OPERATOR]).await?)?;
    lab.kubectl(&["apply", "--server-side", "--field-manager=gitops", "--filename", &manifest]).await?;
    assert_eq!(generations(&lab).await?, installed);

    lab.uninstall_chart().await?;
    for kind in
        ["ClusterRole", "ClusterRoleBinding", "Role", "ServiceAccount", "Job", "Deployment", "ClusterPolicy"]
    {
        let left = lab.list(kind, &format!("app.kubernetes.io/instance={OPERATOR}")).await?;
        assert_eq!(left, [] as [Value; 0], "{kind}");
    }
    assert_eq!(lab.find("NVIDIADriver", "default").await?, None);
    Ok(())
}

#[tokio::test]
async fn the_cluster_policy_is_admitted_with_every_driver_option_and_with_unfit_components() -> Result<()> {
    let lab = Lab::start().await?;
    let driver = json!({
        "nvidiaDriverCRD": {"enabled": false}, "osTag": "rhel9", "startupTaint": "example.com/no-driver",
        "upgradePolicy": policy_additions(), "secretEnv": "env", "repoConfig": {"configMapName": "repos"},
        "certConfig": {"name": "certs"}, "kernelModuleConfig": {"name": "modules"},
        "virtualTopology": {"config": "topology"}, "licensingConfig": {"configMapName": "licence"},
    });
    lab.install_chart(json!({"driver": driver, "operator": {"upgradeCRD": false}})).await?;
    let stored = lab.get("ClusterPolicy", "cluster-policy").await?;
    assert_eq!(stored["spec"]["driver"]["upgradePolicy"]["canary"], policy_additions()["canary"]);
    assert_eq!(stored["spec"]["driver"]["certConfig"]["name"], "certs");

    // Unfit values may not stop an upgrade. A ConfigMap that someone else made does, if the values would change it.
    lab.kubectl(&["create", "configmap", "theirs", "--from-literal=a=kept"]).await?;
    let mut values = for_both_kinds(junk());
    values["operator"]["upgradeCRD"] = false.into();
    values["migManager"] = json!({"config": {"create": true, "name": "theirs", "data": {"a": "lost"}}});
    values["dcgmExporter"]["config"] = json!({"create": true, "name": "ours", "data": "first"});
    let refusal = format!("{:#}", lab.upgrade_chart(values.clone()).await.unwrap_err());
    assert!(refusal.contains("the ConfigMap theirs exists"), "{refusal}");
    values["migManager"]["config"]["data"]["a"] = "kept".into();
    lab.upgrade_chart(values.clone()).await?;
    assert_eq!(lab.get("ConfigMap", "theirs").await?["data"]["a"], "kept");
    values["dcgmExporter"]["config"]["data"] = "second".into();
    lab.upgrade_chart(values).await?;
    assert_eq!(lab.get("ConfigMap", "ours").await?["data"]["dcgm-metrics.csv"], "second");
    Ok(())
}

#[tokio::test]
async fn a_failing_hook_fails_the_install() -> Result<()> {
    let lab = Lab::start().await?;
    let container = json!({"name": "hook", "image": "hook", "command": ["/usr/bin/no-such-program"]});
    let hook = json!({
        "apiVersion": "batch/v1", "kind": "Job",
        "metadata": {"name": "broken", "annotations": {"helm.sh/hook": "pre-install"}},
        "spec": {"template": {"spec": {"restartPolicy": "Never", "containers": [container]}}},
    });
    let error = lab.install_chart(json!({"operator": {"upgradeCRD": false}, "extraObjects": [hook]})).await;
    assert!(format!("{:#}", error.unwrap_err()).contains("failed pre-install"));
    assert!(lab.get("Job", "broken").await?["status"].to_string().contains("no-such-program is not built"));
    Ok(())
}

#[tokio::test]
async fn the_crd_hook_may_create_our_crds_and_no_others() -> Result<()> {
    let lab = Lab::builder().without_crds().start().await?;
    let chart = chart_folder();
    let template = ["template", &chart.to_string_lossy(), "--show-only=templates/hook-apply-crds.yaml"];
    for object in gpu_driver_lab::parse_yaml(&lab.helm(&template).await?)? {
        if object["kind"] != "Job" {
            lab.apply(object).await?;
        }
    }
    let kubeconfig = lab.kubeconfig_for("gpu-driver-operator-apply-crds").await?;
    let apply = async |crd: &std::path::Path| {
        let (kubeconfig, crd) = (kubeconfig.to_string_lossy(), crd.to_string_lossy());
        lab.kubectl(&["apply", "--server-side", "--validate=false", "--kubeconfig", &kubeconfig, "-f", &crd])
            .await
    };
    let ours = chart.join("crds/gpuclusters.yaml");
    lab.eventually("the hook's account creates our CRD", || apply(&ours)).await?;

    let other = lab.folder().join("other.yaml");
    std::fs::write(&other, std::fs::read_to_string(ours)?.replace("nvidia.com", "example.com"))?;
    assert!(apply(&other).await.unwrap_err().to_string().contains("forbidden"));
    Ok(())
}

#[tokio::test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
async fn nvidias_values_file_installs_unchanged() -> Result<()> {
    let reference = reference_folder()?;
    let lab = Lab::builder().without_crds().start().await?;
    let (chart, values) = (chart_folder(), reference.join("samples/values.yaml"));
    let output =
        lab.helm(&["install", "gpu", &chart.to_string_lossy(), "-f", &values.to_string_lossy()]).await?;
    for unused in ["kataManager", "validator.image", "node-feature-discovery"] {
        assert!(output.contains(&format!("  - {unused}\n")), "{output}");
    }
    assert!(!output.contains("  - toolkit") && !output.contains("  - devicePlugin"), "{output}");
    let driver = lab.get("ClusterPolicy", "cluster-policy").await?["spec"]["driver"].take();
    assert_eq!((&driver["useNvidiaDriverCRD"], &driver["version"]), (&json!(false), &json!("595.91.07")));
    Ok(())
}

#[tokio::test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
async fn the_resources_are_valid_under_nvidias_crds() -> Result<()> {
    let reference = reference_folder()?;
    let lab = Lab::builder().crd_folder(reference.join("crds")).start().await?;
    // Helm applies server-side, which refuses a field that the schema lacks.
    let mut values = json!({"operator": {"upgradeCRD": false}, "gpuCluster": {"deployCR": true}, "gds": {"enabled": true}});
    lab.install_chart(values.clone()).await?;
    assert_eq!(lab.get("NVIDIADriver", "default").await?["spec"]["gds"]["enabled"], true);

    values["driver"] = json!({"nvidiaDriverCRD": {"enabled": false}});
    lab.upgrade_chart(values).await?;
    ensure!(lab.get("ClusterPolicy", "cluster-policy").await?["spec"]["driver"]["image"] == "driver");
    Ok(())
}
