//! `plan` against what then happens, and the plugin in the hands of someone who may only look.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gpu_driver_api::Reason;
use gpu_driver_lab::{GpuJob, NAMESPACE, NodeSpec};
use serde_json::{Value, json};

use crate::fixture::{Fixture, HALTED, Run, text};
use crate::fleet::{Fleet, NEW, OLD};

#[tokio::test]
async fn a_plan_writes_nothing_and_comes_true() -> Result<()> {
    let lab = Fixture::start().await?;
    lab.add_validator().await?;
    a_viewer_can_plan_and_nothing_is_written(&lab).await?;
    tokio::try_join!(
        nodes_are_drained_moved_and_left_alone_as_planned(&lab),
        blockers_are_foretold(&lab),
        a_changed_config_map_reaches_the_driver(&lab),
        a_field_left_out_is_removed_as_kubectl_would(&lab),
    )
    .map(drop)
}

/// A kubeconfig that may read what drivers are made from, but for Secrets, RBAC and Deployments.
async fn viewer(lab: &Fixture) -> Result<PathBuf> {
    let (rbac, metadata) = ("rbac.authorization.k8s.io", json!({"name": "viewer"}));
    let resources = [
        "nodes",
        "pods",
        "configmaps",
        "daemonsets",
        "controllerrevisions",
        "poddisruptionbudgets",
        "nvidiadrivers",
        "clusterpolicies",
        "gpuclusters",
    ];
    let rules = json!([{"apiGroups": ["*"], "resources": resources, "verbs": ["get", "list", "watch"]}]);
    lab.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await?;
    lab.apply(json!({"apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": metadata, "rules": rules})).await?;
    lab.apply(json!({
        "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": "viewer"},
        "subjects": [{"kind": "ServiceAccount", "name": "viewer", "namespace": NAMESPACE}],
    }))
    .await?;
    lab.kubeconfig_for("viewer").await
}

/// What a plan could have changed. Status is left out, since controllers may still be writing it.
async fn intent(lab: &Fixture) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for kind in ["NVIDIADriver", "DaemonSet", "Node"] {
        let objects = lab.list(kind, "").await?;
        all.extend(objects.iter().map(|object| json!([object["metadata"]["uid"], object["spec"]])));
    }
    Ok(all)
}

