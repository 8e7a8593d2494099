//! Installing the CRDs, on a real API server.
#![cfg(test)]

use anyhow::Result;
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, parse_yaml, status_code};
use gpu_driver_setup::apply_crds;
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

#[tokio::test]
async fn our_compute_domains_are_updated_whoever_installed_them_but_never_downgraded() -> Result<()> {
    const NAME: &str = "computedomains.resource.nvidia.com";
    const SPEC: &str = "/spec/versions/0/schema/openAPIV3Schema/properties/spec";
    let lab = Lab::builder().without_crds().without_manager().start().await?;
    let installed = async || lab.get("CustomResourceDefinition", NAME).await;
    let domain = |name, nodes: Option<i32>| {
        let spec = json!({"channel": {"resourceClaimTemplate": {"name": "channel"}}, "numNodes": nodes});
        json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomain", "metadata": {"name": name}, "spec": spec})
    };
    let refusal = async |domain| lab.create(domain).await.err().as_ref().and_then(status_code);

    // As Helm installed them from the chart of the release before revisions.
    lab.apply_crds(parse_yaml(include_str!("earlier-crds.yaml"))?).await?;
    assert_eq!(refusal(domain("any", None)).await, Some(422));
    apply_crds(&lab.client()).await?;
    let stored = lab.eventually("numNodes is optional", || lab.create(domain("any", None))).await?;
    assert_eq!(stored["spec"]["numNodes"], 0);
    assert_eq!(refusal(domain("negative", Some(-1))).await, Some(422));
    for crd in gpu_driver_api::compute_domain_crds() {
        let live = lab.get("CustomResourceDefinition", crd.metadata.name.as_deref().unwrap()).await?;
        assert_eq!(live["metadata"]["annotations"], json!(crd.metadata.annotations));
    }

    let mut later = json!(gpu_driver_api::compute_domain_crds()[0]);
    let mut theirs = later.clone();
    later["metadata"]["annotations"][keys::CRD_REVISION] = json!("1000");
    later.pointer_mut(SPEC).unwrap()["properties"]["later"] = json!({"type": "string"});
    // Another chart has replaced the schema, and left our annotation.
    theirs["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["description"] = json!("Theirs.");
    for crd in [later, theirs] {
        lab.apply(crd).await?;
        let before = installed().await?;
        apply_crds(&lab.client()).await?;
        assert_eq!(installed().await?["spec"], before["spec"]);
    }
    Ok(())
}
