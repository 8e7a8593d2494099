//! The chart without Helm's own install: rendered by `helm template`, then applied and removed as Argo CD does.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{
    GpuJob, Lab, NodeSpec, OPERATOR, Operator, OperatorOptions, Pods, chart_folder, parse_yaml,
};
use serde_json::{Value, json};

use crate::argo_health::{health_of, shows};
use crate::support::*;

const BAD: &str = "600.00.01";
const DRIVER: &str = "NVIDIADriver";

fn values(version: &str, upgrade_policy: Value) -> Value {
    let policy = merged(json!({"maxUnavailable": "100%"}), upgrade_policy);
    json!({"driver": {"version": version, "upgradePolicy": policy}})
}

/// Renders the chart into a file of this name, and returns its path.
async fn render(lab: &Lab, name: &str, values: &Value, flags: &[&str]) -> Result<String> {
    let [file, manifest, chart] = [lab.folder().join("values.json"), lab.folder().join(name), chart_folder()]
        .map(|path| path.to_string_lossy().into_owned());
    std::fs::write(&file, values.to_string())?;
    std::fs::write(
        &manifest,
        lab.helm(&[&["template", OPERATOR, &chart, "--values", &file], flags].concat()).await?,
    )?;
    Ok(manifest)
}

async fn apply(lab: &Lab, manifest: &str) -> Result<()> {
    lab.kubectl(&["apply", "--server-side", "--validate=false", "--filename", manifest]).await.map(drop)
}

/// Applies only the driver, which is all that these values change.
async fn sync_driver(lab: &Lab, values: Value) -> Result<()> {
    apply(lab, &render(lab, "driver.yaml", &values, &["--show-only=templates/nvidiadriver.yaml"]).await?)
        .await
}

#[tokio::test]
async fn rendered_manifests_do_no_harm_show_no_drift_report_their_health_and_go_in_waves() -> Result<()> {
    let lab = Lab::start().await?;
    let nodes = lab.add_nodes(NodeSpec::new("gpu").needs_plugin().times(2)).await?;
    let driver = Group::of(&lab, DRIVER, "default", &nodes);

    // Hooks are applied like any other object here, and the lab runs their Jobs.
    let manifest = render(&lab, "all.yaml", &values(OLD, json!({})), &[]).await?;
    apply(&lab, &manifest).await?;
    shows(&lab, DRIVER, "default", "Progressing The operator has not seen").await?;
    let operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    driver.runs(OLD).await?;
    shows(&lab, DRIVER, "default", "Healthy").await?;
    shows(&lab, "ClusterPolicy", "cluster-policy", "Healthy").await?;
    let only_the_crd_hook_has_run = || async {
        let jobs = lab.list("Job", "").await?;
        let is_it = |job: &Value| job["metadata"]["name"] == "gpu-driver-operator-apply-crds";
        verify!(matches!(&jobs[..], [job] if is_it(job) && job["status"]["succeeded"] == 1), "{jobs:?}")
    };
    lab.eventually("only the CRD hook has run", only_the_crd_hook_has_run).await?;
    nothing_has_drifted(&lab, &manifest).await?;

    a_failing_component_shows(&lab, &operator).await?;
    a_rollout_shows_each_health(&driver, &operator).await?;
    it_goes_in_waves(&driver, &manifest).await?;
    a_gpu_cluster_shows_its_health(&lab).await
}

async fn nothing_has_drifted(lab: &Lab, manifest: &str) -> Result<()> {
    // Flux asks the same of the API server: would applying it again change anything?
    lab.kubectl(&["diff", "--server-side", "--filename", manifest]).await?;

    let live =
        lab.kubectl(&["get", "--show-managed-fields", "--output=json", "--filename", manifest]).await?;
    let live: Value = serde_json::from_str(&live)?;
    let writers = items(&live["items"]).iter().flat_map(|object| items(&object["metadata"]["managedFields"]));
    let others = writers.filter(|it| it["manager"] != "kubectl" && it["subresource"] != "status");
    let written: Vec<_> = others.map(|writer| &writer["fieldsV1"]).collect();
    let finalizer =
        json!({"f:metadata": {"f:finalizers": {".": {}, "v:\"nvidia.com/gpu-driver-drain\"": {}}}});
    ensure!(written == [&finalizer], "besides status, others have written {written:?}");

    // The lab has installed the chart's CRDs, as Argo CD does, and the hook has applied the program's over them.
    for plural in ["nvidiadrivers", "clusterpolicies", "gpuclusters"] {
        let crd = lab.get("CustomResourceDefinition", &format!("{plural}.nvidia.com")).await?;
        ensure!(crd["metadata"]["generation"] == 1, "the hook changes the chart's CRD of {plural}");
    }
    Ok(())
}

async fn has_metric(lab: &Lab, operator: &Operator, series: &str, value: u8) -> Result<()> {
    let line = format!("{series} {value}");
    let check = || async {
        let metrics = operator.metrics().await?;
        verify!(metrics.lines().any(|it| it == line), "{metrics}")
    };
    lab.eventually(&format!("the metrics have {line}"), check).await
}

