//! In, back and in again, with all that changes in between.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{NodeSpec, OPERATOR, read_yaml};
use serde_json::{Value, json};

use super::fleet::{Fleet, ORIGINAL, Owner, SHARING, UPGRADE_OURS};
use crate::guides::commands;
use crate::support::*;

const BACK: &str = r#"--back --chart "$NVIDIA_CHART""#;

pub(super) async fn with_interruptions(fleet: &Fleet<'_>) -> Result<()> {
    the_way_in_restarts_nothing(fleet).await?;
    fleet.upgrades_with_helm(NEW).await?;
    a_dry_run_of_helm_is_planned(fleet).await?;
    life_goes_on(fleet).await?;
    the_way_back_replaces_no_driver(fleet).await?;
    the_second_way_in_trusts_no_old_status(fleet).await
}

pub(super) async fn without_changes(fleet: &Fleet<'_>) -> Result<()> {
    let (all, drivers) = (fleet.pods(true).await?, fleet.pods(false).await?);
    fleet.run(&commands("migrating.md", "2.")?).await?;
    fleet.keeps(&all).await?;
    fleet.run(&commands("migrating.md", "The way back")?.replace("--back", BACK)).await?;
    fleet.run(ORIGINAL).await?;
    fleet.settles().await?;
    fleet.keeps(&drivers).await?;
    the_second_way_in_trusts_no_old_status(fleet).await
}

/// The report spells line breaks out.
fn commands_of(forecast: &Value) -> Vec<String> {
    let all = items(&forecast["steps"]).iter().flat_map(|step| items(&step["commands"]));
    all.map(|command| text(command).replace("\\n", "\n")).collect()
}

/// Stops after each command that changes the cluster, and makes the script anew. Ends with the first script, whole.
async fn interrupt_everywhere(fleet: &Fleet<'_>, flags: &str) -> Result<()> {
    let first = commands_of(&fleet.forecast(flags).await?);
    let changes_cluster = |command: &&String| command.contains("--task") || command.contains("helm upgrade");
    let mut passed = Vec::new();
    for last in first.iter().filter(changes_cluster) {
        let again = commands_of(&fleet.forecast(flags).await?);
        let mut places =
            again.iter().enumerate().filter(|(_, command)| *command == last).map(|(place, _)| place);
        let place = places.nth(passed.iter().filter(|it| **it == last).count());
        passed.push(last);
        if let Some(place) = place {
            fleet.run(&again[..=place].join("\n")).await?;
        }
        let mut operators = fleet.lab.live_pods(OPERATOR).await?;
        operators.extend(fleet.lab.live_pods("gpu-operator").await?);
        ensure!(!operators.is_empty(), "there is no operator after {last}");
    }
    let said = fleet.run(&first.join("\n")).await?;
    verify!(said.contains("The migration is done"), "{said}")
}

async fn the_way_in_restarts_nothing(fleet: &Fleet<'_>) -> Result<()> {
    let (lab, pods) = (fleet.lab, fleet.pods(true).await?);
    let early = fleet.run("kubectl gpu-driver migrate --check || echo status $?").await?;
    ensure!(early.matches("NO ").count() == 6 && early.contains("status 3"), "{early}");

    interrupt_everywhere(fleet, "").await?;
    fleet.keeps(&pods).await?;
    let values = read_yaml(lab.folder().join("gpu-driver-operator-values.yaml"))?.remove(0);
    ensure!(
        values["operator"]["labels"]["team"] == "platform" && values["driver"]["env"][0]["name"] == "MINE",
        "{values}"
    );
    let operator = lab.live_pods(OPERATOR).await?.remove(0);
    ensure!(image(&operator).starts_with("registry.example/gpu-driver-operator:"), "{}", image(&operator));
    ensure!(lab.get("Service", "gpu-operator").await?["spec"]["selector"] == json!({"app": OPERATOR}));
    let spec = lab.get(fleet.nodes.kind, &fleet.nodes.name).await?["spec"].take();
    verify!(spec["manager"]["image"].is_null() && spec["driver"]["manager"]["image"].is_null(), "{spec}")
}

/// Helm deletes an NVIDIADriver that the values turn off, unless it is kept.
async fn a_dry_run_of_helm_is_planned(fleet: &Fleet<'_>) -> Result<()> {
    let keep = |policy: Value| json!({"metadata": {"annotations": {"helm.sh/resource-policy": policy}}});
    fleet.lab.patch(fleet.nodes.kind, &fleet.nodes.name, keep(Value::Null)).await?;
    let dry_run = format!("{UPGRADE_OURS} --reuse-values --set driver.enabled=false --dry-run=server");
    let plan = fleet.run(&format!("{dry_run} | kubectl gpu-driver plan -f - --output json")).await?;
    let plan: Value = serde_json::from_str(&plan)?;
    let effects: Vec<_> = items(&plan["nodes"]).iter().map(|node| text(&node["effect"])).collect();
    let is_deleted = items(&plan["applied"]).iter().any(|it| it["change"] == "deleted");
    ensure!(effects == ["remove"; 2] && is_deleted == (fleet.owner == Owner::NvidiaDriver), "{plan}");
    fleet.lab.patch(fleet.nodes.kind, &fleet.nodes.name, keep("keep".into())).await.map(drop)
}

