//! Evictions as other operators and schedulers expect them, and validators that prove something.

use anyhow::{Context, Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{GpuJob, Lab, OPENS_GPU, is_ready};
use serde_json::{Value, json};

use crate::support::*;

#[tokio::test]
async fn pods_are_evicted_as_the_ecosystem_expects() -> Result<()> {
    let cluster = Cluster::start().await?;
    let monitor = cluster.monitor().await?;
    tokio::try_join!(
        a_protected_pod_is_really_asked_for(&cluster),
        a_drain_evicts_what_it_can_and_ends(&cluster),
        a_job_that_would_fail_is_waited_for_and_reported(&cluster),
        shared_gpus_are_known(&cluster),
        claims_count_only_on_a_node(&cluster),
        a_daemon_set_that_holds_the_driver_has_a_setting(&cluster),
        only_a_validator_of_the_new_driver_counts(&cluster),
    )?;
    assert_safe(&monitor).await
}

async fn finishes(group: &Group<'_>) -> Result<()> {
    group.runs(NEW).await?;
    group.released().await
}

async fn protect(lab: &Lab, app: &str) -> Result<()> {
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": app}}});
    let metadata = json!({"name": app, "namespace": "default"});
    lab.create(
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}),
    )
    .await
    .map(drop)
}

/// Adds a Deployment or DaemonSet in `default` whose pods, labelled `app=<app>`, go to the group's nodes.
async fn add_workload(group: &Group<'_>, kind: &str, app: &str, template: Value) -> Result<()> {
    let spec = json!({
        "nodeSelector": {"group": group.name}, "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "main", "image": "main"}],
    });
    let template = merged(json!({"metadata": {"labels": {"app": app}}, "spec": spec}), template);
    let workload = json!({
        "apiVersion": "apps/v1", "kind": kind, "metadata": {"name": app, "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": app}}, "template": template},
    });
    group.lab.create(workload).await.map(drop)
}

/// Waits for a ready pod with this `app` label, and gives its `namespace/name`.
async fn ready_pod(lab: &Lab, app: &str) -> Result<String> {
    let find = || async {
        let pod = lab.list("Pod", &format!("app={app}")).await?.into_iter().find(is_ready).context("none")?;
        Ok(format!("default/{}", text(&pod["metadata"]["name"])))
    };
    lab.eventually(&format!("{app} is ready"), find).await
}

async fn until_evicted(lab: &Lab, pod: &str) -> Result<()> {
    lab.eventually(&format!("{pod} is evicted"), || async { verify!(!is_running(lab, pod).await?) }).await
}

async fn a_protected_pod_is_really_asked_for(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "asked", 1, json!({})).await?;
    let broker = lab.run_job(GpuJob::on("asked-0").named("broker").label("app", "broker")).await?;
    let bystander = lab.run_job(GpuJob::on("asked-0")).await?;
    protect(lab, "broker").await?;
    group.upgrade().await?;
    lab.eventually("its eviction is asked for again", || async {
        let requests = lab.operator_requests()?;
        verify!(requests.iter().filter(|it| it.subresource == "eviction" && it.name == "broker").count() > 1)
    })
    .await?;
    group.blocked(0, "DisruptionBudget", &broker).await?;
    ensure!(is_running(lab, &bystander).await?);
    // The application's operator has seen the request, and moves its pod.
    lab.delete("Pod", &broker).await?;
    finishes(&group).await
}

