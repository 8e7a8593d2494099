//! Building the modules before the drain, and once for a pool.

use anyhow::{Result, ensure};
use gpu_driver_api::keys;
use gpu_driver_lab::{Lab, NAMESPACE, NodeSpec, Pods, Requests};
use serde_json::{Value, json};

use crate::support::*;

const ERROR: &str = "nv.c:12:3: error: too few arguments";

fn builds() -> Pods {
    Pods::all().named("nvidia-driver-pre-pull")
}

async fn builders(lab: &Lab) -> Result<Vec<String>> {
    let pods = lab.list("Pod", keys::BUILDER).await?;
    Ok(pods.iter().map(|pod| text(&pod["spec"]["nodeName"]).to_owned()).collect())
}

async fn offers_are(lab: &Lab, count: usize) -> Result<()> {
    let check = || async {
        let lists = lab.list("ConfigMap", "").await?;
        let offers: Vec<_> = lists.iter().flat_map(|it| text(&it["data"]["offers"]).lines()).collect();
        verify!(offers.len() == count && builders(lab).await?.len() == count, "{offers:?}")
    };
    lab.eventually(&format!("{count} builders serve"), check).await
}

#[tokio::test]
async fn modules_are_built_before_the_drain_and_once_for_a_pool() -> Result<()> {
    let cluster = Cluster::start().await?;
    let monitor = cluster.monitor().await?;
    let mut group = Group::new(
        &cluster,
        "pool",
        5,
        json!({"upgradePolicy": {"maxParallelUpgrades": 2, "maxUnavailable": 5}}),
    )
    .await?;
    let (uids, jobs) = (group.pod_uids().await?, cluster.run_jobs_on(&group.nodes).await?);

    group.set(json!({"buildCache": {"enabled": true, "share": true}})).await?;
    offers_are(&cluster, 1).await?;
    assert_eq!(cluster.take_compiles().len(), 1);

    a_compile_error_takes_no_job(&group, &jobs).await?;
    assert_eq!(group.pod_uids().await?, uids);
    a_sick_builder_holds_no_other_node(&group).await?;
    a_node_that_joins_compiles_only_for_a_new_kernel(&mut group).await?;
    a_builder_under_another_account_is_deleted(&cluster).await?;
    a_policy_against_the_pods_that_build_stops_no_rollout(&group).await?;

    let uids = group.pod_uids().await?;
    group.set(json!({"buildCache": null})).await?;
    offers_are(&cluster, 0).await?;
    group.ready().await?;
    assert_eq!(group.pod_uids().await?, uids);
    assert_safe(&monitor).await?;

    assert_eq!(cluster.nodes_with_builds(), group.nodes.len());
    cluster.uninstall_chart().await?;
    assert_eq!(cluster.nodes_with_builds(), 0, "{}", cluster.hook_log());
    verify!(!json!(cluster.worker_nodes().await?).to_string().contains(keys::BUILD_CACHE))
}

async fn a_compile_error_takes_no_job(group: &Group<'_>, jobs: &[String]) -> Result<()> {
    let lab = group.lab;
    lab.fail_runs(builds().image("broken"), ERROR);
    group.set(json!({"version": "580.0.0-broken"})).await?;
    let has_stalled = |it: &Value| gpu_driver_lab::condition(it, "Stalled")["reason"] == "BuildFailed";
    let status = group.status("has stalled", has_stalled).await?["status"].take();
    let failed = items(&status["blockers"]).iter().filter(|it| text(&it["message"]).contains(ERROR));
    ensure!(failed.count() == 3 && status["notActedOn"].to_string().contains(ERROR), "{status}");
    for job in jobs {
        ensure!(is_running(lab, job).await?, "{job} has gone");
    }
    Ok(())
}

async fn a_sick_builder_holds_no_other_node(group: &Group<'_>) -> Result<()> {
    let (lab, sick) = (group.lab, &group.nodes[1]);
    // The first node has the builder of the driver that runs, so this one is tried first.
    lab.fail_runs(builds().image(NEW).on(sick), "the mirror does not answer");
    let building = lab.hold_loading(builds().image(NEW).on(&group.nodes[2]));
    group.upgrade().await?;
    group.blocked(1, "BuildFailed", "the mirror does not answer").await?;
    group.blocked(4, "PrePulling", &format!("node {} builds the modules", group.nodes[2])).await?;
    lab.release(building);
    Group { nodes: group.nodes[2..].to_vec(), ..group.clone() }.pods_run(NEW).await?;
    lab.release_all();
    group.runs(NEW).await?;
    offers_are(lab, 1).await?;
    let compiles = lab.take_compiles();
    verify!(compiles.len() == 1, "{compiles:?}")
}

async fn a_node_that_joins_compiles_only_for_a_new_kernel(group: &mut Group<'_>) -> Result<()> {
    let lab = group.lab;
    let node = |name: &str| NodeSpec::new(name).label("group", "pool");
    for (new, compiles, offers) in [
        (node("same"), 0, 1),
        (node("patched-1").kernel("6.8.0-99"), 1, 2),
        (node("patched-2").kernel("6.8.0-99"), 0, 2),
    ] {
        group.nodes.extend(lab.add_nodes([new]).await?);
        group.runs(NEW).await?;
        offers_are(lab, offers).await?;
        ensure!(lab.take_compiles().len() == compiles, "on {:?}", group.nodes.last());
    }

    // Another takes the place of a builder whose node has gone, from what it has fetched.
    lab.remove_node("patched-1").await?;
    let is_replaced = || async { verify!(builders(lab).await?.contains(&"patched-2".into())) };
    lab.eventually("the other node serves", is_replaced).await?;
    offers_are(lab, 2).await?;
    group.nodes.retain(|node| node != "patched-1");
    verify!(lab.take_compiles().is_empty())
}

async fn a_builder_under_another_account_is_deleted(lab: &Lab) -> Result<()> {
    let mut real = lab.list("Pod", keys::BUILDER).await?.remove(0);
    let mut labels = real["metadata"]["labels"].take();
    labels[keys::BUILDER] = format!("{}0", text(&labels[keys::BUILDER])).into();
    (real["spec"]["serviceAccountName"], real["spec"]["serviceAccount"]) = (json!("default"), Value::Null);
    real["metadata"] = json!({"name": "forged", "namespace": NAMESPACE, "labels": labels});
    (real["apiVersion"], real["kind"]) = (json!("v1"), json!("Pod"));
    lab.apply(real).await?;
    offers_are(lab, 2).await
}

async fn a_policy_against_the_pods_that_build_stops_no_rollout(group: &Group<'_>) -> Result<()> {
    let lab = group.lab;
    let builds = Requests::new(&["CREATE"], &["pods"]).when("object.spec.restartPolicy == 'OnFailure'");
    lab.refuse(builds, "only DaemonSets may mount the host").await?;
    group.set(json!({"version": OLD})).await?;
    group.pods_run(OLD).await?;
    group.blocked(0, "WriteFailed", "only DaemonSets may mount the host").await?;
    offers_are(lab, 0).await
}
