//! The cluster's age, restores, silent watches and claims.

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use gpu_driver_lab::{GpuJob, Lab, NodeSpec, OwnerReferences, Proxy, is_ready};
use k8s_openapi::api::core::v1::Node;
use kube::config::Kubeconfig;
use kube::{Api, Client, Config};
use serde_json::{Value, json};
use tokio::time::timeout;

const QUIET: Duration = Duration::from_millis(500);

#[tokio::test]
async fn it_has_a_past_that_can_come_back() -> Result<()> {
    let lab = Lab::start().await?;
    lab.add_node(NodeSpec::new("gpu")).await?;
    assert!(revision(&lab.get("Node", "gpu").await?)? > 10_000);
    lab.install_chart(json!({"operator": {"upgradeCRD": false}})).await?;
    watches_go_silent_and_resume(&lab).await?;
    if lab.has_dra() {
        claims_are_made_allocated_and_released(&lab).await?;
    }
    etcd_goes_back_and_pods_follow(&lab).await?;
    a_resource_comes_back_from_a_backup(&lab).await
}

fn revision(object: &Value) -> Result<u64> {
    Ok(object["metadata"]["resourceVersion"].as_str().unwrap_or_default().parse()?)
}

async fn client_through(proxy: &Proxy) -> Result<Client> {
    let kubeconfig = Kubeconfig::read_from(proxy.kubeconfig())?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
    config.proxy_url = None;
    Ok(Client::try_from(config)?)
}

async fn watches_go_silent_and_resume(lab: &Lab) -> Result<()> {
    let proxy = lab.proxy().await?;
    let nodes = Api::<Node>::all(client_through(&proxy).await?);
    let (options, since) = (Default::default(), revision(&lab.get("Node", "gpu").await?)?.to_string());
    let mut old = pin!(nodes.watch(&options, &since).await?);
    proxy.silence_open_watches("nodes");
    lab.set_cordoned("gpu", true).await?;
    pin!(nodes.watch(&options, &since).await?).try_next().await?.context("a new watch works")?;
    assert!(timeout(QUIET, old.try_next()).await.is_err(), "the old one neither speaks nor ends");

    proxy.silence_all_watches("nodes");
    assert!(timeout(QUIET, pin!(nodes.watch(&options, &since).await?).try_next()).await.is_err());
    assert_eq!(nodes.get("gpu").await?.spec.and_then(|spec| spec.unschedulable), Some(true));
    proxy.resume_watches("nodes");
    old.try_next().await?.context("what was held back arrives")?;
    lab.set_cordoned("gpu", false).await
}

async fn claims_are_made_allocated_and_released(lab: &Lab) -> Result<()> {
    lab.add_claim_template().await?;
    lab.publish_gpus("gpu", 1).await?;
    // The second gets the only GPU once the first has given it back.
    for name in ["first", "second"] {
        let job = lab.run_job(GpuJob::scheduled_on("gpu").named(name).by_claim()).await?;
        lab.delete("Pod", &job).await?;
    }
    Ok(())
}

async fn until_gone(lab: &Lab, kind: &str, name: &str) -> Result<()> {
    lab.eventually(&format!("{name} is gone"), || async {
        ensure!(lab.find(kind, name).await?.is_none());
        Ok(())
    })
    .await
}

async fn etcd_goes_back_and_pods_follow(lab: &Lab) -> Result<()> {
    let earlier = lab.run_job(GpuJob::on("gpu").named("earlier")).await?;
    let snapshot = lab.snapshot_etcd()?;
    lab.delete("Pod", &earlier).await?;
    until_gone(lab, "Pod", &earlier).await?;
    let later = lab.run_job(GpuJob::on("gpu").named("later")).await?;

    lab.restore_etcd(&snapshot).await?;
    assert!(lab.find("Pod", &later).await?.is_none() && is_ready(&lab.get("Pod", &earlier).await?));
    lab.delete("Pod", &earlier).await?;
    until_gone(lab, "Pod", &earlier).await
}

async fn a_resource_comes_back_from_a_backup(lab: &Lab) -> Result<()> {
    for (name, owners) in [("stripped", OwnerReferences::Stripped), ("stale", OwnerReferences::Stale)] {
        let metadata =
            json!({"name": name, "annotations": {"kept": "yes"}, "finalizers": ["example.com/drain"]});
        let driver = json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": metadata, "spec": {}});
        let uid = lab.create(driver).await?["metadata"]["uid"].take();
        lab.patch_status("NVIDIADriver", name, json!({"state": "ready"})).await?;
        lab.add_operand(name, "example.com/nowhere").await?;
        let owner =
            json!([{"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "name": name, "uid": uid}]);
        lab.patch("DaemonSet", name, json!({"metadata": {"ownerReferences": owner}})).await?;

        let restored = lab.restore_from_backup("NVIDIADriver", name, owners).await?;
        assert!(restored["metadata"]["uid"] != uid && restored["status"].is_null(), "{restored}");
        assert_eq!(restored["metadata"]["annotations"]["kept"], "yes");
        let expected = if owners == OwnerReferences::Stale { owner } else { Value::Null };
        assert_eq!(lab.get("DaemonSet", name).await?["metadata"]["ownerReferences"], expected);
    }
    lab.start_controllers()?;
    until_gone(lab, "DaemonSet", "stale").await?;
    lab.get("DaemonSet", "stripped").await.map(drop)
}
