//! An upgrade and its plan among objects that Kubernetes stores and that cannot be read as they stand.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{NAMESPACE, NodeSpec, OPERATOR, OperatorOptions, workspace_binary};
use serde_json::{Value, json};

use crate::fixture::{Fixture, items, text};
use crate::fleet::{Fleet, NEW};

const FAR: &str = "9999-12-31T23:59:59Z";
const STARTING: &str = "example.com/starting";

#[tokio::test]
async fn odd_objects_hold_up_neither_an_upgrade_nor_its_plan() -> Result<()> {
    let lab =
        Fixture::without_operator(json!({"driver": {"nvidiaDriverCRD": {"deployDefaultCR": false}}})).await?;
    // The operator meets these in its lists, and the later ones in its watches.
    add_odd_objects(&lab, "listed").await?;
    let lease = json!({"renewTime": "9999-12-31T23:59:59.000000Z", "holderIdentity": "gone", "leaseDurationSeconds": 1});
    lab.create(object("coordination.k8s.io/v1", "Lease", keys::LEASE, json!({"spec": lease}))).await?;
    let operator = lab.start_operator(workspace_binary(OPERATOR)?, OperatorOptions::default()).await?;
    let fleet =
        Fleet::of(&lab, "odd", NodeSpec::new("odd").times(2), json!({"startupTaint": STARTING})).await?;
    add_odd_objects(&lab, "watched").await?;

    let theirs = json!({"key": "example.com/repair", "effect": "PreferNoSchedule", "timeAdded": FAR});
    let taints = json!([theirs, {"key": STARTING, "effect": "NoSchedule"}]);
    lab.patch("Node", &fleet.nodes[0], json!({"spec": {"taints": taints}})).await?;
    let only_theirs = |node: &Value| node["spec"]["taints"] == json!([theirs]);
    lab.node_becomes(&fleet.nodes[0], "keeps the other taint as it was", only_theirs).await?;

    let condition =
        json!({"type": "Audited", "status": "True", "reason": "A", "message": "", "lastTransitionTime": FAR});
    lab.patch_status("NVIDIADriver", "odd", json!({"conditions": [condition]})).await?;
    for set in lab.list("DaemonSet", keys::MANAGED.0).await? {
        let version: u64 = text(&set["metadata"]["resourceVersion"]).parse()?;
        ensure!(version > 10_000, "the plan must be tried on a realistic resource version, not {version}");
        lab.patch_status("DaemonSet", text(&set["metadata"]["name"]), json!({"conditions": [condition]}))
            .await?;
    }

    let forecast = fleet.upgrade().await?;
    assert_eq!(forecast.waves().len(), 2, "{}", forecast.plan);
    fleet.settles_on(NEW).await?;
    assert_eq!(items(&lab.get("Node", &fleet.nodes[0]).await?["spec"]["taints"]), [theirs]);
    lab.plugin(&["status"]).await?.says(0, &["odd"])?;
    ensure!(!operator.log().contains("deserializing"), "a watch has failed:\n{}", operator.log());
    operator.terminate().await;
    lab.run_program(workspace_binary(OPERATOR)?, &["cleanup", "--namespace", NAMESPACE]).await.map(drop)
}

fn object(api_version: &str, kind: &str, name: &str, mut body: Value) -> Value {
    body["apiVersion"] = json!(api_version);
    body["kind"] = json!(kind);
    body["metadata"]["name"] = json!(name);
    body["metadata"]["namespace"] = json!(NAMESPACE);
    body
}

/// Through kubectl, because the lab's own client cannot read the answers.
async fn add_odd_objects(lab: &Fixture, name: &str) -> Result<()> {
    let labels = json!({"app": name});
    let template = json!({
        "metadata": {"labels": labels, "creationTimestamp": FAR},
        "spec": {"nodeSelector": labels, "containers": [{"name": "a", "image": "a"}]},
    });
    let daemon_set = json!({"spec": {"selector": {"matchLabels": labels}, "template": template}});
    let written = json!({"manager": "backup", "operation": "Update", "apiVersion": "v1", "time": FAR,
        "fieldsType": "FieldsV1", "fieldsV1": {"f:data": {"f:a": {}}}});
    let deep = (0..200).fold(json!(1), |inner, _| json!({"a": inner}));
    let objects = json!({"apiVersion": "v1", "kind": "List", "items": [
        object("apps/v1", "DaemonSet", name, daemon_set),
        object("apps/v1", "ControllerRevision", name, json!({"revision": 1, "data": deep})),
        object("v1", "ConfigMap", name, json!({"data": {"a": "b"}})),
        object("policy/v1", "PodDisruptionBudget", name, json!({"spec": {"selector": {"matchLabels": labels}}})),
    ]});
    let file = lab.folder().join("odd.json").display().to_string();
    std::fs::write(&file, objects.to_string())?;
    lab.kubectl(&["create", "--validate=false", "--filename", &file]).await?;

    let patch = json!({"metadata": {"managedFields": [written]}}).to_string();
    ensure!(
        lab.kubectl(&["patch", "configmap", name, "-p", &patch, "-o=yaml", "--show-managed-fields"])
            .await?
            .contains(FAR)
    );
    let condition =
        json!({"type": "Audited", "status": "True", "reason": "A", "message": "", "lastTransitionTime": FAR});
    let patch = json!({"status": {"conditions": [condition], "disruptedPods": {"a": FAR}}}).to_string();
    lab.kubectl(&["patch", "pdb", name, "--subresource=status", "--type=merge", "-p", &patch]).await.map(drop)
}
