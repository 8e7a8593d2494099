//! Installing the CRDs, on a real API server.
#![cfg(test)]

use anyhow::Result;
use gpu_driver_controller::apply_crds;
use gpu_driver_lab::{Lab, status_code};
use serde_json::json;

#[tokio::test]
async fn someone_elses_compute_domains_stay_and_components_are_checked_by_type_only() -> Result<()> {
    let lab = Lab::builder().without_crds().without_manager().start().await?;
    let mut theirs = json!(gpu_driver_api::compute_domain_crds()[0]);
    theirs["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] = json!("Theirs.");
    lab.apply_crds(vec![theirs]).await?;
    let find = |plural: &'static str| {
        let lab = &lab;
        async move { lab.get("CustomResourceDefinition", &format!("{plural}.resource.nvidia.com")).await }
    };
    let before = find("computedomains").await?;

    apply_crds(&lab.client()).await?;
    assert_eq!(find("computedomains").await?["spec"], before["spec"]);
    assert_eq!(find("computedomaincliques").await?["spec"]["names"]["kind"], "ComputeDomainClique");

    // The first release stored all of this, so it must not be refused or pruned now.
    let odd = json!({
        "image": "", "imagePullPolicy": "sometimes", "later": 1, "config": {"create": true},
        "env": [{"valueFrom": {"a": "b"}}], "resources": {"claims": [{"name": "a"}]},
    });
    let policy = |spec| json!({"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": "policy"}, "spec": spec});
    let stored = lab.apply(policy(json!({"dcgmExporter": odd, "mig": {"strategy": "both"}}))).await?;
    assert_eq!(stored["spec"]["dcgmExporter"], odd);
    let mut mistyped = policy(json!({"toolkit": {"enabled": "no"}}));
    mistyped["metadata"]["name"] = json!("mistyped");
    assert_eq!(lab.create(mistyped).await.err().as_ref().and_then(status_code), Some(422));
    Ok(())
}