async fn a_job_that_would_fail_is_waited_for_and_reported(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "fragile", 1, json!({})).await?;
    let spec = json!({
        "nodeName": "fragile-0", "restartPolicy": "OnFailure",
        "containers": [{"name": "main", "image": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}}],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    });
    let mut metadata = json!({"name": "once", "namespace": "default", "labels": {"app": "once"}});
    let job_spec = json!({"backoffLimit": 0, "template": {"spec": spec}});
    let job = lab
        .create(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job_spec}))
        .await?;
    metadata["ownerReferences"] = json!([{
        "apiVersion": "batch/v1", "kind": "Job", "name": "once", "uid": job["metadata"]["uid"], "controller": true,
    }]);
    lab.create(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})).await?;
    let pod = ready_pod(lab, "once").await?;

    group.upgrade().await?;
    group.blocked(0, "JobWouldFail", "backoffLimit").await?;
    group
        .status("has stalled", |it| gpu_driver_lab::condition(it, "Stalled")["reason"] == "JobWouldFail")
        .await?;
    lab.eventually("the node and the driver each have a warning", || async {
        let events =
            lab.kubectl(&["get", "events", "-n", "default", "--field-selector=type=Warning"]).await?;
        let has = |subject| events.lines().any(|it| it.contains(subject) && it.contains("JobWouldFail"));
        verify!(has("node/fragile-0") && has("nvidiadriver/fragile"), "{events}")
    })
    .await?;
    ensure!(is_running(lab, &pod).await? && group.node(0).await?["spec"]["unschedulable"] != true);

    lab.patch("Job", "default/once", json!({"spec": {"backoffLimit": 1}})).await?;
    finishes(&group).await
}

async fn a_drain_evicts_what_it_can_and_ends(lab: &Lab) -> Result<()> {
    let drain = json!({"enable": true, "force": true, "timeoutSeconds": 0});
    let group = Group::new(lab, "drained", 1, json!({"upgradePolicy": {"drain": drain}})).await?;
    add_workload(&group, "Deployment", "returning", json!({})).await?;
    let returning = ready_pod(lab, "returning").await?;
    let job = lab.run_job(GpuJob::on("drained-0").bare()).await?;
    let storage = GpuJob::on("drained-0").named("storage").without_gpu().label("app", "storage");
    let storage = lab.run_job(storage).await?;
    protect(lab, "storage").await?;
    group.upgrade().await?;
    until_evicted(lab, &job).await?;
    until_evicted(lab, &returning).await?;
    ready_pod(lab, "returning").await?;
    ensure!(is_running(lab, &storage).await?);
    lab.delete("PodDisruptionBudget", &storage).await?;
    finishes(&group).await
}

async fn shared_gpus_are_known(lab: &Lab) -> Result<()> {
    let policy = json!({"podDeletion": {"resources": ["example.com/vgpu"]}});
    let group = Group::new(lab, "shared", 1, json!({"upgradePolicy": policy})).await?;
    let job = |name: &str| GpuJob::on("shared-0").named(name).label(OPENS_GPU, "job");
    for (name, resource) in [
        ("volcano", "volcano.sh/vgpu-number"),
        ("class", "deviceclass.resource.kubernetes.io/gpu.nvidia.com"),
        ("named", "example.com/vgpu"),
    ] {
        let container = json!({"name": "main", "image": "main", "resources": {"limits": {resource: 1}}});
        // Older API servers refuse to treat a name in their own domain as an extended resource.
        if name != "class" || lab.has_dra() {
            lab.run_job(job(name).spec_field("containers", json!([container]))).await?;
        }
    }
    let fraction = lab.run_job(job("fraction").without_gpu()).await?;
    lab.patch("Pod", &fraction, json!({"metadata": {"annotations": {"gpu-fraction": "0.5"}}})).await?;
    lab.run_job(job("reservation").bare().label("app", "kai-resource-reservation")).await?;
    group.upgrade().await?;
    finishes(&group).await
}

