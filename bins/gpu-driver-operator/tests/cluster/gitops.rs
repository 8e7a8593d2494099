//! The chart without Helm's own install: rendered by `helm template`, then applied and removed as Argo CD does.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{
    GpuJob, Lab, NodeSpec, OPERATOR, Operator, OperatorOptions, Pods, chart_folder, parse_yaml,
};
use serde_json::{Value, json};

use crate::argo_health::Judge;
use crate::support::*;

const BAD: &str = "600.00.01";
const DRIVER: &str = "NVIDIADriver";
/// kstatus takes a resource of a kind that it does not know as done until its status says otherwise.
const WITHOUT_STATUS: &str = "Current";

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
    let manifest = render(&lab, "all.yaml", &values(OLD, json!({})), &[]).await?;
    from_install_to_removal(&lab, &manifest, &Judge::Lua).await
}

async fn from_install_to_removal(lab: &Lab, manifest: &str, judge: &Judge) -> Result<()> {
    let nodes = lab.add_nodes(NodeSpec::new("gpu").needs_plugin().times(2)).await?;
    let driver = Group::of(lab, DRIVER, "default", &nodes);

    // Hooks are applied like any other object here, and the lab runs their Jobs.
    apply(lab, manifest).await?;
    judge.sees(lab, DRIVER, "default", "Progressing The operator has not seen", WITHOUT_STATUS).await?;
    let operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
    driver.runs(OLD).await?;
    judge.sees(lab, DRIVER, "default", "Healthy", "Current").await?;
    judge.sees(lab, "ClusterPolicy", "cluster-policy", "Healthy", "Current").await?;
    let only_the_crd_hook_has_run = || async {
        let jobs = lab.list("Job", "").await?;
        let is_it = |job: &Value| job["metadata"]["name"] == "gpu-driver-operator-apply-crds";
        verify!(matches!(&jobs[..], [job] if is_it(job) && job["status"]["succeeded"] == 1), "{jobs:?}")
    };
    lab.eventually("only the CRD hook has run", only_the_crd_hook_has_run).await?;
    nothing_has_drifted(lab, manifest).await?;

    a_failing_component_shows(lab, &operator, judge).await?;
    a_rollout_shows_each_health(&driver, &operator, judge).await?;
    it_goes_in_waves(&driver, manifest).await?;
    a_gpu_cluster_shows_its_health(lab, judge).await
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

async fn a_failing_component_shows(lab: &Lab, operator: &Operator, judge: &Judge) -> Result<()> {
    let gpus = r#"gpu_driver_node_gpus{node="gpu-1",driver="default"}"#;
    has_metric(lab, operator, gpus, 8).await?;
    let broken = lab.hold_unready(Pods::device_plugins().on("gpu-1"));
    has_metric(lab, operator, &failing("devicePlugin"), 1).await?;
    has_metric(lab, operator, &failing("toolkit"), 0).await?;
    has_metric(lab, operator, gpus, 0).await?;
    judge.sees(lab, "ClusterPolicy", "cluster-policy", "Progressing OperandNotReady", "InProgress").await?;
    lab.release(broken);
    has_metric(lab, operator, gpus, 8).await
}

async fn a_rollout_shows_each_health(driver: &Group<'_>, operator: &Operator, judge: &Judge) -> Result<()> {
    let lab = driver.lab;
    let mut before = driver.ready().await?;
    before["metadata"]["generation"] = 99.into();
    judge
        .finds(lab, &before, "Progressing", "InProgress")
        .context("the status of an earlier spec counted")?;

    sync_driver(lab, values(NEW, json!({"paused": true}))).await?;
    judge.sees(lab, DRIVER, "default", "Suspended Paused", "InProgress").await?;
    judge
        .sees(lab, "ClusterPolicy", "cluster-policy", "Healthy Its components are ready", "InProgress")
        .await?;

    let loading = lab.hold_unready(Pods::drivers().image(NEW));
    sync_driver(lab, values(NEW, json!({"canary": {"manual": true}}))).await?;
    driver.in_state(0, "pod-restart-required").await?;
    judge.sees(lab, DRIVER, "default", "Progressing Upgrading", "InProgress").await?;
    has_metric(lab, operator, r#"gpu_driver_gpus{driver="default",state="out-of-service"}"#, 8).await?;
    has_metric(lab, operator, &failing("devicePlugin"), 0).await?;
    ensure!(!operator.metrics().await?.contains(r#"node="gpu-0""#), "a node in an upgrade has lost no GPU");
    lab.release(loading);
    judge.sees(lab, DRIVER, "default", "Suspended AwaitingPromotion", "InProgress").await?;
    let lost = operator.metric(r#"gpu_driver_gpu_out_of_service_seconds_total{driver="default"}"#).await?;
    ensure!(lost > 0.0, "no GPU time was lost");

    let _crashing = lab.crash_loop(BAD, 11);
    sync_driver(lab, values(BAD, json!({}))).await?;
    judge.sees(lab, DRIVER, "default", "Degraded RolledBack", "Failed").await?;
    // Helm would wait out its timeout for a ClusterPolicy that was still reconciling.
    judge
        .sees(
            lab,
            "ClusterPolicy",
            "cluster-policy",
            "Degraded RolledBack: NVIDIADriver default has stalled",
            "Failed",
        )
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

async fn a_gpu_cluster_shows_its_health(lab: &Lab, judge: &Judge) -> Result<()> {
    lab.create(gpu_cluster(json!({}))).await?;
    judge.sees(lab, "GPUCluster", "gpu-cluster", "Healthy", "Current").await?;
    if !lab.has_dra() {
        return Ok(());
    }
    let unusable = json!({
        "metadata": {"annotations": {keys::DEPLOY_COMPONENTS: "true"}},
        "spec": {"draDriver": {"version": "no such tag"}},
    });
    lab.patch("GPUCluster", "gpu-cluster", unusable).await?;
    judge.sees(lab, "GPUCluster", "gpu-cluster", "Degraded ReconcileFailed", "Failed").await
}

mod real_programs {
    use std::path::PathBuf;
    use std::time::{SystemTime, UNIX_EPOCH};

    use gpu_driver_lab::{NAMESPACE, Tools};

    use super::*;

    fn program(variable: &str) -> Result<PathBuf> {
        std::env::var_os(variable).map(PathBuf::from).with_context(|| format!("{variable} is not set"))
    }

    fn judge() -> Result<Judge> {
        Ok(Judge::Real {
            argo_cd: program("GPU_DRIVER_ARGOCD_HEALTH")?,
            kstatus: program("GPU_DRIVER_KSTATUS")?,
        })
    }

    /// Builds the chart with these fields in its `helmCharts` entry, and returns the manifest's path.
    async fn kustomize(lab: &Lab, fields: Value) -> Result<String> {
        let folder = lab.folder().join("kustomization");
        std::fs::create_dir_all(folder.join("charts"))?;
        let chart = json!({"name": "gpu-driver-operator", "releaseName": OPERATOR, "namespace": NAMESPACE});
        let kustomization = json!({"helmCharts": [merged(chart, fields)]});
        std::fs::write(folder.join("kustomization.yaml"), kustomization.to_string())?;

        let [chart, charts, helm, manifest, folder] = [
            chart_folder(),
            folder.join("charts"),
            Tools::find()?.path("helm"),
            folder.join("all.yaml"),
            folder,
        ]
        .map(|path| path.to_string_lossy().into_owned());
        lab.run_program("cp", &["-R", &chart, &charts]).await?;
        // It has the cluster's kubeconfig, as on an administrator's machine.
        let build = ["build", "--enable-helm", "--helm-command", &helm, &folder];
        let objects = lab.run_program(program("GPU_DRIVER_KUSTOMIZE")?, &build).await?;
        ensure!(!objects.contains("pre-delete"), "kustomize has rendered the uninstall hook");
        std::fs::write(&manifest, objects)?;
        Ok(manifest)
    }

    #[tokio::test]
    #[ignore = "needs GPU_DRIVER_ARGOCD_HEALTH, GPU_DRIVER_KSTATUS and GPU_DRIVER_KUSTOMIZE"]
    async fn kustomized_manifests_do_no_harm_and_argo_cd_and_flux_follow_their_rollout() -> Result<()> {
        let (judge, lab) = (judge()?, Lab::start().await?);
        let manifest = kustomize(&lab, json!({"valuesInline": values(OLD, json!({}))})).await?;
        from_install_to_removal(&lab, &manifest, &judge).await
    }

    /// The states of the table in docs/gitops.md that one rollout does not pass through.
    #[tokio::test]
    #[ignore = "needs GPU_DRIVER_ARGOCD_HEALTH, GPU_DRIVER_KSTATUS and GPU_DRIVER_KUSTOMIZE"]
    async fn argo_cd_and_flux_tell_a_wait_from_a_failure() -> Result<()> {
        let (judge, lab) = (judge()?, Lab::start().await?);
        let fields = json!({"includeCRDs": true, "skipHooks": true, "valuesInline": no_default_driver()});
        apply(&lab, &kustomize(&lab, fields).await?).await?;
        ensure!(lab.list("Job", "").await?.is_empty(), "a hook was applied");
        let _operator = lab.start_operator(BINARY, OperatorOptions::default()).await?;
        let _crashing = lab.crash_loop(BAD, 11);

        let hour = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs() / 3600;
        let [start, end] = [3, 5].map(|later| format!("{:02}:00", (hour + later) % 24));
        let closed = json!({"windows": [{"start": start, "end": end}]});
        let too_large = json!({"maxUnavailable": 1, "together": {"key": "group"}});
        for (name, policy, version, argo, flux) in [
            ("window", closed, NEW, "Suspended OutsideWindow", "InProgress"),
            ("manual", json!({"autoUpgrade": false}), NEW, "Suspended AutoUpgradeOff", "InProgress"),
            ("halt", json!({"onFailure": "Halt"}), BAD, "Degraded Halted", "Failed"),
            ("stuck", too_large, NEW, "Degraded GroupTooLarge", "Failed"),
        ] {
            let group = Group::new(&lab, name, 2, json!({"upgradePolicy": policy})).await?;
            group.set(json!({"version": version})).await?;
            judge.sees(&lab, DRIVER, name, argo, flux).await?;
        }

        Group::create(&lab, "first", 1, json!({"version": BAD})).await?;
        judge.sees(&lab, DRIVER, "first", "Degraded", "Failed").await?;
        Group::create(&lab, "unusable", 1, json!({"version": "no such tag"})).await?;
        judge.sees(&lab, DRIVER, "unusable", "Degraded ReconcileFailed", "Failed").await
    }
}
