//! Policies, webhooks and a rival controller.

use anyhow::{Context, Result, ensure};
use gpu_driver_lab::{Answer, GpuJob, Lab, NodeSpec, Requests, Webhook, status_code};
use serde_json::{Value, json};

#[tokio::test]
async fn others_refuse_rewrite_and_undo_writes() -> Result<()> {
    let lab = Lab::builder().without_crds().start().await?;
    lab.add_node(NodeSpec::new("gpu")).await?;
    a_policy_refuses_what_it_matches_until_lifted(&lab).await?;
    a_webhook_throttles_or_hangs(&lab).await?;
    a_webhook_rewrites_a_driver_under_its_job(&lab).await?;
    a_rival_undoes_each_cordon(&lab).await
}

async fn a_policy_refuses_what_it_matches_until_lifted(lab: &Lab) -> Result<()> {
    let cordons = Requests::new(&["UPDATE"], &["nodes"]).when("has(object.spec.unschedulable)");
    let policy = lab.refuse(cordons, "no cordons here").await?;
    let refusal = lab.set_cordoned("gpu", true).await.err().context("the cordon went through")?;
    assert_eq!(status_code(&refusal), Some(403));
    assert!(format!("{refusal:#}").contains("no cordons here"), "{refusal:#}");
    lab.label_node("gpu", json!({"other": "writes-pass"})).await?;
    lab.lift(policy).await?;
    lab.set_cordoned("gpu", true).await?;
    lab.set_cordoned("gpu", false).await
}

async fn a_webhook_throttles_or_hangs(lab: &Lab) -> Result<()> {
    let requests = Requests::new(&["CREATE"], &["configmaps"]).in_namespace("default");
    let webhook = Webhook::validating(requests, |review| match review.name.as_str() {
        "throttled" => Answer::Refuse(429, "slow down".into()),
        "stuck" => Answer::Hang,
        _ => Answer::Allow,
    });
    let webhook = lab.add_webhook(webhook.timeout_seconds(3)).await?;
    let create = |namespace: &str, name: &str| {
        let metadata = json!({"namespace": namespace, "name": name});
        lab.create(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}))
    };
    create("default", "allowed").await?;
    create("gpu-operator", "throttled").await?;
    assert_eq!(create("default", "throttled").await.err().as_ref().and_then(status_code), Some(429));
    assert_eq!(create("default", "stuck").await.err().as_ref().and_then(status_code), Some(500));
    lab.lift(webhook).await?;
    create("default", "stuck").await.map(drop)
}

async fn a_webhook_rewrites_a_driver_under_its_job(lab: &Lab) -> Result<()> {
    let driver = GpuJob::on("gpu").named("driver").label("app.kubernetes.io/component", "nvidia-driver");
    let driver = lab.run_job(driver).await?;
    lab.run_job(GpuJob::on("gpu")).await?;
    let monitor = lab.monitor().await?;
    lab.add_webhook(Webhook::mirroring_images(Requests::new(&["UPDATE"], &["pods"]))).await?;
    let pod = lab.patch("Pod", &driver, json!({"metadata": {"annotations": {"any": "write"}}})).await?;
    assert_eq!(pod["spec"]["containers"][0]["image"], "mirror.example/registry.example/workload:v1");
    let history = monitor.sync().await?;
    let restarts: Vec<_> =
        history.drivers_restarted_under_jobs().iter().map(|restart| &restart.pod).collect();
    assert_eq!(restarts, ["driver"]);
    Ok(())
}

async fn a_rival_undoes_each_cordon(lab: &Lab) -> Result<()> {
    let uncordon = |node: &Value| {
        (node["spec"]["unschedulable"] == true).then(|| json!({"spec": {"unschedulable": null}}))
    };
    let rival = lab.add_rival("Node", uncordon).await?;
    for round in 1..=2 {
        lab.set_cordoned("gpu", true).await?;
        lab.eventually("the rival has uncordoned the node", || async {
            ensure!(
                rival.writes() == round && lab.get("Node", "gpu").await?["spec"]["unschedulable"].is_null()
            );
            Ok(())
        })
        .await?;
    }
    Ok(())
}
