//! The gate, the host root, and what admission accepts.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, condition, read_yaml, reference_folder};
use serde_json::{Value, json};

use crate::support::*;

const UNCONFIGURED: &str = "no ClusterPolicy or GPUCluster object found in the cluster";
const DISABLED: &str = "useNvidiaDriverCRD is not enabled in ClusterPolicy and no GPUCluster exists";

async fn host_root_is(groups: &[Group<'_>], root: &str) -> Result<()> {
    for group in groups {
        let mounted = || async {
            let volumes = group.lab.driver_pod(&group.nodes[0]).await?["spec"]["volumes"].clone();
            verify!(
                items(&volumes)
                    .iter()
                    .any(|volume| volume["name"] == "host-root" && volume["hostPath"]["path"] == root),
                "{volumes}"
            )
        };
        group.lab.eventually(&format!("the host root is {root}"), mounted).await?;
        group.runs(OLD).await?;
    }
    Ok(())
}

async fn gate_is_closed(groups: &[Group<'_>], state: &str, reason: &str, message: &str) -> Result<()> {
    for group in groups {
        let resource = group.reports(state, reason, &[]).await?;
        ensure!(condition(&resource, "Error")["message"] == message);
    }
    Ok(())
}

async fn remove(lab: &Lab, kind: &str, name: &str) -> Result<()> {
    lab.delete(kind, name).await?;
    lab.eventually("it is gone", || async { verify!(lab.find(kind, name).await?.is_none()) }).await
}

#[tokio::test]
async fn every_row_of_the_gate_table_reaches_every_driver() -> Result<()> {
    let cluster = Cluster::on(Lab::start().await?, no_resources()).await?;
    let groups = [
        Group::create(&cluster, "one", 1, json!({})).await?,
        Group::create(&cluster, "two", 1, json!({})).await?,
    ];
    let policy = |delegates: bool, root: &str| {
        cluster_policy(
            json!({"driver": {"useNvidiaDriverCRD": delegates, "enabled": false}, "hostPaths": {"rootFS": root}}),
        )
    };
    gate_is_closed(&groups, "notReady", "NoConfiguration", UNCONFIGURED).await?;
    assert!(groups[0].node(0).await?["metadata"]["labels"][keys::GPU_PRESENT].is_null());

    cluster.create(policy(false, "/policy")).await?;
    gate_is_closed(&groups, "disabled", "Reconciled", DISABLED).await?;
    assert_eq!(cluster.driver_pods().await?, [] as [Value; 0]);

    // A GPUCluster opens the gate beside any ClusterPolicy, whose host root wins.
    cluster.create(gpu_cluster(json!({"hostPaths": {"rootFS": "/cluster"}}))).await?;
    host_root_is(&groups, "/policy").await?;
    assert_eq!(groups[0].node(0).await?["metadata"]["labels"][keys::deploy::DRA_DRIVER], "true");
    remove(&cluster, "ClusterPolicy", "cluster-policy").await?;
    host_root_is(&groups, "/cluster").await?;
    cluster.create(policy(true, "")).await?;
    host_root_is(&groups, "/").await?;

    let uids = groups[0].pod_uids().await?;
    remove(&cluster, "GPUCluster", "gpu-cluster").await?;
    groups[0]
        .node_where(0, "has the policy's labels", |node| {
            node["metadata"]["labels"][keys::deploy::DEVICE_PLUGIN] == "true"
        })
        .await?;
    host_root_is(&groups, "/").await?;

    // A closed gate leaves running drivers alone, whatever their spec says meanwhile.
    remove(&cluster, "ClusterPolicy", "cluster-policy").await?;
    gate_is_closed(&groups, "notReady", "NoConfiguration", UNCONFIGURED).await?;
    groups[0].upgrade().await?;
    cluster.create(policy(false, "")).await?;
    gate_is_closed(&groups, "disabled", "Reconciled", DISABLED).await?;
    groups[0].stays_untouched(&uids).await?;
    remove(&cluster, "ClusterPolicy", "cluster-policy").await?;
    cluster.create(policy(true, "")).await?;
    groups[0].runs(NEW).await.map(drop)
}

#[tokio::test]
async fn admission_defaults_refuses_and_prunes_nothing() -> Result<()> {
    let lab = Lab::start().await?;
    let minimal = json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": {"name": "minimal"}, "spec": {"upgradePolicy": {"drain": {}}}});
    let drain = json!({"enable": false, "force": false, "timeoutSeconds": 300, "deleteEmptyDir": false});
    let policy = json!({"autoUpgrade": true, "maxUnavailable": "25%", "drain": drain});
    let defaulted = json!({"default": false, "driverType": "gpu", "kernelModuleType": "auto", "image": "nvcr.io/nvidia/driver", "upgradePolicy": policy});
    assert_eq!(lab.create(minimal).await?["spec"], defaulted);

    for (spec, message) in [
        (
            json!({"default": true, "nodeSelector": {"a": "b"}}),
            "default NVIDIADriver must not use nodeSelector",
        ),
        (json!({"driverType": "vgpu"}), "driverType is an immutable field."),
        (json!({"usePrecompiled": true}), "usePrecompiled is an immutable field."),
        (json!({"upgradePolicy": {"maxParallelUpgrades": -1}}), "maxParallelUpgrades"),
        (json!({"kernelModuleType": "closed"}), "kernelModuleType"),
    ] {
        let error = lab.patch("NVIDIADriver", "minimal", json!({"spec": spec})).await.unwrap_err();
        assert!(format!("{error:#}").contains(message), "{error:#}");
    }
    lab.patch("NVIDIADriver", "minimal", json!({"spec": {"usePrecompiled": false}})).await?;
    let error =
        lab.create(merged(gpu_cluster(json!({})), json!({"metadata": {"name": "other"}}))).await.unwrap_err();
    assert!(format!("{error:#}").contains("GPUCluster is a singleton"), "{error:#}");
    let spec =
        json!({"toolkit": {"enabled": true, "env": [{"name": "A"}]}, "operator": {"runtimeClass": "nvidia"}});
    let defaults = json!({"toolkit": {"installDir": "/usr/local/nvidia"}});
    assert_eq!(lab.create(cluster_policy(spec.clone())).await?["spec"], merged(spec, defaults));
    Ok(())
}

#[tokio::test]
#[ignore = "needs GPU_DRIVER_REFERENCE"]
async fn nvidias_samples_are_stored_whole() -> Result<()> {
    let reference = reference_folder()?;
    let lab = Lab::start().await?;
    for sample in ["nvidiadriver", "clusterpolicy", "gpucluster"] {
        let file = reference.join(format!("samples/{sample}.yaml"));
        let stored: Value = serde_json::from_str(
            &lab.kubectl(&["apply", "--output=json", "--filename", &file.to_string_lossy()]).await?,
        )?;
        let given = read_yaml(&file)?.remove(0)["spec"].take();
        // The sample's one `null` is dropped by kubectl itself.
        let without_nulls = |spec: Value| merged(spec, json!({"validator": {"plugin": null}}));
        assert_eq!(
            without_nulls(merged(stored["spec"].clone(), given)),
            without_nulls(stored["spec"].clone()),
            "{sample}"
        );
    }
    Ok(())
}
