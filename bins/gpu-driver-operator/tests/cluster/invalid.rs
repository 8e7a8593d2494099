//! Resources that cannot be used say why, and harm nothing.

use anyhow::Result;
use gpu_driver_lab::{Lab, NodeSpec};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn an_invalid_resource_names_its_field_and_its_drivers_carry_on() -> Result<()> {
    let cluster = Cluster::start().await?;
    let group = Group::new(&cluster, "typo", 1, json!({})).await?;
    let (uids, generation) =
        (group.pod_uids().await?, group.daemon_sets().await?[0]["metadata"]["generation"].clone());
    let good = cluster.get("NVIDIADriver", "typo").await?["spec"].clone();
    let failed = "ReconcileFailed";
    let cases: [(Value, &str, &[&str]); 11] = [
        (json!({"version": "580 beta"}), failed, &["spec.version", "such as 580.65.06"]),
        (json!({"repository": "https://registry.example"}), failed, &["spec.repository", "without a scheme"]),
        (json!({"nodeSelector": {"group": "a b"}}), failed, &["spec.nodeSelector", "at most 63"]),
        (
            json!({"nodeSelector": {"nvidia.com/gpu-operator.driver.owner": "x"}}),
            "ConflictingNodeSelector",
            &["reserved label"],
        ),
        (
            json!({"version": NEW, "upgradePolicy": {"maxUnavailable": "abc"}}),
            failed,
            &["spec.upgradePolicy.maxUnavailable", "\"25%\""],
        ),
        (
            json!({"upgradePolicy": {"waitForCompletion": {"podSelector": "a=b=c"}}}),
            failed,
            &["waitForCompletion.podSelector"],
        ),
        (
            json!({"upgradePolicy": {"maxUnavailable": 99_999_999_999_i64}}),
            failed,
            &["spec.upgradePolicy.maxUnavailable"],
        ),
        (json!({"imagePullPolicy": "always"}), failed, &["spec.imagePullPolicy", "Always"]),
        (json!({"labels": {"team": "a/b"}}), failed, &["spec.labels"]),
        (
            json!({"usePrecompiled": false, "kernelModuleType": "proprietary", "gds": {"enabled": true, "image": "a/gds", "version": "2.20.0"}}),
            failed,
            &["`open`"],
        ),
        (
            json!({"tolerations": [{"key": "a", "operator": "Sometimes"}]}),
            failed,
            &["tolerations[1].operator"],
        ),
    ];
    for (spec, reason, words) in cases {
        cluster.apply(merged(driver("typo", good.clone()), json!({"spec": spec}))).await?;
        group.reports("notReady", reason, words).await?;
    }
    group.stays_untouched(&uids).await?;
    assert_eq!(group.daemon_sets().await?[0]["metadata"]["generation"], generation);
    others_carry_on(&cluster).await?;

    // A template on trial is first seen by the API server in the dry run of its pod.
    let no_quantity = json!({"spec": {"resources": {"limits": {"memory": "lots"}}}});
    cluster.apply(merged(driver("typo", good.clone()), no_quantity)).await?;
    group.reports("notReady", "PodRefused", &["quantities must match"]).await?;
    group.stays_untouched(&uids).await?;

    cluster.apply(driver("typo", good)).await?;
    group.ready().await?;
    assert_eq!(group.pod_uids().await?, uids);
    Ok(())
}

/// Drivers that were never usable select every node here, and must take none.
async fn others_carry_on(lab: &Lab) -> Result<()> {
    let long = "n".repeat(64);
    lab.create(driver("oldest", json!({"default": true}))).await?;
    lab.create(driver(&long, json!({}))).await?;
    lab.create(driver("second-default", json!({"default": true}))).await?;
    lab.create(
        json!({"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": {"name": "empty"}}),
    )
    .await?;
    for (name, words) in [
        (&*long, ["metadata.name", "63"]),
        ("second-default", ["multiple default", "[oldest second-default]"]),
        ("empty", ["spec.version", "missing"]),
    ] {
        Group::of(lab, "NVIDIADriver", name, &[]).reports("notReady", "ReconcileFailed", &words).await?;
    }
    let good = Group::of(lab, "NVIDIADriver", "oldest", &lab.add_nodes([NodeSpec::new("fresh")]).await?);
    good.runs(OLD).await?;
    good.upgrade().await?;
    good.runs(NEW).await?;

    lab.create(merged(cluster_policy(json!({})), json!({"metadata": {"name": "later"}}))).await?;
    Group::of(lab, "ClusterPolicy", "later", &[])
        .reports("ignored", "ReconcileFailed", &["cluster-policy"])
        .await?;
    verify!(
        Group::of(lab, "ClusterPolicy", "cluster-policy", &[]).ready().await?["status"]["namespace"]
            == "gpu-operator"
    )
}