/// A ConfigMap is edited, Node Feature Discovery gets a release of its own, and a node with another OS joins.
async fn life_goes_on(fleet: &Fleet<'_>) -> Result<()> {
    let lab = fleet.lab;
    let edit = json!({"data": {"shared": SHARING.replace('2', "4")}}).to_string();
    lab.kubectl(&["patch", "configmap", "sharing", "--namespace=gpu-operator", "--patch", &edit]).await?;
    fleet.install_discovery().await?;

    let other = lab.add_nodes([NodeSpec::new("other").os("ubuntu", "22.04")]).await?;
    Group { nodes: other.clone(), ..fleet.nodes.clone() }.runs("ubuntu22.04").await?;
    lab.run_jobs_on(&fleet.nodes.nodes).await?;
    lab.run_jobs_on(&other).await?;
    if fleet.owner == Owner::ClusterPolicy {
        let refusal = fleet.refusal(&format!("kubectl gpu-driver migrate {BACK} --script | sh")).await?;
        ensure!(refusal.contains("ubuntu22.04 and ubuntu24.04"), "{refusal}");
        ensure!(lab.find("Deployment", "gpu-operator").await?.is_none(), "it has gone on");
        lab.kubectl(&["delete", "pod", "job-other", "--namespace=default"]).await?;
        lab.remove_node("other").await?;
        lab.eventually("its driver has gone", || async { verify!(lab.driver_pod("other").await.is_err()) })
            .await?;
    }
    fleet.nodes.ready().await.map(drop)
}

async fn the_way_back_replaces_no_driver(fleet: &Fleet<'_>) -> Result<()> {
    let (lab, pods) = (fleet.lab, fleet.pods(false).await?);
    lab.label_node("gpu-1", json!({keys::UPGRADE_SKIP: "true"})).await?;
    let forecast = fleet.forecast(BACK).await?;
    let notes = forecast["notes"].to_string();
    ensure!(forecast["obstacles"] == json!([]), "{}", forecast["obstacles"]);
    ensure!(
        notes.contains(&format!("driver.version={NEW}")) && notes.contains("devicePlugin.config.data.shared"),
        "{notes}"
    );

    // A way back that is given up leaves no node held.
    fleet.run("kubectl gpu-driver migrate --task hold-drivers").await?;
    ensure!(fleet.refusal("kubectl gpu-driver migrate --check").await?.contains("it holds gpu-0"));
    fleet.run("kubectl gpu-driver migrate --script | sh").await?;

    interrupt_everywhere(fleet, BACK).await?;
    fleet.settles().await?;
    fleet.keeps(&pods).await?;
    ensure!(
        text(&lab.get("ConfigMap", "sharing").await?["data"]["shared"]).contains('4'),
        "the edit is lost"
    );
    ensure!(
        image(&lab.live_pods("gpu-operator").await?[0]).starts_with("mirror.example/nvidia/gpu-operator")
    );
    for node in lab.worker_nodes().await? {
        let labels = node["metadata"]["labels"].as_object().context("no labels")?;
        let is_skipped = labels.contains_key(keys::UPGRADE_SKIP);
        ensure!(
            is_skipped == (node["metadata"]["name"] == "gpu-1") && !labels.contains_key(keys::POOL),
            "{labels:?}"
        );
    }
    lab.label_node("gpu-1", json!({keys::UPGRADE_SKIP: null})).await?;

    fleet.run(&format!("{ORIGINAL} --set driver.version={NEW}")).await?;
    fleet.settles().await?;
    fleet.keeps(&pods).await.context("after the user's own command")
}

async fn the_second_way_in_trusts_no_old_status(fleet: &Fleet<'_>) -> Result<()> {
    let (lab, pods) = (fleet.lab, fleet.pods(false).await?);
    // As a way back by hand leaves it.
    let resource = lab.get(fleet.nodes.kind, &fleet.nodes.name).await?;
    let stale = json!({
        "type": "FieldsKept", "status": "True", "reason": "Reconciled", "message": "",
        "lastTransitionTime": "2026-01-01T00:00:00Z", "observedGeneration": resource["metadata"]["generation"],
    });
    let conditions = [items(&resource["status"]["conditions"]), &[stale]].concat();
    lab.patch_status(fleet.nodes.kind, &fleet.nodes.name, json!({"conditions": conditions})).await?;
    for task in ["take-over", "remove-nvidias"] {
        fleet.refusal(&format!("kubectl gpu-driver migrate --task {task}")).await?;
    }
    let script = commands_of(&fleet.forecast("").await?);
    let install = script.iter().position(|it| it.contains("helm upgrade")).context("nothing is installed")?;
    fleet.run(&script[..=install].join("\n")).await?;
    let refusal = fleet.refusal("kubectl gpu-driver migrate --task remove-nvidias").await?;
    ensure!(refusal.contains("no pod of Deployment gpu-driver-operator is at work"), "{refusal}");
    ensure!(lab.get("Deployment", "gpu-operator").await?["spec"]["replicas"] == 1);

    let said = fleet.run(&commands("migrating.md", "2.")?).await?;
    ensure!(said.contains("The migration is done") && !said.contains("makes no ClusterPolicy"), "{said}");
    fleet.keeps(&pods).await?;
    fleet.upgrades_with_helm(OLD).await
}
