//! A fleet as an earlier release's `migrate` left it: with its resources in no release.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::condition;
use serde_json::{Value, json};

use super::fleet::{Fleet, ORIGINAL, UPGRADE_OURS};
use crate::guides::commands;
use crate::support::*;

const NEXT: &str = "595.99.01";
const EARLIER_SCRIPT: &str = r#"
kubectl scale deployment gpu-operator --replicas 0 --namespace gpu-operator
helm upgrade --install gpu-driver-operator charts/gpu-driver-operator --namespace gpu-operator --skip-crds --reset-values \
  --set operator.repository=registry.example,operator.keepSharedLabels=true \
  --set clusterPolicy.deployCR=false,driver.nvidiaDriverCRD.deployDefaultCR=false
kubectl wait clusterpolicies.nvidia.com/cluster-policy --for condition=FieldsKept --timeout 2m
helm get values gpu-operator --output yaml --namespace gpu-operator > gpu-operator-values-before-migration.yaml
kubectl annotate clusterpolicies.nvidia.com/cluster-policy meta.helm.sh/release-name- meta.helm.sh/release-namespace-
kubectl delete secrets --selector owner=helm,name=gpu-operator --namespace gpu-operator
kubectl delete deployment,serviceaccount,role,rolebinding,clusterrole,clusterrolebinding gpu-operator --ignore-not-found --namespace gpu-operator
"#;

pub(super) async fn is_adopted_and_goes_back(fleet: &Fleet<'_>) -> Result<()> {
    looking_changes_nothing(fleet).await?;
    a_cordon_in_doubt_is_asked_about(fleet).await?;
    let notes = fleet.run(EARLIER_SCRIPT).await?;
    ensure!(
        notes.contains("outside this release, so Helm does not change them:\n  clusterpolicy/cluster-policy"),
        "{notes}"
    );
    for value in [format!("driver.version={NEW}"), "mig.strategy=mixed".into()] {
        let refusal = fleet.refusal(&format!("{UPGRADE_OURS} --reuse-values --set {value}")).await?;
        let name = value.split('=').next().unwrap_or_default();
        ensure!(refusal.contains(&format!("would have no effect: {name}. ")), "{refusal}");
    }

    // As that release's guide advised. These pods are then ours, and name NVIDIA's driver manager.
    let edit = json!({"spec": {"driver": {"version": NEW}}}).to_string();
    fleet
        .lab
        .kubectl(&["patch", "clusterpolicies.nvidia.com/cluster-policy", "--type=merge", "--patch", &edit])
        .await?;
    fleet.nodes.runs(NEW).await?;
    fleet.lab.run_jobs_on(&fleet.nodes.nodes).await?;
    fleet.install_discovery().await?;
    fleet.settles().await?;
    let pods = fleet.pods(true).await?;
    let said = fleet.run("kubectl gpu-driver migrate --script | sh").await?;
    ensure!(
        said.contains("go on naming NVIDIA's driver manager") && said.contains("The migration is done"),
        "{said}"
    );
    fleet.keeps(&pods).await?;
    fleet.upgrades_with_helm(NEXT).await?;

    a_replaced_crd_holds_the_rollout(fleet).await?;
    fleet.lab.run_jobs_on(&fleet.nodes.nodes).await?;
    let pods = fleet.pods(false).await?;
    let flags = r#"--back --chart "$NVIDIA_CHART" --values gpu-operator-values-before-migration.yaml"#;
    fleet.run(&commands("migrating.md", "The way back")?.replace("--back", flags)).await?;
    fleet.run(&format!("{ORIGINAL} --set driver.version={NEXT}")).await?;
    fleet.settles().await?;
    fleet.keeps(&pods).await?;
    super::wrapper::keeps_its_release_and_gives_up_the_resources(fleet).await
}