async fn claims_count_only_on_a_node(lab: &Lab) -> Result<()> {
    if !lab.has_dra() {
        return Ok(());
    }
    let group = Group::new(lab, "claims", 1, json!({})).await?;
    let spec = json!({"devices": {"requests": [{"name": "it", "exactly": {"deviceClassName": "absent"}}]}});
    let object = |kind: &str, name: &str, spec: &Value| json!({"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name, "namespace": "default"}, "spec": spec});
    lab.create(object("ResourceClaimTemplate", "never", &json!({"spec": spec}))).await?;
    let claims = json!([{"name": "it", "resourceClaimTemplateName": "never"}]);
    add_workload(&group, "DaemonSet", "unscheduled", json!({"spec": {"resourceClaims": claims}})).await?;
    lab.eventually("its pod has a claim", || async {
        let pods = lab.list("Pod", "app=unscheduled").await?;
        verify!(pods.iter().any(|pod| pod["status"]["resourceClaimStatuses"].is_array()))
    })
    .await?;

    lab.create(object("ResourceClaim", "channel", &spec)).await?;
    let results = json!([{"request": "it", "driver": "compute-domain.nvidia.com", "pool": "pool", "device": "channel-0"}]);
    lab.patch_status(
        "ResourceClaim",
        "default/channel",
        json!({"allocation": {"devices": {"results": results}}}),
    )
    .await?;
    let claims = json!([{"name": "it", "resourceClaimName": "channel"}]);
    let job = lab.run_job(GpuJob::on("claims-0").without_gpu().spec_field("resourceClaims", claims)).await?;
    group.upgrade().await?;
    finishes(&group).await?;
    verify!(!is_running(lab, &job).await?)
}

async fn a_daemon_set_that_holds_the_driver_has_a_setting(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "held", 1, json!({})).await?;
    add_workload(&group, "DaemonSet", "plugin", json!({"metadata": {"labels": {OPENS_GPU: "component"}}}))
        .await?;
    let plugin = ready_pod(lab, "plugin").await?;
    group.upgrade().await?;
    let advice = format!("{plugin} (to have it restarted, add default/plugin to podDeletion.daemonSets)");
    group.status("names the pod and the setting", |it| it["status"].to_string().contains(&advice)).await?;

    let driver_pods = group.pod_uids().await?;
    group.set(json!({"upgradePolicy": {"podDeletion": {"daemonSets": ["default/plugin"]}}})).await?;
    finishes(&group).await?;
    ensure!(group.pod_uids().await? == driver_pods, "the setting restarted the driver pod");
    ensure!(ready_pod(lab, "plugin").await? != plugin);

    group.set(json!({"upgradePolicy": {"podDeletion": {"daemonSets": null}}})).await?;
    let is_clean = |node: &Value| node["metadata"]["annotations"][keys::DRIVER_USERS].is_null();
    group.node_where(0, "has lost the setting", is_clean).await.map(drop)
}

async fn only_a_validator_of_the_new_driver_counts(lab: &Lab) -> Result<()> {
    let group = Group::new(lab, "valid", 1, json!({})).await?;
    let select =
        |selector: &str| group.set(json!({"upgradePolicy": {"validation": {"podSelector": selector}}}));
    let validator = GpuJob::on("valid-0").without_gpu().label("app", "nvidia-operator-validator");
    let validator = lab.run_job(validator).await?;
    add_workload(&group, "DaemonSet", "own-check", json!({})).await?;
    let own_check = ready_pod(lab, "own-check").await?;
    let conditions =
        json!([{"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}]);
    lab.patch_status("Pod", &own_check, json!({"conditions": conditions})).await?;
    group.upgrade().await?;
    group.blocked(0, "Validating", &format!("{validator} became ready before this driver")).await?;

    lab.patch_status("Pod", &validator, json!({"phase": "Failed"})).await?;
    group.blocked(0, "Validating", &format!("{validator} has failed")).await?;
    select("app=typo").await?;
    group.blocked(0, "Validating", "matches validation.podSelector (app=typo)").await?;

    // No label pauses this one, so only the operator can restart it.
    select("app=own-check").await?;
    finishes(&group).await?;
    ensure!(ready_pod(lab, "own-check").await? != own_check);
    Ok(())
}
