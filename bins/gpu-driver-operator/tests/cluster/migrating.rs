//! A migration from start to end, with a stand-in for NVIDIA's chart.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NodeSpec, OperatorOptions, condition};
use serde_json::{Value, json};

use crate::guides::{commands, run};
use crate::support::*;
use crate::takeover::foreign_fleet;

const DISCOVERY: &str = "gpu-operator-node-feature-discovery-worker";

fn workload(kind: &str, name: &str) -> Value {
    let labels = json!({"app": name});
    let pod = json!({"containers": [{"name": "main", "image": "registry.example/theirs"}]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A chart with what matters of NVIDIA's: its operator, Node Feature Discovery, and a ClusterPolicy that a value turns off.
fn write_their_chart(lab: &Lab) -> Result<()> {
    let chart = lab.folder().join("theirs");
    let policy = cluster_policy(json!({"driver": {"useNvidiaDriverCRD": true}}));
    std::fs::create_dir_all(chart.join("templates"))?;
    for (file, text) in [
        ("Chart.yaml", "{apiVersion: v2, name: gpu-operator, version: 1.0.0}".into()),
        ("values.yaml", "clusterPolicy: {deployCR: true}".into()),
        ("templates/operator.yaml", workload("Deployment", "gpu-operator").to_string()),
        ("templates/discovery.yaml", workload("DaemonSet", DISCOVERY).to_string()),
        (
            "templates/policy.yaml",
            format!("{{{{ if .Values.clusterPolicy.deployCR }}}}{policy}{{{{ end }}}}"),
        ),
    ] {
        std::fs::write(chart.join(file), text)?;
    }
    Ok(())
}

/// A chart of the user's own that includes NVIDIA's. Its release is found, and is not forgotten.
async fn a_wrapper_is_recognised(lab: &Lab) -> Result<()> {
    let install = r#"mkdir -p wrapper/charts; cp -r theirs wrapper/charts/gpu-operator
        echo '{apiVersion: v2, name: platform, version: 1.0.0}' > wrapper/Chart.yaml
        helm install gpu wrapper --namespace gpu-operator"#;
    run(lab, install).await?;
    let said =
        run(lab, "kubectl gpu-driver migrate --script; kubectl gpu-driver migrate --check || true").await?;
    ensure!(said.contains("resource-policy=keep") && !said.contains("delete secrets"), "{said}");
    ensure!(said.contains("take NVIDIA's chart out of the chart platform"), "{said}");
    lab.helm(&["uninstall", "gpu", "--wait"]).await.map(drop)
}

/// Kyverno's, which kubectl takes `clusterpolicy` to mean.
fn other_cluster_policy_crd() -> Value {
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let names = json!({"kind": "ClusterPolicy", "plural": "clusterpolicies", "singular": "clusterpolicy"});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "clusterpolicies.kyverno.io"},
        "spec": {"group": "kyverno.io", "scope": "Cluster", "names": names, "versions": [version]},
    })
}

async fn migration(lab: &Lab) -> Result<Value> {
    Ok(serde_json::from_str(&run(lab, "kubectl gpu-driver migrate --output json").await?)?)
}

async fn observing_changes_nothing(lab: &Lab) -> Result<()> {
    run(lab, &commands("migrating.md", "1.")?).await?;
    let observer = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    lab.eventually("the observer reports", || async {
        let log = observer.log();
        verify!(log.contains("theirs-fleet") && log.contains("Would restart no pod"), "{log}")
    })
    .await?;
    assert_eq!(observer.probe("/readyz").await?, 200);
    let unwanted = |it: &&gpu_driver_lab::Request| it.is_write() || it.resource == "leases" || it.code == 403;
    let requests = lab.operator_requests()?;
    verify!(!requests.iter().any(|it| unwanted(&it)), "{:?}", requests.iter().find(unwanted))
}

/// NVIDIA's chart puts its CRDs back in a paused rollout.
async fn a_replaced_crd_holds_the_rollout(fleet: &Group<'_>) -> Result<()> {
    let lab = fleet.lab;
    fleet.set(json!({"version": NEW, "upgradePolicy": {"paused": true}})).await?;
    let says = |kind: &'static str, reason: &'static str| {
        fleet.status(reason, move |resource| condition(resource, kind)["reason"] == reason)
    };
    assert_eq!(condition(&says("Reconciling", "Paused").await?, "Stalled"), &Value::Null);

    let field =
        "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/upgradePolicy/properties/paused";
    let removal = json!([{"op": "remove", "path": field}]).to_string();
    lab.kubectl(&["patch", "crd", "nvidiadrivers.nvidia.com", "--type=json", "--patch", &removal]).await?;
    assert_eq!(condition(&says("Stalled", "FieldsLost").await?, "Reconciling"), &Value::Null);
    lab.eventually("a write has erased the field", || async {
        let now = jiff::Timestamp::now().to_string();
        let written = lab
            .patch(fleet.kind, &fleet.name, json!({"metadata": {"annotations": {"touched": now}}}))
            .await?;
        verify!(written["spec"]["upgradePolicy"]["paused"].is_null())
    })
    .await?;

    run(
        lab,
        "helm upgrade gpu-driver-operator charts/gpu-driver-operator --namespace gpu-operator --reuse-values",
    )
    .await?;
    fleet
        .reports("notReady", "FieldsLost", &["was replaced for a while", "spec.upgradePolicy.paused"])
        .await?;
    lab.eventually("the field can be set again", || async {
        let written = lab
            .patch(
                fleet.kind,
                &fleet.name,
                json!({"spec": {"version": OLD, "upgradePolicy": {"paused": true}}}),
            )
            .await?;
        verify!(written["spec"]["upgradePolicy"]["paused"] == true)
    })
    .await?;
    fleet.ready().await.map(drop)
}