async fn looking_changes_nothing(fleet: &Fleet<'_>) -> Result<()> {
    let takeover = fleet.forecast("").await?["takeover"].take();
    let restarts =
        items(&takeover["disruptions"]).iter().filter(|it| !text(&it["what"]).ends_with(": started"));
    ensure!(
        restarts.count() == 0 && items(&takeover["adopted"]).contains(&keys::POLICY_DRIVER_APP.into()),
        "{takeover}"
    );

    fleet.run(&commands("migrating.md", "1.")?).await?;
    let lab = fleet.lab;
    lab.eventually("the observer reports", || async { verify!(lab.diagnostics().contains("Would adopt")) })
        .await?;
    let of_ours = |it: &&gpu_driver_lab::Request| it.is_write() || it.resource == "leases" || it.code == 403;
    let requests = lab.operator_requests()?;
    verify!(!requests.iter().any(|it| of_ours(&it)), "{:?}", requests.iter().find(of_ours))
}

/// The script stops before it has changed anything. Given the answer, it hands the cordon over.
async fn a_cordon_in_doubt_is_asked_about(fleet: &Fleet<'_>) -> Result<()> {
    let lab = fleet.lab;
    fleet.run("kubectl scale deployment gpu-operator --replicas 0 --namespace gpu-operator").await?;
    lab.eventually("NVIDIA's operator has stopped", || async {
        verify!(lab.list("Pod", "app=gpu-operator").await?.is_empty())
    })
    .await?;
    let metadata = json!({"labels": {keys::UPGRADE_STATE: "uncordon-required"}});
    lab.patch("Node", "gpu-0", json!({"metadata": metadata, "spec": {"unschedulable": true}})).await?;
    let question = fleet.refusal(&commands("migrating.md", "2.")?).await?;
    ensure!(question.contains("nothing shows by whom: gpu-0"), "{question}");
    fleet.run("export LIFT_CORDONS=yes; grep -e '--task cordons' migrate.sh | sh -eu").await?;
    verify!(lab.get("Node", "gpu-0").await?["metadata"]["annotations"][keys::OPERATOR_CORDON] == "false")
}

/// NVIDIA's chart puts its CRDs back in a paused rollout.
async fn a_replaced_crd_holds_the_rollout(fleet: &Fleet<'_>) -> Result<()> {
    let (lab, policy) = (fleet.lab, &fleet.nodes);
    policy.set(json!({"driver": {"version": OLD, "upgradePolicy": {"paused": true}}})).await?;
    let says = |kind: &'static str, reason: &'static str| {
        policy.status(reason, move |resource| condition(resource, kind)["reason"] == reason)
    };
    assert_eq!(condition(&says("Reconciling", "Paused").await?, "Stalled"), &Value::Null);
    let obstacles = fleet.forecast("--back --chart-version 1").await?["obstacles"].to_string();
    ensure!(obstacles.contains("the rollout of clusterpolicy/cluster-policy is"), "{obstacles}");

    let field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/driver/properties/upgradePolicy/properties/paused";
    let removal = json!([{"op": "remove", "path": field}]).to_string();
    lab.kubectl(&["patch", "crd", "clusterpolicies.nvidia.com", "--type=json", "--patch", &removal]).await?;
    assert_eq!(condition(&says("Stalled", "FieldsLost").await?, "Reconciling"), &Value::Null);
    let written = async |patch| {
        Ok::<_, anyhow::Error>(
            lab.patch(policy.kind, &policy.name, patch).await?["spec"]["driver"]["upgradePolicy"]["paused"]
                .take(),
        )
    };
    lab.eventually("a write has erased the field", || async {
        verify!(
            written(json!({"metadata": {"annotations": {"touched": jiff::Timestamp::now().to_string()}}}))
                .await?
                .is_null()
        )
    })
    .await?;

    lab.run_program(BINARY, &["apply-crds"]).await?;
    policy
        .reports("notReady", "FieldsLost", &["was replaced for a while", "spec.driver.upgradePolicy.paused"])
        .await?;
    lab.eventually("the field can be set again", || async {
        verify!(
            written(json!({"spec": {"driver": {"version": NEXT, "upgradePolicy": {"paused": true}}}}))
                .await?
                == true
        )
    })
    .await?;
    policy.ready().await.map(drop)
}