async fn a_viewer_can_plan_and_nothing_is_written(lab: &Fixture) -> Result<()> {
    let viewer = viewer(lab).await?;
    lab.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}, "stringData": {"A": "b"}})).await?;
    let (open, secret) = tokio::try_join!(
        Fleet::new(lab, "open", 2, json!({})),
        Fleet::of(lab, "secret", vec![NodeSpec::new("secret-0")], json!({"secretEnv": "token"})),
    )?;
    let (before, upgrade) = (intent(lab).await?, open.manifest(json!({"version": NEW})));
    let created = "apiVersion: nvidia.com/v1alpha1\nkind: NVIDIADriver\nmetadata: {name: fresh}\nspec: {version: '580', default: true}";
    let saved = format!(
        "\u{feff}# Drivers\n---\n{{apiVersion: v1, kind: Service, metadata: {{name: s}}}}\n---\n{upgrade}\n---\n{created}"
    );
    let expected = [
        "NVIDIADriver/open would be changed",
        "fresh would be created",
        "2 nodes drained",
        "2 waves",
        "Service/s",
    ];
    let saved = saved.replace('\n', "\r\n");
    lab.plan(&saved, &[]).await?.says(0, &expected)?;
    lab.plan(&saved, &["--server-side"]).await?.says(0, &expected)?;
    lab.plan(&created.replace("version", "verison"), &[])
        .await?
        .says(1, &["unknown field \"spec.verison\""])?;
    lab.plan(&created.replace("v1alpha1", "v1"), &[])
        .await?
        .says(1, &["write `apiVersion: nvidia.com/v1alpha1`"])?;

    let as_viewer = async |args: &[&str], input: &str| Run::of(&viewer, args, input.as_bytes()).await;
    let planned = as_viewer(&["plan", "-f", "-"], &saved).await?;
    planned.says(0, &expected)?;
    planned.says(0, &["the API server has not checked", "secret reads a Secret"])?;
    as_viewer(&["plan", "-f", "-"], &secret.manifest(json!({"version": NEW})))
        .await?
        .says(1, &["may not list Secrets"])?;
    as_viewer(&["explain", "secret-0"], "")
        .await?
        .says(0, &["secret, because the driver selects fleet=secret", "nothing"])?;
    as_viewer(&["pause", "open"], "").await?.says(1, &["cannot patch open", "forbidden"])?;
    ensure!(intent(lab).await? == before, "something was written");

    // The options that kubectl has.
    let (nowhere, kubeconfig) = (lab.folder().join("none"), lab.kubeconfig().display().to_string());
    let context = lab.kubectl(&["config", "current-context"]).await?;
    let args = ["status", "--kubeconfig", &kubeconfig, "--context", context.trim(), "-o", "yaml"];
    let status = gpu_driver_lab::parse_yaml(&Run::of(&nowhere, &args, b"").await?.out)?;
    ensure!(status[0]["outcome"] == "done" && status[0]["drivers"][0]["nodes"]["updated"] == 2, "{status:?}");
    lab.plugin(&["status", "--context", "other"]).await?.says(1, &["--context", "other"])?;
    lab.plugin(&["explain", "open-0", "-n", "default"])
        .await?
        .says(1, &["runs in namespace gpu-operator"])?;
    lab.plugin(&["explain", "nobody"]).await?.says(1, &["there is no node \"nobody\""])?;
    lab.plugin(&["hold", "node/open-0"]).await?.says(1, &["there is no node"])?;
    lab.plugin(&["explain", "control-plane"]).await?.says(0, &["none, because the node has no GPU label"])?;
    lab.plugin(&["pause", "cluster-policy"])
        .await?
        .says(1, &["runs no driver of its own", "open, secret"])?;
    ensure!(!lab.plugin(&["status"]).await?.out.contains('\x1b'), "colour went into a pipe");
    Ok(())
}

async fn nodes_are_drained_moved_and_left_alone_as_planned(lab: &Fixture) -> Result<()> {
    let roles = ["stays", "stays", "moves", "leaves"];
    let nodes = roles
        .iter()
        .enumerate()
        .map(|(index, role)| NodeSpec::new(format!("mix-{index}")).label("role", role));
    let policy = json!({"waitForCompletion": {"podSelector": "app=checkpoint"}});
    let fleet = Fleet::of(lab, "mix", nodes.collect(), json!({"upgradePolicy": policy})).await?;
    lab.run_jobs_on(&fleet.nodes).await?;
    lab.run_job(GpuJob::on("mix-0").named("web").without_gpu()).await?;
    let awaited = lab.run_job(GpuJob::on("mix-1").named("checkpoint").label("app", "checkpoint")).await?;

    let narrowed = json!({"version": NEW, "nodeSelector": {"role": "stays"}});
    let receiver = json!({
        "apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": {"name": "receiver"},
        "spec": {"version": OLD, "nodeSelector": {"role": "moves"}},
    });
    let mut forecast =
        fleet.forecast(&format!("{}\n---\n{receiver}", fleet.manifest(narrowed.clone()))).await?;
    let effects: Vec<_> = forecast.nodes.values().map(|node| text(&node["effect"])).collect();
    ensure!(effects == ["drain", "drain", "move", "remove"], "{}", forecast.plan);
    ensure!(forecast.nodes["mix-1"]["waitsFor"] == json!([awaited]), "{}", forecast.plan);
    ensure!(forecast.nodes["mix-2"]["driver"] == "receiver", "{}", forecast.plan);
    ensure!(forecast.waves().len() == 3, "{}", forecast.plan);

    // Two drivers do not keep step with each other, so only the order within each can be held to.
    forecast.nodes.remove("mix-2");
    // A node that loses its driver need not wait for the DaemonSet's update, and may or may not be ahead of it.
    forecast.unordered.push("mix-3");
    lab.create(receiver).await?;
    fleet.edit(narrowed).await?;
    fleet.waits("mix-1", Reason::WaitingForJobs).await?;
    fleet.node_runs("mix-2", &format!("nvcr.io/nvidia/driver:{OLD}")).await?;
    lab.finish_job(&awaited).await?;
    fleet.follows(&forecast).await
}