#[tokio::test]
async fn the_migration_and_the_way_back_restart_no_driver() -> Result<()> {
    let lab = Lab::start().await?;
    write_their_chart(&lab)?;
    lab.create(other_cluster_policy_crd()).await?;
    a_wrapper_is_recognised(&lab).await?;
    run(&lab, r#"helm install gpu-operator "$NVIDIA_CHART" --namespace gpu-operator"#).await?;
    let fleet = foreign_fleet(&lab, "fleet", NodeSpec::new("gpu").times(2)).await?;
    let (uids, monitor) = (fleet.pod_uids().await?, lab.monitor().await?);
    let ready = json!({"type": "Ready", "status": "True", "reason": "Reconciled", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    lab.patch_status("NVIDIADriver", "fleet", json!({"state": "ready", "conditions": [ready]})).await?;

    let takeover = migration(&lab).await?["takeover"].take();
    assert_eq!(
        takeover,
        json!({"adopted": ["theirs-fleet"], "disruptions": [], "problems": [], "notActedOn": takeover["notActedOn"]})
    );
    fleet.upgrade().await?;
    let disruption = migration(&lab).await?["takeover"]["disruptions"][0].take();
    assert_eq!(
        (text(&disruption["what"]), &disruption["nodes"]),
        ("driver fleet: drained", &json!(fleet.nodes))
    );
    assert!(text(&disruption["why"]).contains(NEW), "{disruption}");
    fleet.set(json!({"version": OLD})).await?;
    observing_changes_nothing(&lab).await?;
    let early = run(&lab, "kubectl gpu-driver migrate --check || echo status $?").await?;
    assert!(early.matches("NO ").count() == 4 && early.contains("status 3"), "{early}");

    // The lab starts the operator's process once the chart has given it a pod that does not observe.
    let start = async {
        lab.eventually("the chart is installed", || async {
            verify!(
                !lab.get("Deployment", "gpu-driver-operator").await?["spec"]
                    .to_string()
                    .contains("--observe")
            )
        })
        .await?;
        lab.start_operator(BINARY, OperatorOptions::default()).await
    };
    let script = commands("migrating.md", "2.")?;
    let metadata = json!({"labels": {keys::UPGRADE_STATE: "uncordon-required"}});
    lab.patch("Node", &fleet.nodes[0], json!({"metadata": metadata, "spec": {"unschedulable": true}}))
        .await?;
    let question = format!("{:#}", run(&lab, &script).await.expect_err("it must ask whose cordon that is"));
    ensure!(question.contains("nothing shows by whom: gpu-0"), "{question}");
    let script = format!("export LIFT_CORDONS=yes\n{script}");
    let (said, _) = tokio::try_join!(run(&lab, &script), start)?;
    ensure!(said.contains("The migration is done"), "{said}");
    fleet.released().await?;
    assert!(!lab.helm(&["list", "--output=json"]).await?.contains(r#""name":"gpu-operator""#));
    lab.get("DaemonSet", DISCOVERY).await?;

    a_replaced_crd_holds_the_rollout(&fleet).await?;
    run(&lab, &commands("migrating.md", "The way back")?).await?;
    lab.get("Deployment", "gpu-operator").await?;
    assert_eq!(lab.get("NVIDIADriver", "fleet").await?["spec"]["upgradePolicy"]["autoUpgrade"], false);
    let policy = lab.get("ClusterPolicy", "cluster-policy").await?;
    assert_eq!(policy["spec"]["driver"]["upgradePolicy"]["autoUpgrade"], false);
    fleet.stays_untouched(&uids).await?;
    assert_eq!(monitor.sync().await?.ever_cordoned, ["gpu-0"], "only the test has cordoned one");
    let labels = &fleet.node(0).await?["metadata"]["labels"];
    assert_eq!(
        [keys::OWNER, keys::deploy::DRIVER, keys::POOL].map(|key| text(&labels[key])),
        ["fleet", "true", ""]
    );
    Ok(())
}