fn failing(component: &str) -> String {
    format!(
        r#"gpu_driver_component_failing{{resource="clusterpolicy/cluster-policy",component="{component}"}}"#
    )
}

async fn a_failing_component_shows(lab: &Lab, operator: &Operator) -> Result<()> {
    let gpus = r#"gpu_driver_node_gpus{node="gpu-1",driver="default"}"#;
    has_metric(lab, operator, gpus, 8).await?;
    let broken = lab.hold_unready(Pods::device_plugins().on("gpu-1"));
    has_metric(lab, operator, &failing("devicePlugin"), 1).await?;
    has_metric(lab, operator, &failing("toolkit"), 0).await?;
    has_metric(lab, operator, gpus, 0).await?;
    shows(lab, "ClusterPolicy", "cluster-policy", "Progressing OperandNotReady").await?;
    lab.release(broken);
    has_metric(lab, operator, gpus, 8).await
}

async fn a_rollout_shows_each_health(driver: &Group<'_>, operator: &Operator) -> Result<()> {
    let lab = driver.lab;
    let mut before = driver.ready().await?;
    before["metadata"]["generation"] = 99.into();
    ensure!(health_of(lab, &before)?.starts_with("Progressing"), "the status of an earlier spec counted");

    sync_driver(lab, values(NEW, json!({"paused": true}))).await?;
    shows(lab, DRIVER, "default", "Suspended Paused").await?;
    shows(lab, "ClusterPolicy", "cluster-policy", "Healthy Its components are ready").await?;

    let loading = lab.hold_unready(Pods::drivers().image(NEW));
    sync_driver(lab, values(NEW, json!({"canary": {"manual": true}}))).await?;
    driver.in_state(0, "pod-restart-required").await?;
    shows(lab, DRIVER, "default", "Progressing Upgrading").await?;
    has_metric(lab, operator, r#"gpu_driver_gpus{driver="default",state="out-of-service"}"#, 8).await?;
    has_metric(lab, operator, &failing("devicePlugin"), 0).await?;
    ensure!(!operator.metrics().await?.contains(r#"node="gpu-0""#), "a node in an upgrade has lost no GPU");
    lab.release(loading);
    shows(lab, DRIVER, "default", "Suspended AwaitingPromotion").await?;
    let lost = operator.metric(r#"gpu_driver_gpu_out_of_service_seconds_total{driver="default"}"#).await?;
    ensure!(lost > 0.0, "no GPU time was lost");

    let _crashing = lab.crash_loop(BAD, 11);
    sync_driver(lab, values(BAD, json!({}))).await?;
    shows(lab, DRIVER, "default", "Degraded RolledBack").await?;
    // Helm would wait out its timeout for a ClusterPolicy that was still reconciling.
    shows(lab, "ClusterPolicy", "cluster-policy", "Degraded RolledBack: NVIDIADriver default has stalled")
        .await
}

/// Argo CD deletes the latest wave first, in the foreground, and goes on when that is gone.
async fn it_goes_in_waves(driver: &Group<'_>, manifest: &str) -> Result<()> {
    let lab = driver.lab;
    let objects = parse_yaml(&std::fs::read_to_string(manifest)?)?;
    let is_later = |object: &&Value| object["metadata"]["annotations"]["argocd.argoproj.io/sync-wave"] == "1";
    let later: Vec<_> = objects.iter().filter(is_later).map(|it| text(&it["kind"])).collect();
    ensure!(later == ["ClusterPolicy", DRIVER], "{later:?}");

    let monitor = lab.monitor().await?;
    let mut working = None;
    for (position, node) in driver.nodes.iter().enumerate() {
        if driver.node(position).await?["spec"]["unschedulable"] != true {
            working = Some(node);
        }
    }
    let job = lab.run_job(GpuJob::on(working.context("no node is in service")?)).await?;
    let both = ["clusterpolicy/cluster-policy", "nvidiadriver/default"];
    lab.kubectl(&[&["delete", "--cascade=foreground", "--timeout=2m"], &both[..]].concat()).await?;
    ensure!(lab.find("Pod", &job).await?.is_none() && lab.driver_pods().await?.is_empty());
    driver.released().await?;
    assert_safe(&monitor).await
}

async fn a_gpu_cluster_shows_its_health(lab: &Lab) -> Result<()> {
    lab.create(gpu_cluster(json!({}))).await?;
    shows(lab, "GPUCluster", "gpu-cluster", "Healthy").await?;
    if !lab.has_dra() {
        return Ok(());
    }
    let unusable = json!({
        "metadata": {"annotations": {keys::DEPLOY_COMPONENTS: "true"}},
        "spec": {"draDriver": {"version": "no such tag"}},
    });
    lab.patch("GPUCluster", "gpu-cluster", unusable).await?;
    shows(lab, "GPUCluster", "gpu-cluster", "Degraded ReconcileFailed").await
}