async fn blockers_are_foretold(lab: &Fixture) -> Result<()> {
    let policy = json!({"order": "Name", "podDeletion": {"timeoutSeconds": 1}});
    let fleet = Fleet::new(lab, "stuck", 3, policy).await?;
    lab.run_job(GpuJob::on("stuck-0").label("app", "guarded")).await?;
    lab.run_job(GpuJob::on("stuck-1").empty_dir()).await?;
    lab.apply(json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "guard", "namespace": "default"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}},
    }))
    .await?;
    let shown = [
        "stuck-0 (left cordoned): DisruptionBudget",
        "PodDisruptionBudget guard",
        "EmptyDirPod",
        "stuck-2: ",
    ];
    lab.plan(&fleet.manifest(json!({"version": NEW})), &[]).await?.says(HALTED, &shown)?;
    let forecast = fleet.upgrade().await?;
    ensure!(forecast.nodes.values().all(|node| node["effect"] == "blocked"), "{}", forecast.plan);
    fleet.follows(&forecast).await
}

async fn a_changed_config_map_reaches_the_driver(lab: &Fixture) -> Result<()> {
    let parameters = |value: &str| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "modules"}, "data": {"nvidia.conf": value}});
    lab.apply(parameters("A=0")).await?;
    let spec = json!({"kernelModuleConfig": {"name": "modules"}});
    let fleet = Fleet::of(lab, "config", vec![NodeSpec::new("config-0")], spec).await?;
    let placement_only =
        fleet.change(json!({"tolerations": [{"key": "more", "operator": "Exists"}]})).await?;
    ensure!(placement_only.nodes["config-0"]["effect"] == "none", "{}", placement_only.plan);
    fleet.becomes("is ready", |status| status["state"] == "ready").await?;
    fleet.follows(&placement_only).await?;

    let forecast = fleet.forecast(&parameters("A=1").to_string()).await?;
    ensure!(forecast.nodes["config-0"]["effect"] == "drain", "{}", forecast.plan);
    lab.apply(parameters("A=1")).await?;
    fleet.follows(&forecast).await?;

    // Other contents only need a new pod.
    let repository = |value: &str| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "repository"}, "data": {"mirror.list": value}});
    lab.apply(repository("first")).await?;
    let spec = json!({"repoConfig": {"name": "repository"}});
    let fleet = Fleet::of(lab, "mirror", vec![NodeSpec::new("mirror-0")], spec).await?;
    let forecast = fleet.forecast(&repository("second").to_string()).await?.for_new_contents();
    ensure!(forecast.nodes["mirror-0"]["effect"] == "restart", "{}", forecast.plan);
    lab.apply(repository("second")).await?;
    fleet.follows(&forecast).await
}

async fn a_field_left_out_is_removed_as_kubectl_would(lab: &Fixture) -> Result<()> {
    let file = lab.folder().join("applied.yaml");
    let apply = async |manifest: &str| {
        std::fs::write(&file, manifest)?;
        lab.kubectl(&["apply", "--validate=false", "--openapi-patch=false", "-f", &file.to_string_lossy()])
            .await
    };
    let plain = "apiVersion: nvidia.com/v1alpha1\nkind: NVIDIADriver\nmetadata: {name: applied}\n\
        spec:\n  version: 580.105.08\n  nodeSelector: {fleet: applied}\n";
    let nodes = lab.add_nodes([NodeSpec::new("applied-0").label("fleet", "applied")]).await?;
    apply(&format!("{plain}  env: [{{name: A, value: b}}]\n")).await?;
    let fleet = Fleet::existing(lab, "NVIDIADriver", "applied", nodes).await?;

    let forecast = fleet.forecast(plain).await?;
    ensure!(forecast.nodes["applied-0"]["effect"] == "drain", "{}", forecast.plan);
    apply(plain).await?;
    fleet.follows(&forecast).await
}
